"""In-situ compression: a solver hands over each step, and no raw snapshot reaches the disk."""

from pathlib import Path

import numpy as np

import thinstream as ts


def simulation(steps=200):
    """A warm blob that drifts and diffuses on a periodic grid."""
    x = np.linspace(-3, 3, 96)
    heat = np.exp(-4 * (x[:, np.newaxis] ** 2 + x * x[:, np.newaxis] + x**2))
    for _ in range(steps):
        around = sum(np.roll(heat, shift, axis) for shift in (1, -1) for axis in (0, 1))
        heat = heat + 0.1 * (around - 4 * heat) + 0.2 * (np.roll(heat, 1, 0) - heat)
        yield heat


Path("heat.thin").unlink(missing_ok=True)
with ts.Compressor("heat.thin", tol=1e-3) as out:
    for step, heat in enumerate(simulation()):
        out.append({"heat": heat}, time=step)

run = ts.open("heat.thin")
original = np.array(list(simulation()))  # only to check the promise
error = np.linalg.norm(run["heat"][:] - original) / np.linalg.norm(original - original.mean())
print(f"heat.thin is {run.summary()['ratio']:.0f} times smaller, at an error of {error:.2g}.")
print(f"The centre at step 50, read alone: {run['heat'][50, 48, 48]:.3f}")

"""A seeded field like a combustion run's: wrinkled fronts spreading from ignition kernels.

The box is periodic, stratified and slowly stirred. Each variable is a step (a major species) or a
bump (a radical) in the local time since ignition, modulated by a mixture field.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

KERNELS = 14


def snapshots(
    size: int = 192, variables: int = 12, steps: int = 200, seed: int = 0, xp: Any = np
) -> Iterator[Any]:
    """Float64 arrays of shape (variables, size, size), computed with NumPy or CuPy as `xp`."""
    rng = np.random.default_rng(seed)
    wavenumber = np.hypot(np.fft.rfftfreq(size, 1 / size), np.fft.fftfreq(size, 1 / size)[:, None])
    spectra = []
    for peak, cutoff in [(2, 7), (2, 7), (3, 22), (3, 16)]:
        spectrum = np.fft.rfft2(rng.standard_normal((size, size))) * wavenumber
        spectrum *= np.exp(-((wavenumber / cutoff) ** 2)) / (peak**2 + wavenumber**2) ** (7 / 6)
        spectra.append(spectrum / np.fft.irfft2(spectrum, (size, size)).std())
    turnover = 0.3 * wavenumber ** (2 / 3) * rng.standard_normal((4, *wavenumber.shape))
    centres = rng.random((KERNELS, 2))
    ignitions = np.linspace(0.06, 0.75, KERNELS) + 0.02 * rng.standard_normal(KERNELS)
    speeds = rng.uniform(0.22, 0.38, KERNELS)
    lags, widths = rng.uniform(-1.5, 1.5, variables), rng.uniform(0.8, 1.8, variables)
    mixing = rng.uniform(-0.3, 0.3, (variables, 2))

    modes, turnover = xp.asarray(np.array(spectra)), xp.asarray(turnover)
    grid = xp.arange(size) / size
    for time in np.linspace(0, 1, steps):
        dx, dy, mixture, heat = xp.fft.irfft2(modes * xp.exp(1j * time * turnover), (size, size))
        x, y = grid + 0.018 * dx, grid[:, None] + 0.018 * dy
        arrivals = xp.zeros((size, size))  # summed as exponentials: a smooth minimum
        for (x0, y0), ignition, speed in zip(centres, ignitions, speeds, strict=True):
            chord = xp.sin(np.pi * (x - x0)) ** 2 + xp.sin(np.pi * (y - y0)) ** 2
            arrivals += xp.exp(-(ignition + xp.sqrt(chord + 2e-3) / np.pi / speed) / 0.04)
        age = (time + 0.04 * xp.log(arrivals) + 0.02 * heat) / 0.045
        snapshot = xp.empty((variables, size, size))
        for index in range(variables):
            step = xp.tanh((age - lags[index]) / widths[index])
            bump = 1 - step * step
            profile = (step, 1.6 * bump, -(0.8 + 0.2 * time) * step, 2.5 * step * bump)[index % 4]
            snapshot[index] = profile * (1 + mixing[index, 0] * mixture)
            snapshot[index] += 0.5 * mixing[index, 1] * heat
        yield snapshot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, default in {"size": 192, "variables": 12, "steps": 200, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")


def field(options: argparse.Namespace, out: Any = None) -> Any:
    """The whole run, time first."""
    if out is None:
        out = np.empty((options.steps, options.variables, options.size, options.size))
    run = snapshots(options.size, options.variables, options.steps, options.seed)
    for step, snapshot in enumerate(run):
        out[step] = snapshot
    return out


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description="Write the combustion field as a .npy file.")
    parser.add_argument("output")
    add_arguments(parser)
    options = parser.parse_args(argv)
    shape = (options.steps, options.variables, options.size, options.size)
    field(options, np.lib.format.open_memmap(options.output, "w+", np.float64, shape)).flush()

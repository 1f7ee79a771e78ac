"""The demo's compression: a small generated flow, written as a simulation would write it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinstream.cli.printing import say
from thinstream.cli.run_info import say_run

_STEPS, _ROWS, _COLUMNS = 60, 48, 96


def demo_field(folder: Path) -> None:
    """Compress the flow into `folder`, read it back and measure the error."""
    import numpy as np

    from thinstream import runs

    say("A generated street of vortices in a warm channel: two variables on very different scales.")
    say('>>> with thinstream.Compressor("vortices.thin", tol=1e-2) as out:')
    say("...     for snapshot in simulation: out.append(snapshot)")
    path, snapshots = folder / "vortices.thin", list(_vortex_street())
    with runs.Compressor(path, tol=1e-2, mode="w") as out:
        for snapshot in snapshots:
            out.append(snapshot)
    run = runs.open(path)
    say_run(path.name, run.summary())
    errors = []
    for name in snapshots[0]:
        original = np.array([snapshot[name] for snapshot in snapshots])
        errors.append(
            f"{name} {np.sqrt(np.mean((run[name][...] - original) ** 2)) / original.std():.3g}"
        )
    say(f"Read back and measured against the originals: {', '.join(errors)}.")


def _vortex_street() -> Iterator[dict[str, Any]]:
    import numpy as np

    y, x = np.linspace(-1, 1, _ROWS)[:, None], np.linspace(0, 4, _COLUMNS)
    for time in np.linspace(0, 3, _STEPS):
        vorticity = np.zeros((_ROWS, _COLUMNS))
        for vortex in range(-6, 9):
            centre, sign = time + vortex / 2, (-1) ** vortex
            width = 0.02 + 0.012 * max(centre, 0)
            across = np.exp(-((y - 0.25 * sign) ** 2) / width)
            vorticity += sign * across * np.exp(-((x - centre) ** 2) / width) / width
        temperature = 300 + 5 * np.tanh(3 * y + vorticity / 20)
        yield {"vorticity": vorticity * 1e-4, "temperature": temperature}

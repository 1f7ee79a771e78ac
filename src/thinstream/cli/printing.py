"""What every command prints with. Users' text is never read as markup or as a control code."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO


def escaped(text: object) -> str:
    """`text` with line breaks, terminal codes and other invisible characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(line: str = "") -> None:
    """Print one line of the result."""
    _write(line, sys.stdout)


def warn(line: str) -> None:
    """Print one line on standard error."""
    _write(f"thinstream: {line}", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(escaped(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say_table(rows: Sequence[Sequence[object]], align: str = "") -> None:
    """Print rows in columns, indented. `align` has a ">" for each column set to the right."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = align.ljust(len(widths), "<")
    for row in cells:
        line = "  ".join(f"{cell:{sides[i]}{widths[i]}}" for i, cell in enumerate(row))
        say(f"  {line}".rstrip())


def say_json(summary: dict[str, Any], stream: TextIO | None = None) -> None:
    """Print one object of strict JSON: NumPy values are converted, NaN and infinity are null."""
    print(json.dumps(_plain(summary), allow_nan=False), file=stream, flush=True)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def size_text(count: float) -> str:
    """A number of bytes, such as "3.70 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


@contextmanager
def progress(
    description: str, total: float | None, wanted: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes how much of `total` is done. Only a terminal gets a bar."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.progress import TimeRemainingColumn as Remaining

    title = TextColumn("{task.description}", markup=False)
    with Progress(
        *(title, BarColumn(), TaskProgressColumn(), Remaining()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(escaped(description), total=total)
        yield lambda done: bar.update(task, completed=done)

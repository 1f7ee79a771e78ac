"""`thinstream extract`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from thinstream.cli.options import Threads
from thinstream.cli.printing import progress, say, say_json, size_text, warn
from thinstream.errors import InputError

if TYPE_CHECKING:
    from thinstream.runs import Run


def extract(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A compressed run.")],
    output: Annotated[
        Path, Option("--output", "-o", readable=False, help="A .nc, .zarr, .npy or .npz path.")
    ],
    variables: Annotated[
        list[str] | None,
        Option("--var", metavar="NAME,...", help="Only these variables, and their coordinates."),
    ] = None,
    steps: Annotated[
        str | None,
        Option(
            "--time", metavar="A:B[:STEP]", help="Snapshots by index, as in Python; or just one."
        ),
    ] = None,
    box: Annotated[
        str | None,
        Option(metavar="DIM=A:B,...", help="Index ranges, by name or in a snapshot's order."),
    ] = None,
    salvage: Annotated[
        bool, Option("--salvage", help="Of a damaged file, take what comes before the damage.")
    ] = False,
    threads: Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write a compressed run, or a part of it, back as an ordinary file."""
    from thinstream import runs
    from thinstream.formats.fields.writers import write
    from thinstream.runs.selecting import select

    began = time.perf_counter()
    run = runs.open(file, salvage)
    if output.exists() and output.samefile(file):
        raise InputError(f"{output} is both the input and the output")
    if not len(run):
        raise InputError(run.contents.log.damage or f"{file} holds no sealed snapshots")
    if run.contents.log.damage:
        warn(f"{run.contents.log.damage}; its first {len(run):,} snapshots are whole")
    names = variable_names(run, variables)
    lone = output.suffix.lower() == ".npy"
    if lone and len(names := names or run.data_names()) != 1:
        raise InputError(
            f"a .npy file holds one variable; give --var with one of {', '.join(names)}, "
            "or write .npz, .nc or .zarr"
        )
    ranges = {} if box is None else _box(run, names, box)
    if steps is not None:
        ranges[run.time_dim] = _range("--time", steps)
    fields = select(run, names, ranges)
    if lone:
        fields = replace(fields, variables={names[0]: fields.variables[names[0]]})
    total = sum(
        v.nbytes * (fields.length if n in fields.varying else 1)
        for n, v in fields.variables.items()
    )
    with progress("Extracting", total) as done:
        write(fields, output, done)
    largest = max(fields.variables.values(), key=lambda v: (v.time_axis is not None, v.nbytes))
    errors = run.summary()["variables"]
    summary = {
        "rows": fields.length,
        "shape": [fields.length, *largest.shape],
        "relative_error": max(errors[name]["relative_error"] for name in fields.variables),
        "variables": list(fields.variables),
        "bytes": total,
        "seconds": time.perf_counter() - began,
    }
    if as_json:
        say_json(summary)
        return
    shown = ", ".join(names or run.data_names() or fields.variables)
    count = f"{fields.length:,} snapshot{'s' * (fields.length != 1)}"
    say(f"Wrote {count} of {shown} to {output} ({size_text(total)}, {summary['seconds']:.1f} s).")


def variable_names(run: Run, given: list[str] | None) -> list[str]:
    """Names from repeated or comma-separated options. A name may itself hold a comma."""
    names = [
        n
        for text in given or ()
        for n in ([text] if text in run else map(str.strip, text.split(",")))
    ]
    return [run[name].name for name in dict.fromkeys(names)]


def _box(run: Run, names: list[str], text: str) -> dict[str, slice]:
    candidates = (run[name].stored for name in names or run.data_names() or run.variables)
    dims = max((variable.dims for variable in candidates), key=len)
    ranges = {}
    for position, item in enumerate(text.split(",")):
        dim, named, part = item.rpartition("=")
        if not named and position >= len(dims):
            raise InputError(
                f"--box has more ranges than a snapshot has dimensions: {', '.join(dims)}"
            )
        ranges[dim.strip() if named else dims[position]] = _range("--box", part)
    return ranges


def _range(option: str, text: str) -> slice:
    try:
        numbers = [int(word) if word.strip() else None for word in text.split(":")]
    except ValueError:
        numbers = []
    match numbers:
        case [int(index)]:
            return slice(index, index + 1 or None)
        case [_, _] | [_, _, _]:
            return slice(*numbers)
    raise InputError(f"{option} takes indices, such as 7, 10:20 or ::5, not {text!r}")

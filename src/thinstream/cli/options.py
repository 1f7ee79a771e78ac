"""The arguments that commands share. `grouped` spreads a dataclass of them over a command."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _set_threads(count: int | None) -> int | None:
    if count is not None:
        from thinstream.threads import set_threads

        set_threads(count)
    return count


def _text(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


def _file(help: str, *names: str) -> Any:
    return Option(*names, metavar="FILE", readable=False, help=help)


Rank = Annotated[int, _text("N", "How many components to keep.")]
Output = Annotated[Path | None, _file("Save the model and its labels.", "--output", "-o")]
AsJson = Annotated[bool, Option("--json", help="Print the summary as one JSON object.")]
Top = Annotated[int, Option(metavar="N", min=1, help="How many labels to show for a component.")]
Threads = Annotated[
    int | None,
    Option(metavar="N", callback=_set_threads, help="How many cores to use.  [default: all]"),
]


@dataclass(frozen=True)
class Table:
    """The input of svd, tucker and cp, and how a row becomes an event."""

    files: Annotated[
        list[str],
        Argument(
            metavar="FILE",
            help="Tables, logs or tensors, plain or compressed; - is standard input.",
        ),
    ]
    modes: Annotated[
        str | None,
        _text(
            "COL,COL",
            "The columns of labels. when:hour, when:weekday, when:month and when:1h derive labels "
            "from a column of times. Flow logs, edge lists and tensors have a default.",
        ),
    ] = None
    weight: Annotated[str | None, _text("COL", "Each row's value.  [default: 1]")] = None
    shared_labels: Annotated[
        bool,
        Option("--shared-labels", help="One set of labels for the first two modes, as in a graph."),
    ] = False


@dataclass(frozen=True)
class Tracking:
    """The settings of svd and tucker."""

    time: Annotated[str | None, _text("COL", "Each row's time.  [default: its number]")] = None
    half_life: Annotated[
        str | None,
        _text(
            "LENGTH",
            "When a row has lost half its weight: 90s, 15min, 1h, 7d, or a bare number in the "
            "units of --time, or without --time, in rows.",
        ),
    ] = None
    window: Annotated[str | None, _text("LENGTH", "Keep only the rows this recent.")] = None
    window_events: Annotated[int | None, _text("N", "Keep only the last N rows.")] = None
    rule: Annotated[
        str, _text("NAME", "default, or one that keeps no cells: brand, sparse-brand, koch-lubich.")
    ] = "default"
    memory: Annotated[str, _text("SIZE", "The model's budget.")] = "1GB"
    scheduler: Annotated[
        str | None,
        _text("ADDRESS", "Fit a file a task on this Dask cluster, whose workers see the files."),
    ] = None


@dataclass(frozen=True)
class Running:
    """What a run writes, and what it runs on."""

    output: Output = None
    as_json: AsJson = False
    top: Top = 3
    scores: Annotated[
        Path | None,
        _file("Write each row's anomaly score to this CSV file, and list the top alerts."),
    ] = None
    bad_rows: Annotated[Path | None, _file("Set unreadable rows aside in this CSV file.")] = None
    resume: Annotated[
        bool, Option("--resume", help="Go on from -o, if it exists, with the rows that it lacks.")
    ] = False
    follow: Annotated[
        bool, Option("--follow", help="Read the last file as it grows or rotates, until a signal.")
    ] = False
    checkpoint_every: Annotated[
        str | None, _text("LENGTH", "How often to save during the run.  [default: 60s]")
    ] = None
    status_every: Annotated[
        str | None, _text("LENGTH", "How often to print a line of JSON on standard error.")
    ] = None
    threads: Threads = None


@dataclass(frozen=True)
class Reading:
    """What a file cannot always tell."""

    format: Annotated[
        str | None,
        _text(
            "NAME",
            "csv, tsv, xlsx, parquet, arrow, jsonl, zeek, nfdump, argus, snap, tns, ttb or mtx.",
        ),
    ] = None
    header: Annotated[
        bool | None,
        Option(
            "--header/--no-header",
            show_default=False,
            help="With --no-header, columns go by position, from 1.",
        ),
    ] = None
    time_format: Annotated[str | None, _text("PATTERN", "A strptime pattern, %s or excel.")] = None
    separator: Annotated[str | None, _text("CHAR", "A character, tab or space.")] = None
    decimal: Annotated[str | None, _text("CHAR", "The decimal mark.")] = None
    encoding: Annotated[str | None, _text("NAME", "Such as cp1252.")] = None
    sheet: Annotated[str | None, _text("NAME", "The sheet of a workbook.")] = None
    missing: Annotated[
        str | None, _text("LABEL", "Take an empty label as this one, and an empty weight as 0.")
    ] = None


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with an argument for each field of those of its arguments that are dataclasses."""
    groups, parameters = {}, list[inspect.Parameter]()
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(kind := parameter.annotation):
            groups[name] = (kind, fields := inspect.signature(parameter.annotation).parameters)
            parameters += fields.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def spread(**values: Any) -> None:
        made = {
            name: kind(**{field: values.pop(field) for field in fields})  # type: ignore[operator]
            for name, (kind, fields) in groups.items()
        }
        command(**made, **values)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread

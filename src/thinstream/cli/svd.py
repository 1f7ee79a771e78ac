"""`thinstream svd`."""

from typing import Annotated, Any

from typer import Option

from thinstream.cli import options
from thinstream.errors import InputError


def svd(
    files: options.Files,
    modes: options.Modes,
    time: Annotated[
        str | None, Option(metavar="COL", help="Each row's time.  [default: its number]")
    ] = None,
    weight: options.Weight = None,
    rank: options.Rank = 10,
    half_life: Annotated[
        str | None,
        Option(
            metavar="LENGTH",
            help="When a row has lost half its weight: 90s, 15min, 1h, 7d, or a bare number in "
            "the units of --time, or without --time, in rows.",
        ),
    ] = None,
    shared_labels: options.SharedLabels = False,
    memory: Annotated[str, Option(metavar="SIZE", help="The model's budget.")] = "1GB",
    output: options.Output = None,
    as_json: options.AsJson = False,
    top: options.Top = 3,
    header: options.Header = None,
    bad_rows: options.BadRows = None,
    time_format: options.TimeFormat = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
) -> None:
    """Find the leading patterns among pairs of labels.

    Example: thinstream svd flows.csv --modes src,dst --time when --half-life 1h -o net.thin
    """
    import thinstream as ts
    from thinstream.cli.fitting import column_names, fit
    from thinstream.formats.events import EventFiles
    from thinstream.formats.layout import TextOptions
    from thinstream.formats.schema import Duration, Schema

    names = column_names(modes)
    if len(names) != 2:
        raise InputError(f"--modes must name two columns, as in src,dst, not {modes!r}")
    length, epoch = (None, False) if half_life is None else Duration.parse("--half-life", half_life)
    if epoch and time is None:
        raise InputError(f"--half-life {half_life} needs --time; a bare number counts rows")
    clock: dict[str, Any] = {"time_format": time_format, "epoch": epoch}

    def new_stream() -> Any:
        model = ts.StreamingSVD(rank, length, memory=memory)
        return ts.Stream(model, names, time, weight, shared_labels=shared_labels, **clock)

    text = TextOptions(header, separator, encoding, decimal)
    events = EventFiles(files, Schema(names, time, weight, **clock), text, length)
    fit(new_stream, events, bad_rows, output, top, as_json)

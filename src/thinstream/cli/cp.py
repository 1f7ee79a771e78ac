"""`thinstream cp`."""

from typing import Annotated

from typer import Option

from thinstream.cli import options
from thinstream.errors import InputError


def cp(
    files: options.Files,
    modes: options.Modes,
    time: Annotated[str, Option(metavar="COL", help="Each row's time; rows may be in any order.")],
    every: Annotated[
        str,
        Option(
            metavar="LENGTH",
            help="The length of a slice: 15min, 1h, 1d, 1w, or a bare number in --time's units.",
        ),
    ],
    weight: options.Weight = None,
    rank: options.Rank = 10,
    loss: Annotated[
        str,
        Option(
            metavar="NAME",
            help="poisson for counts, bernoulli for presence, gaussian for measurements, ...",
        ),
    ] = "poisson",
    half_life: Annotated[
        str | None,
        Option(
            metavar="LENGTH",
            help="How fast the patterns follow change: 30d, say, or a number of slices.",
        ),
    ] = None,
    nonnegative: Annotated[
        bool, Option("--nonnegative", help="Keep the factors of any loss at or above zero.")
    ] = False,
    max_slices: Annotated[
        int | None, Option(metavar="N", min=1, help="Keep the activity of the last N slices only.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="For the random start.")] = 0,
    shared_labels: options.SharedLabels = False,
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
    """Find recurring patterns and their activity over time.

    Example: thinstream cp crimes.csv --modes area,type,when:hour --time when --every 1d
    """
    import thinstream as ts
    from thinstream.cli.fitting import column_names, fit
    from thinstream.formats.events import EventFiles
    from thinstream.formats.layout import TextOptions
    from thinstream.formats.schema import Duration

    step, slices = Duration.parse("--every", every), None
    if half_life is not None:
        length, has_unit = Duration.parse("--half-life", half_life)
        if has_unit and not step.has_unit:
            raise InputError(f"--half-life {half_life} needs a unit on --every too")
        slices = length / step.length if has_unit else length
    stream = ts.Stream(
        ts.StreamingCP(
            rank, loss, half_life=slices, nonnegative=nonnegative, max_rows=max_slices, seed=seed
        ),
        column_names(modes),
        time,
        weight,
        shared_labels=shared_labels,
        every=every,
        time_format=time_format,
    )
    text = TextOptions(header, separator, encoding, decimal)
    fit(lambda: stream, EventFiles(files, stream.schema, text), bad_rows, output, top, as_json)

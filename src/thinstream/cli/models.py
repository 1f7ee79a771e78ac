"""`thinstream svd`, `tucker` and `cp`."""

from typing import Annotated

from typer import Option

from thinstream.cli.options import Rank, Reading, Running, Table, Tracking, grouped


@grouped
def svd(
    *, table: Table, rank: Rank = 10, tracking: Tracking, running: Running, reading: Reading
) -> None:
    """Find the leading patterns among pairs of labels.

    Example: thinstream svd flows.csv --modes src,dst --time when --half-life 1h -o net.thin
    """
    from thinstream.cli import fitting, recipes

    fitting.fit(recipes.svd(table, reading, rank, tracking), running, tracking.scheduler)


@grouped
def tucker(
    *,
    table: Table,
    rank: Annotated[
        str, Option(metavar="N,N,N", help="Components in each mode, or one number for all.")
    ] = "4",
    tracking: Tracking,
    running: Running,
    reading: Reading,
) -> None:
    """Find the leading patterns among three or more labels.

    Example: thinstream tucker flows.csv --modes src,dst,when:1h --rank 4,4,4 -o net.thin
    """
    from thinstream.cli import fitting, recipes

    fitting.fit(recipes.tucker(table, reading, rank, tracking), running, tracking.scheduler)


@grouped
def cp(
    *,
    table: Table,
    time: Annotated[str, Option(metavar="COL", help="Each row's time; rows may be in any order.")],
    every: Annotated[
        str,
        Option(
            metavar="LENGTH",
            help="The length of a slice: 15min, 1h, 1d, 1w, or a bare number in --time's units.",
        ),
    ],
    rank: Rank = 10,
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
    lateness: Annotated[
        str,
        Option(
            metavar="LENGTH",
            help="How long a live feed's slice waits for late rows: 10min, or a number of slices.",
        ),
    ] = "1",
    nonnegative: Annotated[
        bool, Option("--nonnegative", help="Keep the factors of any loss at or above zero.")
    ] = False,
    max_slices: Annotated[
        int | None, Option(metavar="N", min=1, help="Keep the activity of the last N slices only.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="For the random start.")] = 0,
    running: Running,
    reading: Reading,
) -> None:
    """Find recurring patterns and their activity over time.

    Example: thinstream cp crimes.csv --modes area,type,when:hour --time when --every 1d
    """
    from thinstream.cli import fitting, recipes

    model = dict(rank=rank, loss=loss, nonnegative=nonnegative, max_rows=max_slices, seed=seed)
    fitting.fit(recipes.cp(table, reading, time, every, half_life, lateness, model), running)

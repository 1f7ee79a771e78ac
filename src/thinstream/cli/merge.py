"""`thinstream merge`, and the cluster behind `--scheduler`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from thinstream.cli import options
from thinstream.cli.printing import say, say_json, size_text
from thinstream.errors import InputError

_CONNECT_SECONDS = 10


def merge(
    files: Annotated[
        list[Path], Argument(metavar="FILE", help="Models that svd or tucker saved, one a shard.")
    ],
    output: options.Output = None,
    as_json: options.AsJson = False,
    top: options.Top = 3,
    threads: options.Threads = None,
) -> None:
    """Join the models of separate shards into one.

    Example: thinstream merge north.thin south.thin -o all.thin
    """
    import thinstream as ts
    from thinstream.cli.summary import say_summary, summarise
    from thinstream.formats.outputs import refuse_overwriting

    seen: dict[tuple[int, int], Path] = {}
    for path in files:
        status = path.stat()
        if (other := seen.setdefault((status.st_dev, status.st_ino), path)) is not path:
            raise InputError(f"{other} and {path} are one file, whose rows would count twice")
    if output:
        refuse_overwriting(output, files)
    whole = ts.merge(files)
    summary = summarise(whole, top)
    if output:
        ts.save(whole, output)
    if as_json:
        say_json(summary | {"shards": len(files), "output": output and str(output)})
        return
    say_summary(summary)
    say()
    say(f"Merged {len(files):,} shard{'s' * (len(files) > 1)}.")
    if output:
        say(f"Saved {output} ({size_text(output.stat().st_size)}).")


def fit_on_cluster(
    address: str, empty: Any, paths: Sequence[str], reading: dict[str, Any], bad_rows: Path | None
) -> Any:
    """The stream of all `paths`, fitted a file a task."""
    from thinstream.integrations.shards import fit_shards

    try:
        from distributed import Client, KilledWorker
    except ModuleNotFoundError:
        raise InputError("--scheduler needs Dask: pip install 'thinstream[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            return fit_shards(empty, paths, client, bad_rows=bad_rows, **reading)
        except KilledWorker:
            raise InputError(
                "workers died again and again at one task; check their memory"
            ) from None

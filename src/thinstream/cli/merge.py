"""`thinstream merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from thinstream.cli import options
from thinstream.cli.printing import say, say_json, size_text
from thinstream.errors import InputError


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

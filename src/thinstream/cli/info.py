"""`thinstream info`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from thinstream.cli import options
from thinstream.cli.printing import say, say_json, size_text


def info(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A .thin file.")],
    as_json: options.AsJson = False,
    top: options.Top = 3,
) -> None:
    """Describe a saved model or a compressed run."""
    from thinstream.cli.run_info import is_run, show_run

    if is_run(file):
        show_run(file, as_json)
        return
    from thinstream.cli.summary import say_summary, summarise
    from thinstream.persistence import load

    summary = summarise(load(file), top)
    size = file.stat().st_size
    if as_json:
        say_json(summary | {"bytes": size})
        return
    say_summary(summary)
    say()
    say(f"{file} takes {size_text(size)}. {_private_parts(summary)}".rstrip())


def _private_parts(summary: dict[str, Any]) -> str:
    """What someone who is sent the file could learn beyond the factors."""
    held = ["your labels", "a sample of up to 8,192 rows"] if "rows" in summary else []
    if "cells" in summary:
        held.append(f"{summary['cells']:,} retained cells of your data")
    elif "loss" in summary:
        held.append("the cells of its latest slices")
    return f"Share it as you would the data, for it holds {', '.join(held)}." if held else ""

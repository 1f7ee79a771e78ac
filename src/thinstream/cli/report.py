"""`thinstream report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thinstream.cli.printing import say, size_text


def report(
    file: Annotated[Path, Argument(metavar="FILE", readable=False, help="A .thin file.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", readable=False, help="[default: FILE as .html]"),
    ] = None,
    top: Annotated[
        int, Option(metavar="N", min=1, max=100, help="How many labels to show for a component.")
    ] = 6,
) -> None:
    """Write one self-contained HTML page about a saved model or a compressed run."""
    from thinstream.archive.log import is_run
    from thinstream.formats.outputs import refuse_overwriting
    from thinstream.report import write_report

    if is_run(file):
        from thinstream.runs import open as load
    else:
        from thinstream.persistence import load  # type: ignore[assignment]
    subject = load(file)
    output = output or file.with_suffix(".html")
    refuse_overwriting(output, [file])
    write_report(subject, output, title=file.name, top=top)
    say(f"Wrote {output} ({size_text(output.stat().st_size)}).")

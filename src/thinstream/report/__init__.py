"""Pictures of a model or of a compressed run: as Matplotlib figures, and as one HTML page."""

import os
from typing import Any

from matplotlib.figure import Figure

from thinstream import settings
from thinstream.archive.atomic import replacing
from thinstream.report import page, plots
from thinstream.report.findings import Findings

__all__ = ["figures", "write_report"]


def figures(subject: Any, top: int = 6) -> dict[str, Figure]:
    """The report's plots of a Stream, a model or a Run, by name. Those without data are left out.

    A model has "spectrum", "components" with the `top` labels of each, "activity", "error" and
    "alerts". A run has "variables" and "snapshot". The figures do not belong to pyplot.
    """
    if hasattr(subject, "data_names"):
        return plots.of_run(subject)
    found = Findings(subject, settings.whole_number("top", top))
    return plots.of_model(found) | ({"components": plots.components(found)} if found.parts else {})


def write_report(
    subject: Any, path: str | os.PathLike[str], title: str | None = None, top: int = 6
) -> None:
    """Write a page about a Stream, a model or a Run. It has no scripts and loads nothing."""
    if hasattr(subject, "data_names"):
        text = page.of_run(subject, title or "A compressed run")
    else:
        found = Findings(subject, settings.whole_number("top", top))
        text = page.of_model(found, title or type(found.model).__name__)
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace")

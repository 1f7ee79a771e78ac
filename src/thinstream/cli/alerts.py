"""`--scores`: the file of scores, and the alerts in a summary."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from thinstream.cli.printing import say, say_table
from thinstream.streams.scores.alerts import ODD_SLICE, extent

_SHOWN = 5


@contextmanager
def scores_file(path: Path, stream: Any, files: Any) -> Iterator[Callable[[], None]]:
    """Write a line for each row of `files` that `stream` takes.

    A CP stream takes rows sorted by slice. Call what this yields once they come in order again.
    """
    from thinstream.streams.scores.file import ScoresFile

    with closing(ScoresFile(path, files.skipped, patient=stream.slicer is not None)) as file:
        stream.scores.wanted, stream.scores.sink = True, file.take
        try:
            yield lambda: file.finish(files.rows_read)
        finally:
            stream.scores.sink = None
            file.finish(files.rows_read)


def say_alerts(summary: dict[str, Any]) -> None:
    """Print the worst alerts and slices, if the summary has alerts."""
    if "alerts" not in summary:
        return
    say()
    say("Top alerts:" if summary["alerts"] else "No alerts: no row stood out.")
    lines = []
    for alert in summary["alerts"][:_SHOWN]:
        lines += [
            (f"{alert['score']:.1f}", alert["kind"], alert["reason"]),
            ("", "", extent(alert)),
        ]
    if lines:
        say_table(lines, ">")
    scores = np.asarray(summary.get("slice_scores", ()))
    worst = [k for k in np.argsort(-scores, kind="stable")[:_SHOWN] if scores[k] > ODD_SLICE]
    if worst:
        names = (f"{summary['slice_starts'][k]} ({scores[k]:.1f})" for k in worst)
        say(f"Unusual slices: {', '.join(names)}")

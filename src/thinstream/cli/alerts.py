"""`--scores`: the file of scores, and the alerts in a summary."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from thinstream.cli.printing import say, say_table, warn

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


class Alarm:
    """Prints the alerts of a live feed as they begin, since its summary comes only at its end."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._scored = stream, stream.scores.count

    def tick(self, live: bool) -> None:
        from thinstream.streams.scores.alerts import extent

        since, self._scored = self._scored, self.stream.scores.count
        for alert in (
            self.stream.scores.alerts(self.stream, since) if live and since < self._scored else ()
        ):
            where = extent(alert._asdict())
            warn(f"alert: {alert.score:.1f} {alert.kind}: {alert.reason} ({where})")


def say_alerts(summary: dict[str, Any]) -> None:
    """Print the worst alerts and slices."""
    from thinstream.streams.scores.alerts import extent, odd_slices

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
    if odd := odd_slices(summary.get("slice_scores", ()), summary.get("slice_starts", ()), _SHOWN):
        say(f"Unusual slices: {odd}")

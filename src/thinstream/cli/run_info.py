"""What `info` and `compress` print for a compressed run."""

from pathlib import Path
from typing import Any

from thinstream.archive.log import is_run
from thinstream.cli.printing import say, say_json, say_table, size_text

__all__ = ["is_run", "say_run", "show_run"]


def show_run(path: Path, as_json: bool) -> None:
    """Check every checksum of the run, then describe it."""
    from thinstream import runs

    run = runs.open(path)
    run.verify()
    if as_json:
        say_json(run.summary())
    else:
        say_run(path, run.summary())


def say_run(path: Path | str, summary: dict[str, Any]) -> None:
    if not summary["rows"]:
        say(f"{path} is a compressed run with no sealed snapshots.")
        return
    say(
        f"{path}: {summary['rows']:,} snapshots along {summary['time_dim']}, "
        f"{size_text(summary['original_bytes'])} in {size_text(summary['bytes'])} "
        f"({_ratio(summary['ratio'])})"
    )
    pointwise = (
        f", and at most {summary['max_error']:g} in any value" if summary["max_error"] else ""
    )
    say(f"Tolerance {summary['tol']:g} of each variable's {summary['relative_to']}{pointwise}.")
    rows = [["variable", "shape", "type", "ranks", "size", "ratio", "error"]]
    for name, variable in summary["variables"].items():
        if not variable["exact"]:
            shape = " x ".join(map(str, variable["shape"]))
            rows.append([name, shape, variable["dtype"], *_figures(variable)])
            rows += [[f"  {p['label']}", "", "", *_figures(p)] for p in variable.get("parts", ())]
    if len(rows) > 1:
        say_table(rows, "<<<<>>>")
    if exact := {name: v["bytes"] for name, v in summary["variables"].items() if v["exact"]}:
        say(f"Kept exactly, in {size_text(sum(exact.values()))}: {', '.join(exact)}")
    if summary["segments"] > 1:
        say(f"Sealed in {summary['segments']:,} segments; the ranks are the largest, time first.")
    if not summary["closed"]:
        say("Its writer is still at work, or was killed. It can be read, and continued.")


def _figures(part: dict[str, Any]) -> list[str]:
    ranks = ",".join(map(str, part["ranks"])) or "-"
    return [ranks, size_text(part["bytes"]), _ratio(part["ratio"]), f"{part['relative_error']:.3g}"]


def _ratio(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 100 else 1}f}x"

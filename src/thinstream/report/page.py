"""The HTML page. Text becomes markup only through `tag`, which escapes it."""

import base64
import html
import io
import warnings
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from thinstream.algebra.arrays import Floats
from thinstream.formats.times import time_text
from thinstream.report import plots
from thinstream.report.findings import Findings, Part
from thinstream.report.plots import shown
from thinstream.streams.scores.alerts import extent, figure_text, odd_slices

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_ROWS = 1000  # of the table of variables
_SPARK_POINTS = 160


def _size(count: int) -> str:
    return ticker.EngFormatter("B")(float(f"{count:.3g}"))


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: Any, **attributes: object) -> Markup:
    """An element; "div.card" has a class. A child is text, markup, None or an iterable of those."""
    name, _, style = name.partition(".")
    attributes |= {"class": style} if style else {}
    opening = "".join(f' {key}="{html.escape(str(value))}"' for key, value in attributes.items())
    closing = "" if name in ("img", "meta", "link") else f"</{name}>"
    return Markup(f"<{name}{opening}>{_joined(children)}{closing}")


def _joined(child: Any) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Markup) else html.escape(child)
    return "" if child is None else "".join(map(_joined, child))


def _document(title: str, lead: str, tiles: Iterable[tuple[str, str]], *sections: Any) -> str:
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", shown(title, 200)),
        tag("style", Markup((files(__package__) / "page.css").read_text("utf-8"))),
    )
    figures = tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles))
    header = tag("header", tag("h1", shown(title, 200)), tag("p", lead), figures)
    body = tag("body", tag("main", header, sections))
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"


def _section(title: str, note: str, *content: Any) -> Markup:
    return tag("section", tag("h2", title), tag("p.note", note), content)


def _image(figure: Figure | None, description: str) -> Markup | None:
    if figure is None:
        return None
    picture = io.BytesIO()
    # The browser draws the text, so a glyph that Matplotlib's font lacks does no harm.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "thinstream"}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(picture, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return tag("img", src=source, alt=description)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], numbers: set[int]) -> Markup:
    def line(cell: str, row: Sequence[Any]) -> Markup:
        return tag("tr", (tag(cell + ".number" * (k in numbers), x) for k, x in enumerate(row)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div.scrolls", tag("table", tag("thead", line("th", header)), body))


def of_model(found: Findings, title: str) -> str:
    model, stream = found.model, found.stream
    kind = type(model).__name__.removeprefix("Streaming")
    if not found.parts:
        return _document(title, f"This {kind} model is empty, or all zero.", _tiles(found))
    drawn = plots.of_model(found)
    pair = [
        _section(
            "Spectrum",
            "The strength of each component. If the last are still strong, raise the rank.",
            _image(drawn["spectrum"], "The strength of each component"),
        )
    ]
    if "error" in drawn:
        note = "The share of the data, by norm, that the model left out at each moment."
        if found.is_cp:
            note = "How badly each slice fitted the patterns of the slices before it."
        pair.append(_section("Error over time", note, _image(drawn["error"], "The error")))
    activity = None
    if "activity" in drawn:
        note = "When each component was active, against its own peak. Red is negative."
        if not found.is_cp and stream.activity.stride > 1:
            note += f" Estimated from one row in {stream.activity.stride:,}."
        activity = _section("Activity over time", note, _image(drawn["activity"], "The activity"))
    note = "The labels that weigh most in each pattern. A mode's loadings have a norm of 1."
    if found.filled > len(found.parts):
        note += f" These are the first {len(found.parts)} of {found.filled:,}."
    series = found.activity.values if found.activity else [None] * len(found.parts)
    cards = map(_card, range(1, len(series) + 1), found.parts, series, [found] * len(series))
    return _document(
        title,
        _lead(found, kind),
        _tiles(found),
        _alerts(found, drawn.get("alerts")),
        tag("div.pair", pair),
        activity,
        _section("Components", note, tag("div.cards" + " wide" * (len(found.modes) > 2), cards)),
    )


def _lead(found: Findings, kind: str) -> str:
    model, stream = found.model, found.stream
    lead = f"{kind} model of {' by '.join(map(shown, found.modes))}"
    if found.is_cp:
        return f"{lead}, slice by slice, under the {model.loss.name} loss."
    if stream is not None and stream.schema.time:
        lead += f", as of {time_text(model.now, stream.dated)}"
    if model.error >= 1:
        return f"{lead}. Its error has no useful bound."
    exact = getattr(model, "error_is_exact", False)
    energy = np.floor(1000 * (1 - model.error**2) + 1e-6) / 10
    return f"{lead}. It holds {'' if exact else 'at least '}{energy:g}% of the data's energy."


def _tiles(found: Findings) -> Iterable[tuple[str, str]]:
    model, stream = found.model, found.stream
    if stream is not None:
        yield "rows", f"{stream.rows:,}"
    for name, size in zip(found.modes, (model if stream is None else stream).shape, strict=False):
        yield shown(name, 24), f"{size:,}"
    if found.is_cp:
        yield "slices", f"{len(model):,}"
    yield "rank", str(getattr(model, "rank", None) or ", ".join(map(str, model.ranks)))
    error, exact = getattr(model, "error", None), getattr(model, "error_is_exact", False)
    span = ""
    if found.is_cp and stream is not None and stream.slicer.error:
        error, exact, count, *_ = stream.slicer.error
        span = f" of the last {count:,} slices" if count < len(model) else ""
    if error is not None and exact:
        yield f"relative error{span}, exact", f"{error:.3g}"
    elif error is not None:
        yield f"relative error{span}, at most", f"{1.005 * error:.3g}"  # so that it rounds up
        if hasattr(model, "error_estimate"):
            yield "estimated error", f"{model.error_estimate:.2g}"
    unit = " slices" if found.is_cp else " s" if stream is not None and stream.dated else ""
    for name in ("half_life", "window"):
        if length := getattr(model, name, None):
            yield name.replace("_", "-"), f"{length:,.10g}{unit}"
    if count := getattr(model, "window_events", None):
        yield "window", f"{count:,} rows"


def _alerts(found: Findings, figure: Figure | None) -> Markup | None:
    if (stream := found.stream) is None:
        return None
    note = "Rows that were unusual given those before them, grouped, the worst first."
    if not stream.scores.kept:
        note = "Rows were not scored. Run with --scores FILE.csv to list the unusual ones."
    elif not found.alerts:
        note = "No row stood out from those before it."
    slices = None
    if found.slice_scores:
        listed = odd_slices(stream.slice_scores(), stream.slices(), 8)
        slices = tag("p", f"Unusual slices: {listed or 'none'}.")
    rows = [
        (
            *(str(number), tag("b", f"{alert.score:.1f}"), tag("span.kind", alert.kind)),
            [shown(alert.reason, 600), tag("small", shown(extent(alert._asdict()), 900))],
        )
        for number, alert in enumerate(found.alerts, 1)
    ]
    table = _table(["", "score", "kind", "what happened"], rows, {0, 1}) if rows else None
    return _section("Alerts", note, _image(figure, "Scores over time"), slices, table)


def _card(number: int, part: Part, activity: Floats | None, found: Findings) -> Markup:
    facts = f"strength {figure_text(part.strength)}"
    if part.share is not None:
        facts += f", {100 * part.share:.3g}% of the {'total' if found.is_cp else 'energy'}"
    lists = []
    for mode, matches in part.members.items():
        lines = (
            tag(
                "li.minus" if value < 0 else "li",
                tag("bdi", shown(label, 120), title=shown(label, 500)),
                tag("span", f"{value:.2f}"),
                style=f"--share:{100 * abs(value):.0f}%",
            )
            for label, value in matches
        )
        lists.append(tag("div", tag("h4", shown(mode)), tag("ol", lines)))
    spark = None if activity is None or len(activity) < 2 else _spark(activity)
    heading = tag("h3", f"Component {number} ", tag("small", facts))
    return tag("article", heading, spark, tag("div.modes", lists))


def _spark(values: Floats) -> Markup:
    means = np.array([p.mean() for p in np.array_split(values, min(len(values), _SPARK_POINTS))])
    low, high = min(means.min(), 0), max(means.max(), 0)
    heights = 29 - 28 * (np.array([0, *means, 0]) - low) / (high - low or 1)
    places = [0, *range(len(means)), len(means) - 1]
    points = " ".join(f"{x},{y:.1f}" for x, y in zip(places, heights, strict=True))
    shape = tag("title", "Activity over time"), tag("polygon", points=points)
    box = f"0 0 {len(means) - 1} 30"
    return tag("svg", shape, viewBox=box, preserveAspectRatio="none", role="img")


def of_run(run: Any, title: str) -> str:
    summary = run.summary()
    if not len(run):
        return _document(title, "A compressed run with no sealed snapshots.", ())
    lead = f"A compressed run. Each variable's error is at most {summary['tol']:g} of its "
    lead += f"{summary['relative_to']}."
    if not summary["closed"]:
        lead += " Its writer is still at work, or was killed."
    tiles = {
        "snapshots": f"{len(run):,}",
        "original": _size(summary["original_bytes"]),
        "compressed": _size(summary["bytes"]),
        "ratio": f"{summary['ratio']:,.1f}x",
        "largest error": f"{summary['relative_error']:.3g}",
    }
    exact = [(name, each) for name, each in summary["variables"].items() if each["exact"]]
    rows = [
        (
            *(shown(name, 120), " x ".join(map(str, each["shape"])), each["dtype"]),
            *(", ".join(map(str, each.get("ranks", ()))), _size(each["bytes"])),
            f"{each['ratio']:,.1f}x",
            "exact" if each["exact"] else f"{each['relative_error']:.3g}",
        )
        for name, each in (plots.compressed(summary) + exact)[:_MOST_ROWS]
    ]
    drawn = plots.of_run(run)
    header = ["variable", "shape", "type", "ranks", "size", "ratio", "error"]
    variables = _section(
        "Variables",
        "What each takes in the file, and its error against the original.",
        _image(drawn.get("variables"), "The size and the error of each variable"),
        _table(header, rows, {4, 5, 6}),
    )
    note = f"Snapshot {len(run) // 2:,}, as it is read back. The axes count grid points."
    picture = _image(drawn.get("snapshot"), "A snapshot")
    return _document(
        title, lead, tiles.items(), picture and _section("Snapshot", note, picture), variables
    )

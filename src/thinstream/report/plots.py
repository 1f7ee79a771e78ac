"""The figures. They use no global state, and read no label as mathematics."""

import math
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from thinstream.formats.schema import shortened
from thinstream.report.findings import Findings, Series
from thinstream.streams.scores.alerts import ODD_SLICE, THRESHOLD

BLUE, RED, GREY = "#2563a8", "#c8452d", "#6b7280"
WIDE, HALF = 10.5, 5.1  # inches
MOST_VARIABLES, MOST_PICTURES = 40, 6

_PIXELS = 400
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def shown(label: object, most: int = 48) -> str:
    """`label` in one short line, with what cannot be seen spelled out."""
    text = shortened(str(label), most)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _panels(
    width: float, height: float, rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#c4c9d0")
        axes.tick_params(colors=GREY, labelsize=9)
    return figure, panels


def _name(axes: Axes, x: str = "", y: str = "") -> None:
    axes.set_xlabel(shown(x), color=GREY, fontsize=9, **_PLAIN)
    axes.set_ylabel(shown(y), color=GREY, fontsize=9, **_PLAIN)


def _time_axis(axes: Axes, times: Any, clock: str, y: str) -> None:
    if times.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(locator)
        offsets = ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d %H:%M"]
        formats = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S.%f"]
        formatter = dates.ConciseDateFormatter(locator, formats=formats, offset_formats=offsets)
        axes.xaxis.set_major_formatter(formatter)
        axes.xaxis.get_offset_text().set(color=GREY, fontsize=9)
    _name(axes, "" if times.dtype.kind == "M" else clock, y)


def of_model(found: Findings) -> dict[str, Figure]:
    plots = {
        "spectrum": found.parts and _spectrum(found),
        "error": found.errors and _errors(found, found.errors),
        "activity": found.activity and _activity(found, found.activity),
        "alerts": (found.slice_scores or found.alerts) and _alerts(found),
    }
    return {name: figure for name, figure in plots.items() if isinstance(figure, Figure)}


def _spectrum(found: Findings) -> Figure:
    figure, (axes,) = _panels(HALF, 2.5)
    if len(found.spectra) == 1:
        (values,) = found.spectra.values()
        if len(values) <= 60:
            axes.bar(np.arange(len(values)) + 1, values, color=BLUE)
        else:
            axes.stairs(values, np.arange(len(values) + 1) + 0.5, fill=True, color=BLUE)
    else:
        lines = [axes.plot(np.arange(len(s)) + 1, s, "o-", ms=3)[0] for s in found.spectra.values()]
        legend = axes.legend(lines, map(shown, found.spectra), frameon=False, fontsize=9)
        for text in legend.get_texts():
            text.set(**_PLAIN)
        axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", scilimits=(-4, 9))
    _name(axes, "component", "weight" if found.is_cp else "singular value")
    return figure


def _errors(found: Findings, errors: Series) -> Figure:
    figure, (axes,) = _panels(HALF, 2.5)
    values = np.where(np.isfinite(errors.values), errors.values, np.nan)
    axes.plot(errors.times, values, "o-" if len(values) < 40 else "-", color=BLUE, ms=3, lw=1.2)
    axes.set_ylim(0, 1.1 * max(np.nanmax(values, initial=0), 1e-3))
    y = "misfit / its median" if found.is_cp else "relative error"
    _time_axis(axes, errors.times, found.clock, y)
    return figure


def _activity(found: Findings, activity: Series) -> Figure:
    times, values = activity
    heights = [0.9] * bool(found.volume) + [min(0.5 + 0.16 * len(values), 5)]
    figure, (*upper, axes) = _panels(
        WIDE, sum(heights) + 0.5, len(heights), sharex=True, height_ratios=heights
    )
    if found.volume:
        upper[0].fill_between(*found.volume, step="mid", color="#9aa5b3", lw=0)
        upper[0].set_ylim(bottom=0)
        upper[0].yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        _name(upper[0], y="weight" if found.stream.schema.weight else "rows")
    relative = values / np.maximum(np.abs(values).max(axis=1, keepdims=True), 1e-300)
    x = dates.date2num(times) if times.dtype.kind == "M" else times.astype(float)
    half = (x[1] - x[0]) / 2 if len(x) > 1 and x[1] > x[0] else 0.5
    box = (x[0] - half, x[-1] + half, len(values) + 0.5, 0.5)
    axes.imshow(relative, "RdBu", vmin=-1, vmax=1, aspect="auto", extent=box, interpolation="none")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(12, integer=True, min_n_ticks=1))
    _time_axis(axes, times, found.clock, "component")
    return figure


def _alerts(found: Findings) -> Figure:
    figure, (axes,) = _panels(WIDE, 1.9)
    if found.slice_scores:
        times, scores = found.slice_scores
        axes.plot(times, scores, color=BLUE, lw=1)
        axes.plot(times[scores > ODD_SLICE], scores[scores > ODD_SLICE], "o", color=RED, ms=4)
        axes.axhline(ODD_SLICE, color=GREY, lw=0.8, ls=":")
        _time_axis(axes, times, found.clock, "slice score")
    else:
        for number, alert in enumerate(found.alerts, 1):
            span = [alert.first_row, alert.last_row]
            axes.plot(span, [alert.score] * 2, "o-", color=RED, lw=4, ms=4)
            above: Any = {"xytext": (0, 4), "textcoords": "offset points", "ha": "center"}
            axes.annotate(str(number), (sum(span) / 2, alert.score), fontsize=8, **above)
        axes.set_xlim(0, 1.01 * max(found.stream.rows, *(a.last_row for a in found.alerts)))
        axes.set_ylim(THRESHOLD - 0.5, 1.15 * found.alerts[0].score)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        _name(axes, "row", "score")
    return figure


def components(found: Findings, most: int = 6) -> Figure:
    """The leading components, each with a panel of labels for every mode."""
    parts, order = found.parts[:most], len(found.modes)
    lines = max(len(matches) for part in parts for matches in part.members.values())
    figure, panels = _panels(WIDE, len(parts) * (0.6 + 0.2 * lines), len(parts), order)
    lists = [(k, *each) for k, part in enumerate(parts, 1) for each in part.members.items()]
    for axes, (number, mode, matches) in zip(panels, lists, strict=True):
        values = [match.value for match in matches]
        axes.barh(range(len(values)), values, color=[RED if v < 0 else BLUE for v in values])
        axes.set_yticks(range(len(values)), [shown(m.label, 28) for m in matches], **_PLAIN)
        axes.set_ylim(lines - 0.5, -0.5)
        axes.set_title(f"Component {number}: {shown(mode)}", loc="left", fontsize=10, **_PLAIN)
    return figure


def compressed(summary: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The name and the figures of each compressed variable, or of each of its parts."""
    return [
        (f"{name} {part['label']}" if "label" in part else name, variable | part)
        for name, variable in summary["variables"].items()
        if not variable["exact"]
        for part in variable.get("parts", [{}])
    ]


def of_run(run: Any) -> dict[str, Figure]:
    summary = run.summary()
    plots = {"variables": compressed(summary) and _variables(summary), "snapshot": _snapshot(run)}
    return {name: figure for name, figure in plots.items() if isinstance(figure, Figure)}


def _variables(summary: dict[str, Any]) -> Figure:
    parts = sorted(compressed(summary), key=lambda part: -part[1]["bytes"])[:MOST_VARIABLES]
    figure, (sizes, errors) = _panels(WIDE, 0.9 + 0.25 * len(parts), 1, 2, sharey=True)
    places = range(len(parts))
    sizes.barh(places, [part["bytes"] for _, part in parts], color=BLUE)
    sizes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    sizes.set_yticks(places, [shown(name, 28) for name, _ in parts], **_PLAIN)
    sizes.invert_yaxis()
    errors.barh(places, [min(part["relative_error"], 1e6) for _, part in parts], color=BLUE)
    errors.axvline(summary["tol"], color=RED, lw=1.2)
    _name(sizes, "size")
    _name(errors, "relative error, and the tolerance")
    return figure


def _snapshot(run: Any) -> Figure | None:
    """The middle snapshot of the first variables: their two longest axes, at the others' middle."""
    views = []
    for name in run.data_names() if len(run) else ():
        variable, summary = run[name], run.summary()["variables"][name]
        if variable.dtype.kind not in "fiub" or not all(variable.shape):
            continue
        for number, part in enumerate(summary.get("parts", [None])):
            fixed = {variable.dims.index(run.time_dim): len(run) // 2}
            if part:
                stored_axis = run.contents.layout.coded[name]
                fixed[variable.dims.index(variable.stored.dims[stored_axis])] = number
            views.append((f"{name} {part['label']}" if part else name, variable, fixed))
        if len(views) >= MOST_PICTURES:
            break
    if not (views := views[:MOST_PICTURES]):
        return None
    columns = min(len(views), 2 if len(views) == 4 else 3)
    rows = math.ceil(len(views) / columns)
    figure, panels = _panels(min(WIDE, 7 * columns), rows * (4.4 - 0.6 * columns), rows, columns)
    figure.set_layout_engine("constrained", w_pad=0.15)
    for axes, (title, variable, fixed) in zip(panels, views, strict=False):
        _picture(axes, title, variable, fixed)
    for axes in panels[len(views) :]:
        axes.remove()
    return figure


def _picture(axes: Axes, title: str, variable: Any, fixed: dict[int, int]) -> None:
    shape, dims = variable.shape, variable.dims
    free = [axis for axis, size in enumerate(shape) if axis not in fixed and size > 1]
    free = sorted(sorted(free, key=lambda axis: shape[axis])[-2:]) or list(fixed)[:1]
    most = _PIXELS if len(free) == 2 else 10 * _PIXELS
    key = [
        slice(None, None, -(-size // most)) if axis in free else fixed.get(axis, size // 2)
        for axis, size in enumerate(shape)
    ]
    values = np.ma.masked_invalid(np.ma.asarray(variable[tuple(key)], float))
    if len(free) == 1:
        axes.plot(np.arange(shape[free[0]])[key[free[0]]], values, color=BLUE, lw=1)
        _name(axes, dims[free[0]])
    else:
        if dims[free[0]].lower() in ("x", "lon", "longitude"):
            free, values = free[::-1], values.T
        height, width = (shape[axis] for axis in free)
        image = axes.imshow(
            values,
            origin="lower",
            extent=(-0.5, width - 0.5, -0.5, height - 0.5),
            aspect="equal" if 0.25 < width / height < 4 else "auto",
        )
        bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        bar.ax.tick_params(colors=GREY, labelsize=9)
        _name(axes, dims[free[1]], dims[free[0]])
    units = variable.attrs.get("units")
    text = shown(title) + (f" ({shown(units)})" if units else "")
    axes.set_title(text, loc="left", fontsize=10, **_PLAIN)

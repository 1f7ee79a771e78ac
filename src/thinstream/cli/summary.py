"""What a model or a stream holds: as plain data for `--json`, and as lines for a person."""

import sys
from typing import Any

import numpy as np

from thinstream.algebra.results import CP, SVD, Tucker
from thinstream.cli.alerts import say_alerts
from thinstream.cli.printing import say, say_table
from thinstream.formats.schema import mode_name, shortened
from thinstream.formats.times import time_text

Summary = dict[str, Any]

_FACTS = (
    *("error_is_exact", "error_estimate", "rank", "ranks", "tol"),
    *("half_life", "window", "window_events", "now", "cells", "norm"),
)
_LEAST_LOADING = 0.05  # a quarter of a percent of a component
_SPARK_WIDTH = 56


def summarise(saved: Any, top: int) -> Summary:
    """Facts about a Stream or a bare model, with each component's `top` labels in each mode."""
    labelled = hasattr(saved, "schema")
    model = saved.model if labelled else saved
    result = model.result() if all(model.shape or (0,)) else None
    summary: Summary = {"kind": type(model).__name__, "shape": list(model.shape or ())}
    summary["relative_error"] = getattr(model, "error", None)
    summary |= {name: getattr(model, name) for name in _FACTS if hasattr(model, name)}
    if hasattr(model, "rule"):
        summary["rule"] = model.rule and type(model.rule).__name__
    if hasattr(model, "loss"):
        summary |= {"loss": model.loss.name, "slices": len(model)}
    if isinstance(result, SVD):
        summary["singular_values"] = result.s
    elif isinstance(result, CP):
        summary["weights"] = result.weights
    if not labelled:
        return summary
    from thinstream.streams.labelled import core_and_factors
    from thinstream.streams.queries import terms

    schema = saved.schema
    summary |= {"rows": saved.rows, "shape": list(saved.shape), "modes": list(schema.modes)}
    summary |= {"time": schema.time, "weight": schema.weight, "dated": saved.dated}
    summary |= {"shared_labels": saved.shared_labels, "bad_rows": saved.ledger.bad_rows}
    if saved.slicer and saved.slicer.error:
        names = ("relative_error", "error_is_exact", "error_slices", "noise")
        summary |= dict(zip(names, saved.slicer.error, strict=False))
    members, columns = {}, []
    if result is not None:
        strengths, chosen, _ = terms(result)
        members, columns = saved._strongest(core_and_factors(result)[1], top), chosen.tolist()
        summary |= {"core_values": strengths} if isinstance(result, Tucker) else {}
    summary["components"] = [
        {
            "columns": at[: len(members)],
            "members": {
                mode: [member._asdict() for member in members[mode][k]]
                for mode, k in zip(members, at, strict=False)
            },
        }
        for at in columns
    ]
    if isinstance(result, CP):
        summary |= {"every": schema.every, "slice_starts": saved.slices()}
        for component, activity in zip(summary["components"], result.factors[-1].T, strict=True):
            component["activity"] = activity
        summary["slice_scores"] = saved.slice_scores()
    if saved.scores.kept:
        summary["alerts"] = [alert._asdict() for alert in saved.alerts()]
    return summary


def say_summary(summary: Summary) -> None:
    """Print the headline, the error and the components."""
    say(_headline(summary))
    if starts := summary.get("slice_starts"):
        every = f" of {summary['every']}" if summary["every"] else ""
        say(f"{summary['slices']:,} slices{every}, shown from {starts[0]} to {starts[-1]}.")
    if summary.get("now") is not None and (memory := _memory(summary)):
        say(f"{memory}, as of {time_text(summary['now'], summary.get('dated', False))}.")
    if summary["relative_error"] is not None:
        count = summary.get("error_slices", 0)
        span = f", over the last {count:,} slices" if 0 < count < summary.get("slices", 0) else ""
        noise = summary.get("noise")
        span += f"; Poisson noise alone would leave {noise:.4g}" if noise else ""
        say(f"Relative error {_error(summary)}{span}.")
    kinds = ("singular_values", "weights", "core_values")
    strengths: Any = next((summary[kind] for kind in kinds if kind in summary), ())
    if "components" not in summary:
        if len(strengths):
            name = "Weights" if "weights" in summary else "Singular values"
            say(f"{name}: {', '.join(map(_number, strengths))}")
        return
    used = int(np.count_nonzero(np.abs(strengths) > 1e-12 * np.abs(strengths).max(initial=0)))
    for index in range(used):
        say()
        _say_component(summary, index, strengths[index])
    if used < len(strengths) and "core_values" not in summary:
        say()
        say(f"The data fills only {used} of the {len(strengths)} components.")
    if "alerts" in summary:
        say_alerts(summary)


def _memory(summary: Summary) -> str:
    """How far back the model looks."""
    unit = " s" * summary.get("dated", False)
    forms = {"half_life": ("half-life", unit), "window": ("window", unit)}
    forms["window_events"] = ("window", " rows")
    said = (f"{a} {summary[key]:,.10g}{b}" for key, (a, b) in forms.items() if summary.get(key))
    return ", ".join(said).capitalize()


def _error(summary: Summary) -> str:
    error, estimate = summary["relative_error"], summary.get("error_estimate")
    if summary.get("error_is_exact"):
        return f"{error:.4g} (exact)"
    bound = f"at most {_rounded_up(error)}" if np.isfinite(error) else "without a bound"
    return bound if estimate is None else f"{bound}, and about {estimate:.3g}"


def _headline(summary: Summary) -> str:
    kind = summary["kind"].removeprefix("Streaming")
    rank = summary.get("rank") or ",".join(map(str, summary["ranks"]))
    loss = f" ({summary['loss']} loss)" if "loss" in summary else ""
    loss += f" ({summary['rule']} rule)" if summary.get("rule") else ""
    if not any(summary["shape"]):
        return f"An empty {kind}{loss}."
    if "rows" not in summary:
        shape = " x ".join(f"{size:,}" for size in summary["shape"])
        slices = f", over {summary['slices']:,} slices" if "slices" in summary else ""
        return f"Rank-{rank} {kind}{loss} of {shape}{slices}."
    sizes = zip(summary["shape"], summary["modes"], strict=True)
    shape = " x ".join(f"{mode_name(mode)} ({size:,})" for size, mode in sizes)
    return f"Rank-{rank} {kind}{loss} of {summary['rows']:,} rows: {shape}."


def _say_component(summary: Summary, index: int, strength: float) -> None:
    component = summary["components"][index]
    members = component["members"]
    signs = dict.fromkeys(members, 1.0)
    if "weights" in summary:
        say(f"Component {index + 1}: weight {_number(strength)}")
    else:
        # A vector may change sign together with its value, and plus is easier to read.
        signs = {mode: np.sign(each[0]["loading"]) if each else 1 for mode, each in members.items()}
        if "core_values" in summary:
            entry = ",".join(str(column + 1) for column in component["columns"])
            value = f"core entry ({entry}) is {_number(strength * np.prod(list(signs.values())))}"
        else:
            signs = dict.fromkeys(signs, next(iter(signs.values())))
            value = f"singular value {_number(strength)}"
        share = 100 * min(abs(strength) / (summary["norm"] or np.inf), 1) ** 2
        say(f"Component {index + 1}: {value}, {share:.3g}% of the energy")
    lines = [
        (
            mode_name(mode),
            ", ".join(
                f"{shortened(str(member['label']))} ({signs[mode] * member['loading']:.2f})"
                for place, member in enumerate(strongest)
                if place == 0 or abs(member["loading"]) >= _LEAST_LOADING
            ),
        )
        for mode, strongest in members.items()
    ]
    if "activity" in component:
        activity = component["activity"]
        peak = summary["slice_starts"][np.argmax(np.abs(activity))]
        lines.append(("activity", f"{_sparkline(activity)}  peak {peak}"))
    say_table(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _rounded_up(bound: float) -> str:
    """Four digits that are still an upper bound."""
    if 0 < bound < np.inf and float(f"{bound:.4g}") < bound:
        bound = float(f"{bound:.4g}") + 10 ** (np.floor(np.log10(bound)) - 3)
    return f"{bound:.4g}"


def _sparkline(values: Any) -> str:
    """A bar for each slice, or for the mean of a few, on a scale that includes zero."""
    bars = "▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else "_.-:=+*#"
    means = np.array(
        [part.mean() for part in np.array_split(values, min(len(values), _SPARK_WIDTH))]
    )
    low, high = min(means.min(), 0), max(means.max(), 0)
    return "".join(bars[round(7 * (mean - low) / (high - low or 1))] for mean in means.tolist())

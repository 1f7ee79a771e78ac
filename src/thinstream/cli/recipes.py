"""Options turned into a recipe for a Stream. No model's code is loaded until one is made."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import thinstream as ts
from thinstream.cli.options import Reading, Table, Tracking
from thinstream.errors import InputError
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.layout import cells
from thinstream.formats.readers import usual_modes, usual_time
from thinstream.formats.schema import Duration, Schema, name_key

if TYPE_CHECKING:
    from thinstream.streams import Stream

RULES = {"brand": "Brand", "sparse-brand": "SparseBrand", "koch-lubich": "KochLubich"}


@dataclass(frozen=True)
class Recipe:
    table: Table
    options: ReadOptions
    schema: Schema
    kind: str
    model: dict[str, Any]  # the arguments of `kind`, with a rule by its name

    def stream(self) -> Stream:
        """An empty one."""
        arguments, schema = dict(self.model), asdict(self.schema)
        if (rule := arguments.pop("rule", "default")) != "default":
            arguments["rule"] = getattr(ts, RULES[rule])()
        model = getattr(ts, self.kind)(**arguments)
        del schema["domain"]
        stream: Stream = ts.Stream(model, **schema, shared_labels=self.table.shared_labels)
        stream.ledger.notes["model"] = self.model
        return stream

    def resumed(self, path: Path) -> Stream:
        """The stream in `path`, which must have been made with these settings."""
        from thinstream.cli.run_info import is_run

        saved: Stream = None if is_run(path) else ts.load(path)  # type: ignore[assignment]
        if not isinstance(saved, ts.Stream):
            raise InputError(f"cannot resume {path}, which holds no model of a table")
        fresh = self.stream()
        was, now = _settings(saved), _settings(fresh)
        if was["command"] != now["command"]:
            raise InputError(f"cannot resume {path}, which thinstream {was['command']} made")
        changed = [
            f"--{name} was {_shown(was[name])} and is now {_shown(value)}"
            for name, value in now.items()
            if name in was and _shown(was[name]) != _shown(value)
        ]
        if changed:
            raise InputError(f"cannot resume {path} with other settings: {'; '.join(changed)}")
        # These two only say how rows are read, and a message may have asked for either.
        pattern = self.schema.time_format or saved.schema.time_format
        saved.schema = replace(saved.schema, time_format=pattern, lateness=self.schema.lateness)
        if saved.slicer:
            saved.slicer.lateness = saved.schema.late_slices
        return saved


def _settings(stream: Stream) -> dict[str, Any]:
    """By the names of their options."""
    model, schema, given = stream.model, stream.schema, stream.ledger.notes.get("model", {})
    found = {
        "command": type(model).__name__.removeprefix("Streaming").lower(),
        "modes": [name_key(mode) for mode in schema.modes],
        "time": schema.time and name_key(schema.time),
        "weight": schema.weight and name_key(schema.weight),
        "shared-labels": stream.shared_labels,
        "rank": getattr(model, "rank", None) or model.ranks,
        "half-life": model.half_life,
    }
    if schema.time_format:
        found["time-format"] = schema.time_format
    if stream.slicer:
        names = {"seed": "seed", "nonnegative": "nonnegative", "max_rows": "max-slices"}
        found |= {option: given[name] for name, option in names.items() if name in given}
        return found | {"every": schema.step and schema.step.length, "loss": model.loss.name}
    rules = {kind: name for name, kind in RULES.items()}
    found |= {"window": model.window, "window-events": model.window_events, "memory": model.memory}
    return found | {"rule": rules.get(type(model.rule).__name__, "default")}


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if value is None or isinstance(value, bool):
        return "given" if value else "not given"
    return value if isinstance(value, str) else f"{value:.12g}"


def svd(table: Table, reading: Reading, rank: int, tracking: Tracking) -> Recipe:
    modes = _modes(table, reading)
    if len(modes) != 2:
        more = "; tucker takes more" * (len(modes) > 2)
        raise InputError(f"--modes must name two columns, not {','.join(modes)!r}{more}")
    return _tracked(table, reading, modes, tracking, "StreamingSVD", rank=rank)


def tucker(table: Table, reading: Reading, rank: str, tracking: Tracking) -> Recipe:
    modes, numbers = _modes(table, reading), re.findall(r"[^\s,x]+", rank)
    if len(modes) < 2:
        raise InputError("--modes must name two columns or more, as in src,dst,port")
    if len(numbers) not in (1, len(modes)) or not all(map(str.isdecimal, numbers)):
        raise InputError(
            f"--rank must be one whole number, or one for each of {len(modes)} modes, not {rank!r}"
        )
    ranks = tuple(map(int, numbers)) * (len(modes) // len(numbers))
    return _tracked(table, reading, modes, tracking, "StreamingTucker", ranks=ranks)


def cp(
    table: Table,
    reading: Reading,
    time: str,
    every: str,
    half_life: str | None,
    lateness: str,
    model: dict[str, Any],
) -> Recipe:
    Duration.parse("--every", every)
    modes = tuple(mode for mode in _modes(table, reading) if table.modes or mode != time)
    schema = Schema(modes, time, table.weight, every, reading.time_format, lateness=lateness)
    slices = None if half_life is None else schema.in_slices("--half-life", half_life)
    return Recipe(table, _options(reading), schema, "StreamingCP", model | {"half_life": slices})


def _tracked(
    table: Table,
    reading: Reading,
    modes: tuple[str, ...],
    tracking: Tracking,
    kind: str,
    **model: Any,
) -> Recipe:
    rule, epoch = tracking.rule.strip().lower().replace("_", "-"), False
    if rule not in ("default", *RULES):
        raise InputError(f"--rule must be default, {', '.join(RULES)}, not {tracking.rule!r}")
    time, options = tracking.time, _options(reading)
    for name in ("half_life", "window"):
        if (text := getattr(tracking, name)) is not None:
            flag = f"--{name.replace('_', '-')}"
            model[name], has_unit = Duration.parse(flag, text)
            if has_unit and not (time := time or usual_time(table.files[0], options)):
                raise InputError(f"{flag} {text} needs --time; a bare number counts rows")
            epoch |= has_unit
    if tracking.window_events is not None:
        model["window_events"] = tracking.window_events
    schema = Schema(modes, time, table.weight, None, reading.time_format, epoch)
    model |= {"rule": rule, "memory": tracking.memory}
    return Recipe(table, options, schema, kind, model)


def _options(reading: Reading) -> ReadOptions:
    return ReadOptions(**{k: v for k, v in vars(reading).items() if k != "time_format"})


def _modes(table: Table, reading: Reading) -> tuple[str, ...]:
    """A list such as `src, dst`. A name with a comma goes in double quotes."""
    if table.modes is None:
        return usual_modes(table.files[0], _options(reading))
    return tuple(name.strip() for name in cells(table.modes, ","))

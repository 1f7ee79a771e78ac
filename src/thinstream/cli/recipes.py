"""Options turned into a recipe for a Stream. No model's code is loaded until one is made."""

import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import thinstream as ts
from thinstream.cli.options import Reading, Table, Tracking
from thinstream.errors import InputError
from thinstream.formats.layout import TextOptions, cells
from thinstream.formats.schema import Duration, Schema

if TYPE_CHECKING:
    from thinstream.streams import Stream

RULES = {"brand": "Brand", "sparse-brand": "SparseBrand", "koch-lubich": "KochLubich"}


@dataclass(frozen=True)
class Recipe:
    table: Table
    options: TextOptions
    schema: Schema
    kind: str
    model: dict[str, Any]  # the arguments of `kind`, with a rule by its name

    def stream(self, device: str) -> "Stream":
        """An empty one."""
        arguments, schema = dict(self.model), asdict(self.schema)
        if (rule := arguments.pop("rule", "default")) != "default":
            arguments["rule"] = getattr(ts, RULES[rule])()
        model = getattr(ts, self.kind)(**arguments, device=device)
        del schema["domain"]
        stream: Stream = ts.Stream(model, **schema, shared_labels=self.table.shared_labels)
        return stream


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
    model: dict[str, Any],
) -> Recipe:
    step, slices = Duration.parse("--every", every), None
    if half_life is not None:
        length, has_unit = Duration.parse("--half-life", half_life)
        if has_unit and not step.has_unit:
            raise InputError(f"--half-life {half_life} needs a unit on --every too")
        slices = length / step.length if has_unit else length
    schema = Schema(_modes(table, reading), time, table.weight, every, reading.time_format)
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
    for name in ("half_life", "window"):
        if (text := getattr(tracking, name)) is not None:
            flag = f"--{name.replace('_', '-')}"
            model[name], has_unit = Duration.parse(flag, text)
            if has_unit and tracking.time is None:
                raise InputError(f"{flag} {text} needs --time; a bare number counts rows")
            epoch |= has_unit
    if tracking.window_events is not None:
        model["window_events"] = tracking.window_events
    schema = Schema(modes, tracking.time, table.weight, None, reading.time_format, epoch)
    model |= {"rule": rule, "memory": tracking.memory}
    return Recipe(table, _options(reading), schema, kind, model)


def _options(reading: Reading) -> TextOptions:
    return TextOptions(**{k: v for k, v in vars(reading).items() if k != "time_format"})


def _modes(table: Table, reading: Reading) -> tuple[str, ...]:
    """A list such as `src, dst`. A name with a comma goes in double quotes."""
    if table.modes is None:
        raise InputError("give --modes")
    return tuple(name.strip() for name in cells(table.modes, ","))

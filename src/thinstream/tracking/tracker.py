"""What a model asks of an update rule."""

from typing import Any, Protocol, Self

from thinstream.algebra import Tucker
from thinstream.algebra.arrays import Floats, Integers


class Tracker(Protocol):
    """The state of one rule: a Tucker model of A, the decayed sum of all that was added.

    The model checks every argument but those of `add_events` and `predict`, where a kernel does
    it faster. Arrays are in C order and are only read. A call that raises changes nothing.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The largest id of each mode, plus 1."""

    @property
    def now(self) -> float:
        """The latest time seen, or minus infinity."""

    @property
    def nbytes(self) -> int: ...

    @property
    def cells(self) -> int:
        """How many of the data's cells are retained."""

    @property
    def exact(self) -> bool:
        """Whether `error` is the true error, and not only a bound."""

    def add_events(self, coords: Integers, values: Floats, times: Floats) -> bool:
        """Add one or more int64 `coords`; False, with nothing changed, if anything is invalid.

        Empty float64 `values` are ones. Empty `times` are ticks after `now`, from 1 at the start.
        An event before `now` counts at its own time.
        """

    def add_cells(self, coords: Integers, values: Floats, time: float) -> None:
        """Add one or more float64 `values` as a single update."""

    def add_block(self, block: Floats, peak: float, time: float) -> None:
        """Add a dense array whose largest magnitude is `peak`, which is above 0."""

    def add_outer(self, factors: list[Floats], peak: float, time: float) -> None:
        """Add `peak` times the sum of the outer products of columns whose entries are at most 1."""

    def extend(self, shape: tuple[int, ...], time: float) -> None:
        """Let the first `len(shape)` modes reach these sizes, and the clock `time`."""

    def forget(self, mode: int, ids: Integers) -> None:
        """Set A to zero wherever `mode` has one of these ids."""

    def held(self, mode: int) -> Integers:
        """The ids of `mode` that have not faded away."""

    def converge(self) -> None: ...

    def predict(self, coords: Integers, out: Floats) -> bool:
        """Write the model's value at each cell; False if `coords` is invalid."""

    def model(self) -> tuple[Tucker, list[Integers]]:
        """The model as of now, with orthonormal factors, and the id of each factor row."""

    def norm(self) -> float: ...

    def error(self) -> float:
        """Never below ||A - model|| / ||A||."""

    def error_estimate(self) -> float: ...

    def reranked(self, ranks: tuple[int, ...]) -> Self:
        """A tracker of the same A at other ranks."""

    def add_shard(self, other: Self, ids: list[Integers | None]) -> None:
        """Add the A of `other`, which has equal settings, decaying both to the later `now`.

        Its id i of a mode becomes `ids[mode][i]`, or stays where that is None. `converge`
        follows the last shard.
        """

    def to_state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None:
        """Take what `to_state` gave; a ValueError if a kernel could not trust it."""


class Rule(Protocol):
    """A rule's options, as a frozen dataclass."""

    def start(self, ranks: tuple[int, ...], half_life: float | None, memory: int) -> Tracker: ...

"""A Tucker model as the files that TuckerMPI writes and its reconstruction driver reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from thinstream.algebra.arrays import Floats
from thinstream.algebra.results import Tucker
from thinstream.archive.atomic import replacing

Scaling = tuple[int, Sequence[tuple[float, float]]]
Write = Callable[[Path, Tucker, Scaling | None], list[Path]]


@contextmanager
def writing() -> Iterator[Write]:
    """Yield `write(prefix, model, scaling)`. No file appears until all of them are complete.

    `scaling` is a mode and, for each of its indices, (scale, shift): x = stored * scale - shift.
    """
    stale: list[Path] = []
    with ExitStack() as pending:

        def write(prefix: Path, model: Tucker, scaling: Scaling | None) -> list[Path]:
            texts = {
                "size.txt": [str(len(factor)) for factor in model.factors],
                "ranks.txt": [str(rank) for rank in model.core.shape],
            }
            if scaling is None:  # the driver would apply an earlier export's
                stale.append(Path(f"{prefix}_scale.txt"))
            else:
                pairs = (f"{scale!r} {shift!r}" for scale, shift in scaling[1])
                texts["scale.txt"] = [str(scaling[0]), *pairs]
            arrays = {f"mat_{mode}.mpi": factor for mode, factor in enumerate(model.factors)}
            arrays["core.mpi"] = model.core
            paths = {end: Path(f"{prefix}_{end}") for end in (*texts, *arrays)}
            for end, lines in texts.items():
                pending.enter_context(replacing(paths[end])).write_text("\n".join(lines) + "\n")
            for end, array in arrays.items():
                _write_column_major(array, pending.enter_context(replacing(paths[end])))
            return list(paths.values())

        yield write
    for path in stale:
        path.unlink(missing_ok=True)


def _write_column_major(array: Floats, path: Path) -> None:
    with path.open("wb") as file:
        for slab in array.T:
            file.write(np.ascontiguousarray(slab, "<f8").data)

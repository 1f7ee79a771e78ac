"""One Tucker model of a compressed variable, whose segments each have factors of their own."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thinstream.algebra.results import Tucker
from thinstream.compression import StreamingHOSVD
from thinstream.formats.fields import conventions
from thinstream.formats.fields.tuckermpi import Scaling
from thinstream.runs.figures import pooled
from thinstream.runs.reading import Run

_FINEST = 1e-12


class Exported(NamedTuple):
    """The model's modes are a snapshot's axes reversed, then time: TuckerMPI's own order."""

    model: Tucker
    scaling: Scaling | None
    error: float


def as_tucker(run: Run, name: str, tol: float, progress: Callable[[int], None]) -> Exported:
    """Refit the decoded snapshots so that the error against the original stays within `tol`.

    The run's error and the refit's add as norms. The indices of a split variable are scaled to
    equal weight, so that one joint budget bounds each. Missing cells are given the mean.
    """
    contents, variable = run.contents, run.variables[name]
    assert contents.settings is not None
    axis, shape = contents.layout.coded[name], variable.stored.shape
    parts = [part for part in contents.layout.parts() if part[0] == name]
    scale, offset = conventions.packing(variable.stored)
    moments = np.array([pooled([s.figures[part] for s in contents.segments]) for part in parts])
    cells, means, stds = moments[:, 0], moments[:, 1] * scale + offset, moments[:, 2] * abs(scale)
    spent = max(contents.error(part) for part in parts)
    # The size of each part that the tolerance is relative to, over all of its cells.
    share = np.sqrt(cells * len(parts) / math.prod(variable.shape))
    sizes = share * (stds if contents.settings.relative_to == "spread" else np.hypot(stds, means))
    sizes /= 1 + spent * any(s.steps < s.stored for s in contents.segments)
    if axis is None:
        units, centres = np.ones(1), np.zeros(1)
    else:
        units, centres = np.where(sizes > 0, sizes, 1), means
    norm = math.hypot(*((np.hypot(stds, means - centres) + spent * sizes) / units))
    allowed = (tol - spent) * min((sizes / units)[sizes > 0], default=0)
    refit = StreamingHOSVD(tol=max(_FINEST, min(0.5, allowed / norm if norm else 0)))
    along = [-1 if k == axis else 1 for k in range(len(shape))]
    means, centres, units = (values.reshape(along) for values in (means, centres, units))
    done = 0
    for block in variable.blocks(range(len(run))):
        for snapshot in conventions.decode(variable.stored, block):
            values = np.where(np.isnan(snapshot), means, snapshot)
            refit.update(((values - centres) / units).T)
        progress(done := done + len(block))
    scaling = None
    if axis is not None:
        pairs = zip(units.ravel().tolist(), (-centres).ravel().tolist(), strict=True)
        scaling = len(shape) - 1 - axis, list(pairs)
    return Exported(Tucker(*refit.result()), scaling, max(tol, spent))

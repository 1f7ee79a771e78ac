"""The sampled solver's engine on a GPU: one kernel for each operation.

It draws the cells that the CPU draws, so the two differ only in the order of their sums.
"""

import cupy

from thinstream.algebra.arrays import Array
from thinstream.algebra.devices import cuda_kernel
from thinstream.gcp.array_engine import ArrayEngine
from thinstream.gcp.engine import BETA1, BETA2, TINY

_RUN = 16  # cells a thread of `mttkrp`, summed before it writes while their row stays the same

# These repeat `cells._below`, `cells._hash` and `cells.draw`.
_RANDOM = """
typedef unsigned long long u64;
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ULL;
__device__ long long below(u64 seed, u64 counter, long long limit) {
    u64 z = seed + counter * GOLDEN;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
    return (long long)((double)(z >> 11) * 0x1p-53 * limit);
}
"""
_DRAW = """
    long long cell[ORDER], flat = 0, row = -1;
    if (i % count < listed) {
        row = listed == nnz ? i % count : below(seed, i * ORDER, nnz);
        for (int k = 0; k < ORDER; k++) cell[k] = known[row * ORDER + k];
    } else {
        u64 code = 0;
        for (int k = 0; k < ORDER; k++) {
            cell[k] = below(seed, i * ORDER + k, shape[k]);
            flat = flat * shape[k] + cell[k];
            code = (code + cell[k]) * GOLDEN;
            code ^= code >> 32;
        }
        if (!slots) row = flat;
        for (u64 slot = code * GOLDEN >> 32; row < 0 && table[slot & (slots - 1)]; slot++) {
            const long long found = table[slot & (slots - 1)] - 1;
            bool same = true;
            for (int k = 0; k < ORDER; k++) same &= known[found * ORDER + k] == cell[k];
            if (same) row = found;
        }
    }
    for (int k = 0; k < ORDER; k++) coords[i * ORDER + k] = cell[k];
    x[i] = row < 0 ? 0.0 : values[row];
"""
_VALUES = """
    const double* row[ORDER];
    for (int k = 0; k < ORDER; k++) row[k] = &rows[(starts[k] + coords[i * ORDER + k]) * WIDTH];
    double sum = 0;
    for (int column = 0; column < WIDTH; column += 2) {
        double2 term = {1, 1};
        for (int k = 0; k < ORDER; k++) {
            const double2 pair = *(const double2*)(row[k] + column);
            term.x *= pair.x, term.y *= pair.y;
        }
        sum += term.x + term.y;
    }
    m[i] = sum;
"""
_MTTKRP = """
    const long long column = i % WIDTH, begin = i / WIDTH * RUN, base = starts[FIRST];
    long long last[ORDER];
    double sum[ORDER], entry[ORDER];
    for (int k = 0; k < ORDER; k++) sum[k] = last[k] = 0;
    for (long long cell = begin; cell < min(begin + RUN, (long long)y.size()); cell++) {
        for (int k = 0; k < ORDER; k++) {
            const long long row = starts[k] + coords[cell * ORDER + k];
            if (row != last[k] && sum[k] != 0) {
                atomicAdd(&out[(last[k] - base) * WIDTH + column], sum[k]);
                sum[k] = 0;
            }
            last[k] = row, entry[k] = rows[row * WIDTH + column];
        }
        for (int k = FIRST; k < END; k++) {
            double term = y[cell];
            for (int other = 0; other < ORDER; other++) if (other != k) term *= entry[other];
            sum[k] += term;
        }
    }
    for (int k = FIRST; k < END; k++)
        if (sum[k] != 0) atomicAdd(&out[(last[k] - base) * WIDTH + column], sum[k]);
"""
_STEP = f"""
    mean = {BETA1} * mean + {1 - BETA1} * g;
    square = {BETA2} * square + {1 - BETA2} * g * g + {TINY};
    a = max(a - scale * rates * mean / sqrt(square), lower + least * rates);
    g = 0;
"""
_MODEL = "raw float64 rows, raw int64 starts, raw int64 coords"


def _constants(**values: int) -> str:
    return "".join(f"constexpr int {name} = {value};" for name, value in values.items())


class CudaEngine(ArrayEngine):
    batch = 1 << 24

    def __init__(self) -> None:
        super().__init__(cupy)

    def draw(
        self, source: tuple[Array, ...], nnz: int, listed: int, size: int, steps: int, seed: int
    ) -> tuple[Array, Array]:
        table, _, _, shape = source
        coords, x = cupy.empty((steps, size, len(shape)), "i8"), cupy.empty((steps, size))
        inputs = "raw int32 table, raw int64 known, raw float64 values, raw int64 shape, "
        inputs += "int64 slots, int64 nnz, int64 listed, int64 count, int64 seed"
        head = _RANDOM + _constants(ORDER=len(shape))
        cuda_kernel(inputs, "raw int64 coords, raw float64 x", _DRAW, head)(
            *source, table.size, nnz, listed, size, seed, coords, x, size=x.size
        )
        return coords, x

    def model_values(self, rows: Array, starts: Array, coords: Array) -> Array:
        m, head = cupy.empty(len(coords)), _constants(ORDER=coords.shape[1], WIDTH=rows.shape[1])
        cuda_kernel(_MODEL, "raw float64 m", _VALUES, head)(rows, starts, coords, m, size=len(m))
        return m

    def mttkrp(
        self, rows: Array, starts: Array, coords: Array, y: Array, modes: range, out: Array
    ) -> None:
        order, width = coords.shape[1], rows.shape[1]
        head = _constants(ORDER=order, WIDTH=width, RUN=_RUN, FIRST=modes.start, END=modes.stop)
        cuda_kernel(f"{_MODEL}, raw float64 y", "raw float64 out", _MTTKRP, head)(
            rows, starts, coords, y, out, size=-(-len(y) // _RUN) * width
        )

    def step(
        self,
        a: Array,
        g: Array,
        moments: Array,
        rates: Array,
        scale: float,
        lower: float,
        floor: float,
    ) -> None:
        inputs = "float64 rates, float64 scale, float64 lower, float64 least"
        cuda_kernel(inputs, "float64 a, float64 g, float64 mean, float64 square", _STEP)(
            rates, scale, lower, floor, a, g, moments[: len(a)], moments[len(a) :]
        )

"""Passes that would read a CuPy array several times through the array API, as one kernel each."""

from functools import cache
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.devices import cuda_kernel

_THREADS, _BLOCKS = 512, 512  # enough to keep the memory of the largest cards busy

_FOLD = """
extern "C" __global__ void fold(
    const T* __restrict__ values, long long size, double a, double b, float* out, double* partial
) {
    double s[COUNT];
    for (int k = 0; k < COUNT; k++) s[k] = k < SUMS ? 0.0 : -1.0 / 0.0;
    const long long stride = (long long)gridDim.x * THREADS;
    #pragma unroll 4
    for (long long i = (long long)blockIdx.x * THREADS + threadIdx.x; i < size; i += stride) {
        const T x = values[i];
        BODY
    }
    __shared__ double lanes[THREADS];
    for (int k = 0; k < COUNT; k++) {
        for (int half = THREADS / 2; half; half /= 2) {
            if (threadIdx.x >= half && threadIdx.x < 2 * half) lanes[threadIdx.x] = s[k];
            __syncthreads();
            if (threadIdx.x < half) {
                const double other = lanes[threadIdx.x + half];
                s[k] = k < SUMS ? s[k] + other : fmax(s[k], other);
            }
        }
        if (!threadIdx.x) partial[blockIdx.x * COUNT + k] = s[k];
        __syncthreads();
    }
}
"""

_ROUND = "const T exact = fabs(x) * (T)a, rounded = floor(exact + (T)b);"


@cache
def _compiled(body: str, single: bool, sums: int, count: int) -> Any:
    import cupy

    names = {"T": "float" if single else "double", "SUMS": sums, "COUNT": count}
    head = "".join(f"#define {k} {v}\n" for k, v in (names | {"THREADS": _THREADS}).items())
    return cupy.RawKernel(head + _FOLD.replace("BODY", body), "fold", ("--fmad=false",))


def _fold(
    values: Array, body: str, sums: int, maxima: int = 0, a: float = 0, b: float = 0, out: Any = 0
) -> list[float]:
    """Run `body` on each value x. It adds to the first `sums` of s[], and raises the others."""
    import cupy

    with values.device:
        values, blocks = cupy.ascontiguousarray(values), min(_BLOCKS, values.size // 4096 + 1)
        partial = cupy.empty((blocks, sums + maxima))
        kernel = _compiled(body, values.dtype == np.float32, sums, sums + maxima)
        kernel((blocks,), (_THREADS,), (values, values.size, float(a), float(b), out, partial))
        found = partial.get()
    with np.errstate(all="ignore"):
        return [*found[:, :sums].sum(axis=0).tolist(), *found[:, sums:].max(axis=0).tolist()]


def sum_squares(values: Array) -> float:
    return _fold(values, "s[0] += (double)x * x;", 1)[0]


def scan(
    values: Array, pivot: float, gain: float, out: Array | None
) -> tuple[int, float, float, float, float]:
    """`moments._scan`. `out` is contiguous float32."""
    body = """const double shifted = x * b - a;
        if (out) out[i] = shifted;
        if (x == x) { s[0] += 1; s[1] += shifted; s[2] += shifted * shifted; }
        s[3] = fmax(s[3], (double)-x); s[4] = fmax(s[4], (double)x);"""
    cells, total, squares, low, high = _fold(
        values, body, 3, 2, pivot, gain, 0 if out is None else out
    )
    return int(cells), total, squares, -low, high


def sum_errors(values: Array, gain: float, lift: float) -> list[float]:
    """`quantiser._sum_errors`."""
    body = """const double error = exact - rounded;
        s[0] += error * error;
        if (rounded > 0) { s[1] += error; s[2] += 1; }"""
    return _fold(values, _ROUND + body, 3, 0, gain, lift)


def levels(values: Array, gain: float, lift: float) -> Array:
    """`quantiser._round_all`."""
    body = _ROUND + "level = copysign(rounded, x);"
    return cuda_kernel("T x, float64 a, float64 b", "int32 level", body)(values, gain, lift)

"""Eight multiply-adds as one vector instruction.

Rows of a factor are 16 or so numbers long, too short for the compiler's loop vectoriser. They are
padded to a multiple of `LANES`, and kernels step through them with `add_scaled`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


@intrinsic
def add_scaled(_: Any, target: Any, to: Any, scale: Any, source: Any, start: Any) -> Any:
    """target.flat[to : to + 8] += scale * source.flat[start : start + 8], for C-order float64."""
    if any(array.dtype != types.float64 or array.layout != "C" for array in (target, source)):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)

        def address(array: int, offset: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array])
            return builder.bitcast(builder.gep(data.data, [arguments[offset]]), vector.as_pointer())

        scales = ir.Constant(vector, None)
        for lane in range(LANES):
            scales = builder.insert_element(scales, arguments[2], ir.IntType(32)(lane))
        out = address(0, 1)
        term = builder.fmul(scales, builder.load(address(3, 4), align=8), flags=["contract"])
        total = builder.fadd(builder.load(out, align=8), term, flags=["contract"])
        builder.store(total, out, align=8)

    return types.void(target, types.intp, types.float64, source, types.intp), emit


@intrinsic
def set_scaled(_: Any, target: Any, to: Any, scale: Any, source: Any, start: Any) -> Any:
    """target.flat[to : to + 8] = scale * source.flat[start : start + 8], for C-order float64."""
    if any(array.dtype != types.float64 or array.layout != "C" for array in (target, source)):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)

        def address(array: int, offset: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array])
            return builder.bitcast(builder.gep(data.data, [arguments[offset]]), vector.as_pointer())

        scales = ir.Constant(vector, None)
        for lane in range(LANES):
            scales = builder.insert_element(scales, arguments[2], ir.IntType(32)(lane))
        out = address(0, 1)
        term = builder.fmul(scales, builder.load(address(3, 4), align=8), flags=["contract"])
        builder.store(term, out, align=8)

    return types.void(target, types.intp, types.float64, source, types.intp), emit

"""Eight doubles as one value inside a kernel.

A factor's row is too short for the compiler's loop vectoriser, which leaves most ranks to its
scalar remainder loop. Kernels therefore keep rows padded with zeros to a multiple of `WIDTH`, and
walk them in explicit vectors. LLVM lowers these to whatever the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from thinstream.algebra.arrays import Floats

WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT = ir.IntType(32)
intrinsic: Any = extending.intrinsic  # callers do not pass the typing context that it declares


def padded(width: int) -> int:
    return -(-width // WIDTH) * WIDTH


def padded_zeros(rows: int, rank: int) -> Floats:
    """A zero matrix of `rank` columns or a few more, whose rows start on cache lines."""
    return aligned((rows, padded(rank)), np.zeros)


def padded_copy(matrix: Floats) -> Floats:
    rows, rank = matrix.shape
    copy = aligned((rows, padded(rank)), np.empty)
    copy[:, :rank], copy[:, rank:] = matrix, 0.0
    return copy


def aligned(shape: tuple[int, ...], allocate: Callable[[int], Floats]) -> Floats:
    """An array from `np.zeros` or `np.empty` that starts on a cache line."""
    size = math.prod(shape)
    memory = allocate(size + WIDTH)
    skip = -memory.ctypes.data // memory.itemsize % WIDTH
    return memory[skip : skip + size].reshape(shape)


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, kind, matrix, args[1 : 1 + kind.ndim])
    return builder.bitcast(pointer, _VECTOR.as_pointer())


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def _fill(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + WIDTH]`, unchecked."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=8, typ=_VECTOR)

    return _LANES(matrix, types.intp, types.intp), build


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`matrix[row, column : column + WIDTH] = lanes`, unchecked."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=8)

    return types.void(matrix, types.intp, types.intp, _LANES), build


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start fetching what `load` would read. Of a vector, `row` is the index."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return types.void(matrix, types.intp, types.intp), build


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    """`value` in every lane."""
    return _LANES(types.float64), lambda context, builder, signature, args: _fill(builder, args[0])


@intrinsic
def add_scaled(typing: Any, target: Any, to: Any, scale: Any, source: Any, start: Any) -> Any:
    """target.flat[to : to + WIDTH] += scale * source.flat[start : start + WIDTH], unchecked."""
    if any(array.dtype != types.float64 or array.layout != "C" for array in (target, source)):
        return None

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def address(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, args[array]).data
            return builder.bitcast(builder.gep(data, [args[array + 1]]), _VECTOR.as_pointer())

        old, term = (builder.load(address(array), align=8, typ=_VECTOR) for array in (0, 3))
        term = builder.fmul(_fill(builder, args[2]), term, flags=("contract",))
        builder.store(builder.fadd(old, term, flags=("contract",)), address(0), align=8)

    return types.void(target, types.intp, types.float64, source, types.intp), build


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of the lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, double = f"llvm.vector.reduce.fadd.v{WIDTH}f64", ir.DoubleType()
        return _call(builder, name, double, double(-0.0), args[0], fastmath=("reassoc",))

    return types.float64(_LANES), build


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=("contract",))

        return _LANES(_LANES, _LANES), build

    @overload(symbol)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")

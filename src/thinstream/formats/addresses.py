"""What kernels that read text need and Numba lacks: words at any address, and a bit search."""

from typing import Any

from numba import types
from numba.extending import intrinsic


def _typed_load(context: Any, address: Any, like: Any) -> Any:
    """The integer of `like`'s type at `address`, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(like).as_pointer())
        return builder.load(pointer, align=1)

    return like(address, like), generate


def _typed_store(context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        builder.store(arguments[1], pointer, align=1)
        return arguments[1]

    return value(address, value), generate


def _typed_trailing_zeros(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return word(word), generate


load: Any = intrinsic(_typed_load)
store: Any = intrinsic(_typed_store)
trailing_zeros: Any = intrinsic(_typed_trailing_zeros)

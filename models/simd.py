"""A value of 64 floats that stays in registers. LLVM cuts it to the processor's vector width."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from ..common.jit import inline

WIDTH = 64
_IR = ir.VectorType(ir.FloatType(), WIDTH)


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _IR)


_VECTOR = _Vector(f"float32x{WIDTH}")


def _pointer(builder: Any, address: Any, first: Any) -> Any:
    start = builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [first])
    return builder.bitcast(start, _IR.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
    return builder.call(function, arguments, **flags)


@inline
def scratch(count: int) -> Any:
    """Return zeros, and their first address that starts a cache line."""
    memory = np.zeros(count + 16, np.float32)
    return memory, (np.int64(memory.ctypes.data) + 63) // 64 * 64


@intrinsic
def load(typing: Any, address: Any, first: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(builder, *arguments), typ=_IR, align=4)

    return _VECTOR(types.int64, types.int64), generate


@intrinsic
def load_bfloat16(typing: Any, address: Any, first: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        half, word = ir.IntType(16), ir.IntType(32)
        halves, words = ir.VectorType(half, WIDTH), ir.VectorType(word, WIDTH)
        start = builder.gep(builder.inttoptr(arguments[0], half.as_pointer()), [arguments[1]])
        loaded = builder.load(builder.bitcast(start, halves.as_pointer()), typ=halves, align=2)
        return builder.bitcast(builder.shl(builder.zext(loaded, words), words([16] * WIDTH)), _IR)

    return _VECTOR(types.int64, types.int64), generate


@intrinsic
def store(typing: Any, address: Any, first: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(builder, *arguments[:2]), align=4)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, _VECTOR), generate


@intrinsic
def repeat(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        one = builder.insert_element(_IR(None), arguments[0], word(0))
        return builder.shuffle_vector(one, one, ir.VectorType(word, WIDTH)(None))

    return _VECTOR(types.float32), generate


@intrinsic
def add(typing: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return _VECTOR(_VECTOR, _VECTOR), generate


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "fmuladd", _IR, list(arguments))

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


@intrinsic
def rectify(typing: Any, vector: Any) -> Any:
    """The ReLU. A NaN stays, as in torch, so that the check of the loss sees it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = _IR(None)
        return builder.select(builder.fcmp_ordered("<", arguments[0], zeros), zeros, arguments[0])

    return _VECTOR(_VECTOR), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = ir.FloatType()(-0.0)
        return _call(
            builder, "vector.reduce.fadd", start.type, [start, *arguments], fastmath=("reassoc",)
        )

    return types.float32(_VECTOR), generate

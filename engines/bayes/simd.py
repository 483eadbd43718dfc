"""Explicit vector operations for kernels.

LLVM does not vectorise a short loop over slices of one array, since they might overlap. These intrinsics use its
portable vector types, which it lowers to whichever instructions the processor has. They check no bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8
"""The float64 values in one cache line."""
MASK_BITS = 32
"""The uint16 values in one cache line."""


def _get_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector_type: Any
) -> Any:
    """Return a pointer to vector `index` of the contiguous `array`, viewed as consecutive vectors."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector_type.as_pointer()), [index])


def _generate_multiply_add(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    vector_type = ir.VectorType(ir.DoubleType(), LANES)
    pointers = [
        _get_vector_pointer(context, builder, signature.args[i], arguments[i], arguments[i + 1], vector_type)
        for i in (0, 2, 4)
    ]
    total, left, right = (builder.load(pointer, align=8) for pointer in pointers)
    product = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(total, product, flags=["contract"]), pointers[0], align=8)


def _type_multiply_add(
    typing_context: Any, totals: Any, total: Any, lefts: Any, left: Any, rights: Any, right: Any
) -> Any:
    return types.void(totals, types.intp, lefts, types.intp, rights, types.intp), _generate_multiply_add


def _generate_slice_add(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    totals, index, values, offset = arguments
    vector_type = ir.VectorType(ir.DoubleType(), LANES)
    pointer = _get_vector_pointer(context, builder, signature.args[0], totals, index, vector_type)
    first = builder.gep(context.make_array(signature.args[2])(context, builder, values).data, [offset])
    addend = builder.load(builder.bitcast(first, vector_type.as_pointer()), align=8)
    builder.store(builder.fadd(builder.load(pointer, align=8), addend), pointer, align=8)


def _type_slice_add(typing_context: Any, totals: Any, index: Any, values: Any, offset: Any) -> Any:
    return types.void(totals, types.intp, values, types.intp), _generate_slice_add


def _generate_masked_add(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    counts, index, mask, amount = arguments
    vector_type = ir.VectorType(ir.IntType(16), MASK_BITS)
    pointer = _get_vector_pointer(context, builder, signature.args[0], counts, index, vector_type)
    zeros = ir.Constant(vector_type, None)
    first_lanes = ir.Constant(ir.VectorType(ir.IntType(32), MASK_BITS), None)
    amounts = builder.shuffle_vector(
        builder.insert_element(zeros, amount, ir.IntType(32)(0)), zeros, first_lanes
    )
    selected = builder.select(builder.bitcast(mask, ir.VectorType(ir.IntType(1), MASK_BITS)), amounts, zeros)
    builder.store(builder.add(builder.load(pointer, align=2), selected), pointer, align=2)


def _type_masked_add(typing_context: Any, counts: Any, index: Any, mask: Any, amount: Any) -> Any:
    return types.void(counts, types.intp, types.uint32, types.uint16), _generate_masked_add


multiply_add: Any = intrinsic(_type_multiply_add)
"""`multiply_add(totals, i, lefts, j, rights, k)` adds vector j of `lefts` times vector k of `rights` to vector i
of `totals`. The arrays are float64, and a vector is `LANES` consecutive values."""

add_slice: Any = intrinsic(_type_slice_add)
"""`add_slice(totals, i, values, offset)` adds `values[offset : offset + LANES]` to vector i of `totals`."""

add_masked: Any = intrinsic(_type_masked_add)
"""`add_masked(counts, i, mask, amount)` adds `amount` to `counts[i * MASK_BITS + b]` for each set bit b of `mask`."""

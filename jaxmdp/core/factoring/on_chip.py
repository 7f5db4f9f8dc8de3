"""`factors.eliminate` as one GPU kernel, which keeps each matrix in registers.

XLA would send a matrix to device memory and back at every step. Here each thread holds a column.
The rows move up one place at each step, so the pivot's row is always in the first register and the
loop needs no unrolling. Only the pivot and its column pass through shared memory.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, math, memref, vector
from jax.interpreters import mlir
from jaxlib.mlir.dialects import gpu
from jaxtyping import Array, Float

_THREADS, _WARP = 128, 32
_LOAD_BYTES = 16


def invert(
    chain: Float[Array, "#L S S"], discount: Float[Array, "#L S"], leak: Float[Array, "#L S"]
) -> Float[Array, "L S S"]:
    """The inverse of `I - discount * chain`, for up to 128 states."""
    arrays = chain, discount, leak
    return _compiled(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))(*arrays)


@functools.lru_cache(maxsize=64)
def _compiled(*inputs: jax.ShapeDtypeStruct) -> Any:
    count, size = max(x.shape[0] for x in inputs), inputs[0].shape[-1]
    dtype = np.dtype(inputs[0].dtype)
    width = max(4, 1 << (size - 1).bit_length())
    # Steps take turns with two buffers, so that one barrier each is enough.
    shared = jax.ShapeDtypeStruct((2, _THREADS), dtype)
    with mlir.make_ir_context(), ir.Location.unknown():
        return mosaic.as_gpu_kernel(
            functools.partial(_kernel, width=width, run=_LOAD_BYTES // dtype.itemsize),
            grid=(-(-count * width // _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            in_shape=inputs,
            out_shape=jax.ShapeDtypeStruct((count, size, size), dtype),
            smem_scratch_shape=(shared, shared),
            kernel_name="invert_chains",
        )


def _index(value: Any) -> Any:
    return mosaic.c(value, ir.IndexType.get()) if isinstance(value, int) else value


def _below(left: Any, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ult, _index(left), _index(right))


def _load(array: Any, *indices: Any) -> Any:
    """Clamps the indices, which also broadcasts an axis of length 1."""
    pairs = zip(indices, array.type.shape, strict=True)
    return memref.load(array, [arith.minui(_index(i), _index(length - 1)) for i, length in pairs])


def _swap(value: Any, distance: int) -> Any:
    """The same value in the thread of this warp whose number differs by the bit `distance`."""
    bits = arith.bitcast(ir.IntegerType.get_signless(value.type.width), value)
    return arith.bitcast(value.type, mosaic.utils.shfl_bfly(bits, distance))


def _kernel(
    _: Any, chain: Any, discount: Any, leak: Any, inverse: Any, shared: Any, *, width: int, run: int
) -> None:
    """Gives `width` threads to each matrix. Shared memory moves `run` numbers at a time."""
    (count, size, _), number = inverse.type.shape, inverse.type.element_type
    shared_sums, shared_column = shared
    zero, one = mosaic.c(0, number), mosaic.c(1, number)
    numbers = ir.VectorType.get((run,), number)

    thread = gpu.thread_id(gpu.Dimension.x)
    column = arith.remui(thread, _index(width))
    first_thread = arith.subi(thread, column)
    overall = arith.addi(arith.muli(gpu.block_id(gpu.Dimension.x), _index(_THREADS)), thread)
    member = arith.divui(overall, _index(width))
    in_matrix = _below(column, size)

    def slot(offset: Any) -> Any:
        return arith.addi(first_thread, _index(offset))

    def eliminate(k: Any, carry: list[Any]) -> list[Any]:
        own_leak, top, *rest = carry
        is_pivot, turn = arith.cmpi(arith.CmpIPredicate.eq, column, k), arith.remui(k, _index(2))

        outflow = arith.select(is_pivot, own_leak, arith.select(_below(k, column), top, zero))
        for bit in range(min(width, _WARP).bit_length() - 1):
            outflow = arith.addf(outflow, _swap(outflow, 1 << bit))
        memref.store(outflow, shared_sums, [turn, thread])
        with mosaic.when(is_pivot):
            entries = [own_leak, *rest, *[zero] * (-size % run)]
            for start in range(0, size, run):
                part = vector.from_elements(numbers, entries[start : start + run])
                vector.store(part, shared_column, [turn, slot(start)], alignment=_LOAD_BYTES)
        gpu.barrier()

        sums = [memref.load(shared_sums, [turn, slot(warp)]) for warp in range(0, width, _WARP)]
        scale = arith.divf(one, functools.reduce(arith.addf, sums))
        parts = [
            vector.load(numbers, shared_column, [turn, slot(start)], alignment=_LOAD_BYTES)
            for start in range(0, size, run)
        ]
        pivot_leak, *inflow = (vector.extract(parts[i // run], [], [i % run]) for i in range(size))
        own_inflow = _load(shared_column, turn, slot(arith.subi(arith.maxui(column, k), k)))
        bottom = arith.select(is_pivot, scale, arith.mulf(top, scale))
        # The pivot's own column is to be multiplied by `scale`, which is at least 1.
        weight = arith.select(is_pivot, arith.subf(scale, one), bottom)
        return [
            math.fma(own_inflow, arith.mulf(pivot_leak, scale), own_leak),
            *(math.fma(flow, weight, entry) for flow, entry in zip(inflow, rest, strict=True)),
            bottom,
        ]

    flows = [
        arith.mulf(_load(discount, member, row), _load(chain, member, row, column))
        for row in range(size)
    ]
    start = [_load(leak, member, column), *(arith.select(in_matrix, x, zero) for x in flows)]
    _, *entries = mosaic.fori(_index(size), start)(eliminate).results
    with mosaic.when(arith.andi(in_matrix, _below(member, count))):
        for row, entry in enumerate(entries):
            memref.store(entry, inverse, [member, _index(row), column])

"""One 63-bit digest a slot, in the format of `kvscope.log.digests`.

Each head vector becomes a weighted sum of its raw bits, which is salted by its layer and by K or V, and then
mixed. The plain sum of those hashes ignores the order of heads, and their sum weighted by head does not.
All of it wraps at 64 bits, so the order of summation is free and every device gets the same answer.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from kvscope.kernels.addressing import element_offset
from kvscope.kernels.checks import check_indices, check_pages
from kvscope.kernels.launch import Submit, ceil_div, dispatch, kernel, power_of_two, run_now
from kvscope.kernels.pages import Pages
from kvscope.log.digests import BLANK, NAN_BIT, ORDERED_SHIFT, UNORDERED_SHIFT

if TYPE_CHECKING:
    import triton.language as tl

# The bits of infinity. Without its sign, a NaN is any greater pattern.
_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
_TILE_ELEMENTS = 4096
# The twin gathers this much at a time, to stay in the CPU's cache.
_CHUNK_ELEMENTS = 1 << 17


def digest_slots(pages: Pages, slots: torch.Tensor, out: torch.Tensor, *, submit: Submit = run_now) -> None:
    """Set `out[i]` to the digest of all that slot `slots[i]` holds, or to 0 if it is outside the pool."""
    check_pages("pages", pages)
    check_indices("slots", slots, (None,), pages.tensor.device)
    check_indices("out", out, tuple(slots.shape), pages.tensor.device)
    dispatch(submit, out.device, _launch, _twin, pages, slots, out)


# The next three functions serve both sides: they take uint64 arrays of numpy's or of Triton's.


def _mix(x: tl.tensor) -> tl.tensor:
    """A bijection that spreads every bit and keeps 0, so that a blank slot's digest is 0."""
    x = (x ^ (x >> 32)) * 0x5851F42D4C957F2D
    x = (x ^ (x >> 29)) * 0x2545F4914F6CDD1D
    return x ^ (x >> 32)


def _weight(index: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """An odd 32-bit number for each index of axis 1, 2 or 3. Its product with an element cannot wrap."""
    return (_mix(index * 4 + axis) >> 32) | 1


def _pack(ordered: tl.tensor, unordered: tl.tensor) -> tl.tensor:
    """The top bits of each sum, in their fields."""
    ordered = ordered >> (64 - (UNORDERED_SHIFT - ORDERED_SHIFT))
    unordered = unordered >> (64 - (63 - UNORDERED_SHIFT))
    return (ordered << ORDERED_SHIFT) | (unordered << UNORDERED_SHIFT)


@lru_cache(maxsize=64)
def _weights(size: int, axis: int) -> np.ndarray:
    return _weight(np.arange(size, dtype=np.uint64), axis)


def _twin(pages: Pages, slots: torch.Tensor, out: torch.Tensor) -> None:
    inside, blocks, tokens = pages.locate(slots)
    digests = np.empty(len(blocks), np.uint64)
    sizes, infinity = pages.sizes, _INFINITY[pages.layout.dtype]
    step = ceil_div(_CHUNK_ELEMENTS, sizes.layer * 2 * sizes.head * sizes.dim)
    for start in range(0, len(blocks), step):
        chunk = slice(start, start + step)
        halves = [half[:, blocks[chunk], tokens[chunk]].swapaxes(0, 1) for half in pages.bits]
        shape = (-1, sizes.layer, sizes.head, sizes.dim)
        digests[chunk] = _digest_bits([half.reshape(shape) for half in halves], infinity)
    result = out.numpy()
    result[:] = BLANK
    result[inside] = digests


def _digest_bits(halves: list[np.ndarray], infinity: int) -> np.ndarray:
    """Digests of keys and values, each a (slot, layer, head, dim) array, which is overwritten."""
    slots, layers, heads, dim = halves[0].shape
    sums, has_nan = np.empty((slots, 2 * layers, heads), np.uint64), np.zeros(slots, bool)
    for kv, bits in enumerate(halves):
        sums[:, kv::2] = np.einsum("slhd,d->slh", bits, _weights(dim, 1))
        bits <<= 1  # drops the sign
        has_nan |= bits.max(axis=(1, 2, 3)) > infinity << 1
    by_head = _mix(sums * _weights(2 * layers, 2)[:, None]).sum(axis=1)
    return _pack(by_head @ _weights(heads, 3), by_head.sum(axis=1)) | has_nan * np.uint64(NAN_BIT)


def _launch(pages: Pages, slots: torch.Tensor, out: torch.Tensor) -> None:
    sizes = pages.sizes
    vectors = sizes.layer * 2 * sizes.head
    tile_dim = power_of_two(sizes.dim)
    _digest_kernel.launch(
        (len(slots),),
        pages.tensor,
        pages.strides,
        sizes.block,
        slots,
        out,
        VECTORS=vectors,
        BLOCK_SIZE=sizes.token,
        HEADS=sizes.head,
        DIM=sizes.dim,
        INFINITY=_INFINITY[pages.layout.dtype],
        TILE_VECTORS=min(power_of_two(vectors), ceil_div(_TILE_ELEMENTS, tile_dim)),
        TILE_DIM=tile_dim,
    )


@kernel(varying=("blocks", "slots", "out"))
def _digest_kernel(
    pool: tl.tensor,
    stride: tl.tuple,
    blocks: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    VECTORS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    INFINITY: tl.constexpr,
    TILE_VECTORS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0))
    block, token = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    # A slot outside the pool loads nothing, and zeros digest to 0.
    vectors = tl.where((slot >= 0) & (block < blocks), VECTORS, 0)
    dim = tl.arange(0, TILE_DIM)[None, :]
    dim_weight = _weight(dim.to(tl.uint64), 1)
    ordered = tl.zeros((TILE_VECTORS,), tl.uint64)
    unordered = tl.zeros((TILE_VECTORS,), tl.uint64)
    largest = tl.zeros((TILE_VECTORS, TILE_DIM), tl.uint32)
    for first in range(0, VECTORS, TILE_VECTORS):
        vector = first + tl.arange(0, TILE_VECTORS)
        plane, head = vector // HEADS, vector % HEADS
        offset = element_offset(
            stride, plane[:, None] // 2, plane[:, None] % 2, block, token, head[:, None], dim
        )
        data = tl.load(pool + offset, mask=(vector[:, None] < vectors) & (dim < DIM), other=0.0)
        if data.dtype == tl.float32:
            bits = data.to(tl.uint32, bitcast=True)
            largest = tl.maximum(largest, bits & 0x7FFFFFFF)
        else:
            bits = data.to(tl.uint16, bitcast=True).to(tl.uint32)
            largest = tl.maximum(largest, bits & 0x7FFF)
        hashes = _mix(tl.sum(bits.to(tl.uint64) * dim_weight, axis=1) * _weight(plane.to(tl.uint64), 2))
        ordered += hashes * _weight(head.to(tl.uint64), 3)
        unordered += hashes
    digest = _pack(tl.sum(ordered), tl.sum(unordered)).to(tl.int64)
    tl.store(out + tl.program_id(0), digest | tl.where(tl.max(largest) > INFINITY, NAN_BIT, 0))

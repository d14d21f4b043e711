"""Copy whole or partial blocks within a pool, between pools, or between a GPU and pinned host memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from kvscope.kernels.addressing import element_offset
from kvscope.kernels.checks import LaunchError, check_indices, check_pages
from kvscope.kernels.launch import Submit, ceil_div, dispatch, kernel, power_of_two, run_now
from kvscope.kernels.pages import Pages

if TYPE_CHECKING:
    import triton.language as tl

_TILE_BYTES = 16384
# A few programs fill the bus, and leave the rest of the GPU to the compute stream.
_HOST_PROGRAMS = 32
_DEVICE_PROGRAMS = 65536


def move_blocks(
    src: Pages,
    dst: Pages,
    src_blocks: torch.Tensor,
    dst_blocks: torch.Tensor,
    counts: torch.Tensor,
    *,
    submit: Submit = run_now,
) -> None:
    """Copy the first `counts[i]` slots of block `src_blocks[i]` to block `dst_blocks[i]`, in every layer.

    A pair with a block outside its pool is skipped, and a count is clamped to the block's size. Pairs run
    in no fixed order, so one pair's target must not be another's source or target.
    """
    check_pages("src", src)
    check_pages("dst", dst)
    _check_alike(src, dst)
    device = _compute_device(src, dst)
    check_indices("src_blocks", src_blocks, (None,), device)
    check_indices("dst_blocks", dst_blocks, tuple(src_blocks.shape), device)
    check_indices("counts", counts, tuple(src_blocks.shape), device)
    dispatch(submit, device, _launch, _twin, src, dst, src_blocks, dst_blocks, counts)


def _check_alike(src: Pages, dst: Pages) -> None:
    if dst.layout.dtype != src.layout.dtype:
        raise LaunchError("dst", f"has dtype {dst.layout.dtype}, but src has {src.layout.dtype}")
    for axis, wanted, size in zip(src.sizes._fields, src.sizes, dst.sizes, strict=True):
        if axis != "block" and size != wanted:
            raise LaunchError("dst", f"has size {size} on the {axis} axis, but src has {wanted}")


def _compute_device(src: Pages, dst: Pages) -> torch.device:
    device = src.tensor.device if src.tensor.is_cuda else dst.tensor.device
    for name, tensor in (("src", src.tensor), ("dst", dst.tensor)):
        if tensor.device == device:
            continue
        if tensor.is_cuda:
            raise LaunchError(
                name, f"must be on {device} or in pinned host memory, but is on {tensor.device}"
            )
        if not tensor.is_pinned():
            raise LaunchError(
                name,
                f"is in unpinned host memory, which {device} cannot address; allocate it with pinned=True",
            )
    return device


def _twin(
    src: Pages, dst: Pages, src_blocks: torch.Tensor, dst_blocks: torch.Tensor, counts: torch.Tensor
) -> None:
    for source, target, count in zip(src_blocks.tolist(), dst_blocks.tolist(), counts.tolist(), strict=True):
        if 0 <= source < src.sizes.block and 0 <= target < dst.sizes.block and count > 0:
            for src_half, dst_half in zip(src.bits, dst.bits, strict=True):
                slots = dst_half[:, target, :count]
                slots[...] = src_half[:, source, :count].reshape(slots.shape)


def _launch(
    src: Pages, dst: Pages, src_blocks: torch.Tensor, dst_blocks: torch.Tensor, counts: torch.Tensor
) -> None:
    sizes = src.sizes
    vectors = sizes.layer * 2 * sizes.token * sizes.head
    tile_dim = power_of_two(sizes.dim)
    tile_vectors = min(power_of_two(vectors), ceil_div(_TILE_BYTES, tile_dim * src.layout.itemsize))
    tiles = len(counts) * ceil_div(vectors, tile_vectors)
    programs = _DEVICE_PROGRAMS if src.tensor.device == dst.tensor.device else _HOST_PROGRAMS
    # Follow the host's memory order if there is one, since the bus rewards long runs most.
    leader = (src if src.tensor.is_cpu else dst).layout
    _move_kernel.launch(
        (min(tiles, programs),),
        src_blocks,
        dst_blocks,
        counts,
        tiles,
        src.tensor,
        src.strides,
        sizes.block,
        dst.tensor,
        dst.strides,
        dst.sizes.block,
        VECTORS=vectors,
        BLOCK_SIZE=sizes.token,
        HEADS=sizes.head,
        DIM=sizes.dim,
        HEADS_INSIDE=leader.axis("head").stride < leader.axis("token").stride,
        TILE_VECTORS=tile_vectors,
        TILE_DIM=tile_dim,
        num_warps=8,
    )


@kernel(varying=("src_blocks", "dst_blocks", "counts", "tiles", "src_size", "dst_size"))
def _move_kernel(
    src_blocks: tl.tensor,
    dst_blocks: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    src: tl.tensor,
    src_stride: tl.tuple,
    src_size: tl.tensor,
    dst: tl.tensor,
    dst_stride: tl.tuple,
    dst_size: tl.tensor,
    VECTORS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_INSIDE: tl.constexpr,
    TILE_VECTORS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """A block is VECTORS head vectors, over all its layers. Programs take tiles of them in turn."""
    tiles_per_block = (VECTORS + TILE_VECTORS - 1) // TILE_VECTORS
    dim = tl.arange(0, TILE_DIM)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        pair = tile // tiles_per_block
        source, target, count = tl.load(src_blocks + pair), tl.load(dst_blocks + pair), tl.load(counts + pair)
        count = tl.where((source >= 0) & (source < src_size) & (target >= 0) & (target < dst_size), count, 0)
        vector = tile % tiles_per_block * TILE_VECTORS + tl.arange(0, TILE_VECTORS)[:, None]
        plane = vector // (BLOCK_SIZE * HEADS)
        layer, kv = plane // 2, plane % 2
        if HEADS_INSIDE:
            token, head = vector // HEADS % BLOCK_SIZE, vector % HEADS
        else:
            token, head = vector % BLOCK_SIZE, vector // BLOCK_SIZE % HEADS
        mask = (vector < VECTORS) & (token < count) & (dim < DIM)
        data = tl.load(src + element_offset(src_stride, layer, kv, source, token, head, dim), mask=mask)
        tl.store(dst + element_offset(dst_stride, layer, kv, target, token, head, dim), data, mask=mask)

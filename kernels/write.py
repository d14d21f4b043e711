"""Write one layer's new keys and values into their slots."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from kvscope.kernels.addressing import element_offset
from kvscope.kernels.checks import check_indices, check_layer, check_pages, check_vectors
from kvscope.kernels.launch import Submit, ceil_div, dispatch, kernel, power_of_two, run_now
from kvscope.kernels.pages import Pages, raw_bits

if TYPE_CHECKING:
    import triton.language as tl

_TILE_ELEMENTS = 2048


def write_cache(
    pages: Pages,
    layer: int,
    key: torch.Tensor,
    value: torch.Tensor,
    slots: torch.Tensor,
    *,
    submit: Submit = run_now,
) -> None:
    """Store `key[i]` and `value[i]`, each (kv_heads, dim), in slot `slots[i]` = block * block_size + offset.

    A slot outside the pool, such as the padding slot -1, is skipped.
    """
    check_pages("pages", pages)
    check_layer(layer, pages)
    check_vectors("key", key, (None, pages.sizes.head, pages.sizes.dim), pages)
    check_vectors("value", value, tuple(key.shape), pages)
    check_indices("slots", slots, (key.shape[0],), key.device)
    dispatch(submit, key.device, _launch, _twin, pages, layer, key, value, slots)


def _twin(pages: Pages, layer: int, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
    inside, blocks, tokens = pages.locate(slots)
    kept = slice(None) if len(blocks) == len(inside) else inside
    for half, vectors in zip(pages.bits, (key, value), strict=True):
        half[layer, blocks, tokens] = raw_bits(vectors)[kept].reshape(-1, *half.shape[3:])


def _launch(pages: Pages, layer: int, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
    sizes = pages.sizes
    tile_dim = power_of_two(sizes.dim)
    tile_heads = min(power_of_two(sizes.head), ceil_div(_TILE_ELEMENTS, tile_dim))
    _write_kernel.launch(
        (len(slots), ceil_div(sizes.head, tile_heads)),
        pages.tensor,
        pages.strides,
        sizes.block,
        layer,
        key,
        key.stride()[:2],
        value,
        value.stride()[:2],
        slots,
        BLOCK_SIZE=sizes.token,
        HEADS=sizes.head,
        DIM=sizes.dim,
        TILE_HEADS=tile_heads,
        TILE_DIM=tile_dim,
    )


@kernel(varying=("blocks", "layer", "slots"))
def _write_kernel(
    pool: tl.tensor,
    stride: tl.tuple,
    blocks: tl.tensor,
    layer: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tuple,
    value: tl.tensor,
    value_stride: tl.tuple,
    slots: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)).to(tl.int64)[:, None]
    dim = tl.arange(0, TILE_DIM)[None, :]
    mask = (head < HEADS) & (dim < DIM)
    # The three loads are independent, so their latencies overlap.
    slot = tl.load(slots + token)
    keys = tl.load(key + token * key_stride[0] + head * key_stride[1] + dim, mask=mask)
    values = tl.load(value + token * value_stride[0] + head * value_stride[1] + dim, mask=mask)
    block = slot // BLOCK_SIZE
    if (slot >= 0) & (block < blocks):
        tl.store(pool + element_offset(stride, layer, 0, block, slot % BLOCK_SIZE, head, dim), keys, mask)
        tl.store(pool + element_offset(stride, layer, 1, block, slot % BLOCK_SIZE, head, dim), values, mask)

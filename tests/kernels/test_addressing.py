"""Kernels follow a layout's strides, whatever they are."""

import math

import pytest
import torch

from kvscope.kernels.attention import paged_attention
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.layouts import AXES, CATALOG, Axis, Layout

SIZES = {"layer": 3, "kv": 2, "block": 3, "token": 3, "head": 3, "dim": 3}


def spread_pool(rig, order, outer_stride):
    """A pool whose outermost axis has gaps. The gaps are never touched, so a CPU gives them no memory."""
    axes = [Axis(order[0], SIZES[order[0]], 2 * outer_stride)]
    for index, name in enumerate(order[1:], 2):
        axes.append(Axis(name, SIZES[name], 2 * math.prod(SIZES[inner] for inner in order[index:])))
    layout = Layout("spread", "float16", 2, tuple(axes))
    try:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=torch.float16, device=rig.device)
    except RuntimeError:
        pytest.skip(f"cannot reserve {layout.nbytes} bytes")
    return Pages(tensor, layout)


def exercise(rig, pages, query, key, value):
    """Use every kernel on the last index of every axis."""
    slots, digests, out = rig.indices([8, 7, 6]), rig.indices([0] * 3), torch.empty_like(query)
    move_blocks(pages, pages, rig.indices([2]), rig.indices([0]), rig.indices([3]))
    move_blocks(pages, pages, rig.indices([1]), rig.indices([2]), rig.indices([3]))
    write_cache(pages, 2, key, value, slots)
    digest_slots(pages, slots, digests)
    indices = map(rig.indices, ([[0, 2]], [0], [0, 3], [6]))
    paged_attention(pages, 2, query, out, *indices, max_query=3, scale=1.0)
    return digests.tolist(), out


@pytest.mark.parametrize("outer", AXES)
def test_offsets_past_32_bits(rig, outer):
    # A stride of 2**30 fits 32 bits and twice it does not, which is the product that would wrap.
    order = [outer, *(AXES[index] for index in rig.permutation(6) if AXES[index] != outer)]
    spread = spread_pool(rig, order, 2**31 // (SIZES[outer] - 1))
    dense = rig.pages(layers=3, blocks=3, block_size=3, heads=3, head_dim=3, dtype="float16")
    spread.logical.copy_(dense.logical)
    vectors = rig.random(3, 3, 3, 3, dtype=torch.float16)
    assert spread.layout.offset({outer: SIZES[outer] - 1}) == 2 * 2**31
    (digests, out), (dense_digests, dense_out) = (exercise(rig, pages, *vectors) for pages in (spread, dense))
    rig.assert_holds(dense, spread.logical)
    assert digests == dense_digests
    torch.testing.assert_close(out, dense_out, rtol=3e-3, atol=3e-3)


ALWAYS = {"fused", "x-packed", "page_unified"}
RUNNABLE = [
    pytest.param(name, marks=() if name in ALWAYS else pytest.mark.full)
    for name, family in CATALOG.items()
    if "2" in family.symbols and name not in ("indexer", "sglang-vectorized")
]


@pytest.mark.parametrize("name", RUNNABLE)
def test_every_kernel_gives_the_same_in_a_named_layout(rig, name):
    sizes = {"layers": 3, "blocks": 3, "block_size": 3, "heads": 4, "head_dim": 16, "dtype": "float16"}
    dense, other = rig.pages(**sizes), rig.pages(name, **sizes, head_groups=2)
    rig.fill(other, dense.logical)
    vectors = rig.random(3, 3, 4, 16, dtype=torch.float16)
    (digests, out), (dense_digests, dense_out) = (exercise(rig, pages, *vectors) for pages in (other, dense))
    rig.assert_holds(other, dense.logical)
    assert digests == dense_digests
    torch.testing.assert_close(out, dense_out, rtol=3e-3, atol=3e-3)

"""Pools built the way each engine builds them, with torch alone, as the oracle for the catalog.

Each builder gives the tensor that a user would hold, and views of its keys and values as
(layer, block, token, head, dim), where an axis may be split.
"""

import torch

L, B, N, H, D, X, G = 3, 5, 16, 6, 32, 8, 2
SIZES = {"layers": L, "blocks": B, "block_size": N, "heads": H, "head_dim": D, "head_groups": G}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def permuted(shape, order):
    """vLLM allocates in a stride order, and permutes back to the logical shape."""
    return zeros(*(shape[axis] for axis in order)).permute([order.index(axis) for axis in range(len(order))])


def halves_first(*order):
    pool = permuted((L, 2, B, N, H, D), order)
    return pool[0], pool.unbind(1)


def blocks_first(*order):
    pool = permuted((L, B, 2, N, H, D), order)
    return pool[0], pool.unbind(2)


def fused(*order):
    pool = permuted((L, B, H, N, 2 * D), order)
    return pool[0], pool.transpose(2, 3).split(D, dim=-1)


def packed_keys(half):
    return half.view(L, B, H, D // X, N, X).permute(0, 1, 4, 2, 3, 5)


def x_packed(*order):
    pool = permuted((L, B, 2, N, H * D), order) if order else zeros(L, 2, B, N * H * D)
    keys, values = pool.unbind(2 if order else 1)
    return pool[0], (packed_keys(keys), values.view(L, B, H, D, N).permute(0, 1, 4, 2, 3))


def vectorized():
    keys, values = zeros(2, L, B, H, N // X, D, X)
    return values[0], (packed_keys(keys), values.permute(0, 1, 3, 5, 2, 4))


def cpu():
    pool = zeros(L, B, H, N, 2 * D)
    return pool[0], pool.view(L, B, H, 2 * N, D).transpose(2, 3).chunk(2, dim=2)


def dense(axes, held, first=()):
    """A contiguous pool with these axes. The user holds `pool[first]` with the shape `held`."""
    sizes = {"l": L, "k": 2, "b": B, "n": N, "h": H, "d": D, "g": G, "i": H // G}
    pool = zeros(*(sizes[axis] for axis in axes))
    logical = pool.permute([axes.index(axis) for axis in "klbnghid" if axis in axes])
    return pool[first].view(held), logical.unbind() if "k" in axes else (logical,)


BUILDERS = [
    ("NHD", halves_first, 0, 1, 2, 3, 4, 5),
    ("HND", halves_first, 0, 1, 2, 4, 3, 5),
    ("block-NHD", blocks_first, 0, 1, 2, 3, 4, 5),
    ("block-HND", blocks_first, 0, 1, 2, 4, 3, 5),
    ("cross-NHD", halves_first, 2, 0, 1, 3, 4, 5),
    ("cross-NHD", blocks_first, 1, 0, 2, 3, 4, 5),
    ("cross-HND", halves_first, 2, 4, 0, 1, 3, 5),
    ("cross-HND", blocks_first, 1, 4, 0, 2, 3, 5),
    ("cross-HND-flashinfer", blocks_first, 1, 2, 4, 0, 3, 5),
    ("fused-HND", fused, 0, 1, 2, 3, 4),
    ("fused", fused, 0, 1, 3, 2, 4),
    ("LHBNC", fused, 0, 2, 1, 3, 4),
    ("BLHNC", fused, 1, 0, 2, 3, 4),
    ("BLNHC", fused, 1, 0, 3, 2, 4),
    ("BHLNC", fused, 1, 2, 0, 3, 4),
    ("x-packed", x_packed),
    ("x-packed", x_packed, 0, 2, 1, 3, 4),
    ("block-x-packed", x_packed, 0, 1, 2, 3, 4),
    ("vllm-cpu", cpu),
    ("MLA", dense, "lbnd", (B, N, D), 0),
    ("MLA", dense, "lbnd", (B * N, 1, D), 0),
    ("MLA", dense, "lbnd", (L, B * N, 1, D)),
    ("sglang-NHD", dense, "klbnhd", (B * N, H, D), (0, 0)),
    ("sglang-HND", dense, "klbhnd", (B, H, N, D), (0, 0)),
    ("sglang-vectorized", vectorized),
    ("layer_first", dense, "klbnhd", (2, L, B * N, H, D)),
    ("page_first", dense, "kbnlhd", (2, B * N, L, H, D)),
    ("page_first_direct", dense, "kblnhd", (2, B, L, N, H, D)),
    ("page_head", dense, "kbhnld", (2, B, H, N, L, D)),
    ("page_unified", dense, "bglknid", (B, G, L, 2, N, H // G, D)),
    ("page_first-MLA", dense, "bnld", (B * N, L, 1, D)),
    ("page_first_direct-MLA", dense, "blnd", (B, L, N, 1, D)),
    ("trtllm", dense, "blkhnd", (B, L, 2, H * N * D)),
    ("trtllm-K", dense, "blhnd", (B, L, 1, H * N * D)),
    ("KV_2LTD", dense, "bklnhd", (2, L, N, H * D), 0),
    ("KV_T2D", dense, "lbnkhd", (N, 2, H * D), (0, 0)),
    ("KV_2TD", dense, "lbknhd", (2, N, H * D), (0, 0)),
    ("KV_MLA_FMT", dense, "blnd", (1, L, N, D), 0),
]


def build(builder, *arguments):
    """The held tensor, the sizes, and each element's byte offset as (kv, layer, block, token, head, dim)."""
    held, halves = builder(*arguments)
    addresses = torch.arange(0, held.untyped_storage().nbytes(), 2)
    offsets = torch.stack(
        [
            addresses.as_strided(v.shape, v.stride(), v.storage_offset()).reshape(L, B, N, -1, D)
            for v in halves
        ]
    )
    return held, SIZES | ({} if offsets.shape[-2] == H else {"heads": 1, "head_groups": 1}), offsets

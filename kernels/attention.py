"""Causal attention over a paged cache: prefill and decode in one batch, grouped heads, a sliding window."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from kvscope.kernels.attention_kernel import MAX_LENGTH, attention_kernel, merge_kernel
from kvscope.kernels.attention_plan import Batch, Sequence, plan_attention
from kvscope.kernels.checks import (
    LaunchError,
    check_indices,
    check_layer,
    check_pages,
    check_positive,
    check_vectors,
)
from kvscope.kernels.launch import Submit, ceil_div, dispatch, has_matrix_units, power_of_two, run_now
from kvscope.kernels.pages import Pages

_MIN_TILE = 16  # the least that tl.dot takes
_MAX_TILE = 64
# Matrix units take tiles this large within 99 KB of shared memory on NVIDIA, and 64 KB on AMD.
_TILE_BYTES = 16384
_MAX_DIM = 256
# A decode with fewer programs than this cannot keep a large GPU's memory busy, so its contexts are split.
_BUSY_PROGRAMS = 512
_MIN_SPLIT_TOKENS = 256
_MAX_SPLITS = 64


class _Call(NamedTuple):
    pages: Pages
    layer: int
    query: torch.Tensor
    out: torch.Tensor
    tables: torch.Tensor
    rows: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    max_query: int
    scale: float
    window: int


def paged_attention(
    pages: Pages,
    layer: int,
    query: torch.Tensor,
    out: torch.Tensor,
    tables: torch.Tensor,
    rows: torch.Tensor,
    query_starts: torch.Tensor,
    lengths: torch.Tensor,
    *,
    max_query: int,
    scale: float,
    window: int | None = None,
    submit: Submit = run_now,
) -> None:
    """Attend from `query` to one layer of the cache, into `out`. Both are (tokens, heads, dim).

    Sequence i has the blocks `tables[rows[i]]` and owns the tokens `query_starts[i]:query_starts[i + 1]`,
    which are the last of its `lengths[i]` positions. Position p sees the positions in (p - window, p].

    A position whose block is outside the table or the pool is left out, and a query that sees nothing gives
    zeros. A sequence whose tokens are outside `query`, or more than `max_query`, is skipped.
    """
    check_pages("pages", pages)
    sizes, device = pages.sizes, pages.tensor.device
    if sizes.dim > _MAX_DIM:
        raise LaunchError("pages", f"has heads of {sizes.dim} elements; attention takes at most {_MAX_DIM}")
    check_layer(layer, pages)
    check_vectors("query", query, (None, None, sizes.dim), pages)
    heads = query.shape[1]
    if heads % sizes.head or not heads:
        raise LaunchError("query", f"has {heads} heads, which is no multiple of the pool's {sizes.head}")
    check_vectors("out", out, tuple(query.shape), pages)
    check_indices("tables", tables, (None, None), device)
    check_indices("rows", rows, (None,), device)
    check_indices("query_starts", query_starts, (rows.shape[0] + 1,), device)
    check_indices("lengths", lengths, tuple(rows.shape), device)
    check_positive("max_query", max_query)
    if window is not None:
        check_positive("window", window)
    if not isinstance(scale, int | float) or not 0 < scale < math.inf:
        raise LaunchError("scale", f"must be a positive number, got {scale!r}")
    window = min(window or MAX_LENGTH, MAX_LENGTH)
    call = _Call(pages, layer, query, out, tables, rows, query_starts, lengths, max_query, scale, window)
    dispatch(submit, device, _launch, _twin, call)


def _twin(call: _Call) -> None:
    sizes, query, out = call.pages.sizes, call.query, call.out
    plan = plan_attention(_sequences(call), sizes.block, sizes.token, call.window, query.dtype)
    for queries in plan.blank:
        out[queries] = 0
    for batch in plan.decodes:
        # The heads of a group stand in for a run of queries, so that they share one pass over the keys.
        grouped = query[batch.queries].view(len(batch.blocks), sizes.head, -1, sizes.dim)
        result = scaled_dot_product_attention(grouped, *_gather(call, batch), batch.mask, scale=call.scale)
        out[batch.queries] = result.flatten(1, 2)
    for batch in plan.prefills:
        result = scaled_dot_product_attention(
            query[None, batch.queries].transpose(1, 2),
            *_gather(call, batch),
            batch.mask,
            is_causal=batch.mask is None,
            scale=call.scale,
            enable_gqa=True,
        )
        out[batch.queries] = result[0].transpose(0, 1)


def _sequences(call: _Call) -> tuple[Sequence, ...]:
    tables, starts = call.tables.numpy(), call.query_starts.tolist()
    tokens, block_size = call.query.shape[0], call.pages.sizes.token
    found = []
    for start, end, row, length in zip(
        starts, starts[1:], call.rows.tolist(), call.lengths.tolist(), strict=False
    ):
        if 0 <= start < end <= tokens and end - start <= call.max_query:
            length = min(max(length, 0), MAX_LENGTH) if 0 <= row < len(tables) else 0
            table = tables[row, : ceil_div(length, block_size)].tobytes() if length else b""
            found.append(Sequence(start, end, length, table))
    return tuple(found)


def _gather(call: _Call, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values, each (sequences, kv_heads, context, dim)."""
    shape, dtype = (len(batch.blocks), -1, call.pages.sizes.head, call.pages.sizes.dim), call.query.dtype
    keys, values = (
        torch.from_numpy(half[call.layer, batch.blocks, batch.tokens].reshape(shape).swapaxes(1, 2)).view(
            dtype
        )
        for half in call.pages.bits
    )
    return keys, values


def _launch(call: _Call) -> None:
    pages, query, out, sizes = call.pages, call.query, call.out, call.pages.sizes
    sequences, heads, max_query = len(call.rows), query.shape[1], min(call.max_query, len(query))
    group = heads // sizes.head
    tile_dim = max(power_of_two(sizes.dim), _MIN_TILE)
    if query.dtype != torch.float32 and has_matrix_units(query.device):
        tile_keys = min(_TILE_BYTES // (tile_dim * query.itemsize), _MAX_TILE)
    else:
        # A dot of plain multiply-adds keeps its operands in registers, and larger tiles would spill.
        tile_keys = _MIN_TILE
    # Prefills of every size share one tile, and so one compiled kernel.
    tile_queries = min(max(power_of_two(group), _MIN_TILE), tile_keys) if call.max_query == 1 else tile_keys
    splits = _count_splits(call)
    partials = log_sums = None
    if splits > 1:
        # Allocated here, so that they belong to the stream or the graph that runs this thunk.
        partials = query.new_empty((sequences, heads, splits, sizes.dim), dtype=torch.float32)
        log_sums = query.new_empty((sequences, heads, splits), dtype=torch.float32)
    output = (out, out.stride()[:2], partials, log_sums, call.query_starts, len(query))
    attention_kernel.launch(
        (sequences * sizes.head, ceil_div(max_query * group, tile_queries), splits),
        *output,
        max_query,
        query,
        query.stride()[:2],
        pages.tensor,
        pages.strides,
        sizes.block,
        call.layer,
        call.tables,
        *call.tables.shape,
        call.rows,
        call.lengths,
        call.window,
        call.scale * math.log2(math.e),
        BLOCK_SIZE=sizes.token,
        KV_HEADS=sizes.head,
        GROUP=group,
        DIM=sizes.dim,
        TILE_QUERIES=tile_queries,
        TILE_KEYS=tile_keys,
        TILE_DIM=tile_dim,
    )
    if splits > 1:
        merge_kernel.launch(
            (sequences, heads), *output, splits, DIM=sizes.dim, TILE_SPLITS=_MAX_SPLITS, TILE_DIM=tile_dim
        )


def _count_splits(call: _Call) -> int:
    """Programs to a context. It follows from shapes alone, so a captured graph suits any lengths."""
    if call.max_query > 1:
        return 1
    sizes = call.pages.sizes
    longest = min(call.tables.shape[1] * sizes.token, call.window)
    wanted = _BUSY_PROGRAMS // max(len(call.rows) * sizes.head, 1)
    return max(min(wanted, longest // _MIN_SPLIT_TOKENS, _MAX_SPLITS), 1)

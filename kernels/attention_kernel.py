"""The Triton side of `attention.py`: an online softmax over tiles of keys, and the merge of splits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvscope.kernels.addressing import element_offset
from kvscope.kernels.launch import kernel

if TYPE_CHECKING:
    import triton.language as tl

MAX_LENGTH = 1 << 30
"""Lengths and windows are clamped to this, so that positions fit in 32 bits."""


def _query_range(
    query_starts: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, max_query: tl.tensor
) -> tl.tuple:
    """A sequence's first query token and their count, which is 0 if the sequence must be skipped."""
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    valid = (start >= 0) & (start < end) & (end <= tokens) & (end - start <= max_query)
    return start, tl.where(valid, end - start, 0).to(tl.int32)


def _finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores. The peak of no keys is -inf, and -inf minus itself would be NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


def _nonzero(total: tl.tensor) -> tl.tensor:
    """What to divide by, so that a query with no keys gives zeros and one with a NaN key gives NaN."""
    return tl.where(total == 0.0, 1.0, total)


@kernel(
    varying=(
        *("query_starts", "tokens", "max_query", "blocks", "layer"),
        *("tables", "table_rows", "table_width", "rows", "lengths", "window"),
    )
)
def attention_kernel(
    out: tl.tensor,
    out_stride: tl.tuple,
    partials: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    tokens: tl.tensor,
    max_query: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tuple,
    pool: tl.tensor,
    stride: tl.tuple,
    blocks: tl.tensor,
    layer: tl.tensor,
    tables: tl.tensor,
    table_rows: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    scale_log2: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """The grid is (sequence and KV head, tile of queries, split of the context).

    A tile's lanes are (token, head of the group) pairs, so a group shares each load of keys and values.
    """
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    start, count = _query_range(query_starts, sequence, tokens, max_query)
    row = tl.load(rows + sequence)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), MAX_LENGTH).to(tl.int32)
    first_lane = tl.program_id(1) * TILE_QUERIES
    if first_lane >= count * GROUP:
        return

    lane = first_lane + tl.arange(0, TILE_QUERIES)[:, None]
    token, head = start + lane // GROUP, (kv_head * GROUP + lane % GROUP).to(tl.int64)
    dim = tl.arange(0, TILE_DIM)[None, :]
    live = lane < count * GROUP
    query_offset = token * query_stride[0] + head * query_stride[1] + dim
    queries = tl.load(query + query_offset, mask=live & (dim < DIM), other=0.0)

    # The positions that some lane sees, and then this split's share of them.
    cached = length - count
    own = cached + lane // GROUP
    low = tl.maximum(cached + first_lane // GROUP - window + 1, 0)
    high = tl.minimum(cached + (first_lane + TILE_QUERIES - 1) // GROUP + 1, length)
    covered = tl.where((row >= 0) & (row < table_rows), table_width.to(tl.int64) * BLOCK_SIZE, 0)
    high = tl.minimum(high, covered).to(tl.int32)
    share = tl.cdiv(tl.maximum(high - low, 0), tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(high, low + share)

    table = tables + row * table_width
    peak = tl.full((TILE_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((TILE_QUERIES,), tl.float32)
    result = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    for first in range(low, high, TILE_KEYS):
        position = first + tl.arange(0, TILE_KEYS)
        block = tl.load(table + position // BLOCK_SIZE, mask=position < high, other=0)
        present = (position < high) & (block >= 0) & (block < blocks)
        page, slot = block[:, None], position[:, None] % BLOCK_SIZE
        # Absent slots must load as zeros, since a weight of 0 would not hide a NaN.
        mask = present[:, None] & (dim < DIM)
        keys = tl.load(pool + element_offset(stride, layer, 0, page, slot, kv_head, dim), mask, other=0.0)
        values = tl.load(pool + element_offset(stride, layer, 1, page, slot, kv_head, dim), mask, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale_log2
        visible = present[None, :] & (position[None, :] <= own) & (position[None, :] > own - window)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - _finite(new_peak)[:, None])
        decay = tl.exp2(peak - _finite(new_peak))
        total = total * decay + tl.sum(weights, axis=1)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        peak = new_peak

    result /= _nonzero(total)[:, None]
    if partials is None:
        target = out + token * out_stride[0] + head * out_stride[1] + dim
        tl.store(target, result.to(out.dtype.element_ty), mask=live & (dim < DIM))
    else:
        part = (sequence * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(partials + part * DIM + dim, result, mask=live & (dim < DIM))
        tl.store(log_sums + part, (peak + tl.log2(_nonzero(total)))[:, None], mask=live)


@kernel(varying=("query_starts", "tokens", "splits"))
def merge_kernel(
    out: tl.tensor,
    out_stride: tl.tuple,
    partials: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """Weigh each split of a decode by its share of the softmax. The grid is (sequence, head)."""
    sequence, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, count = _query_range(query_starts, sequence, tokens, 1)
    if count == 0:
        return
    split, dim = tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_DIM)
    part = (sequence * tl.num_programs(1) + head) * splits + split
    logs = tl.load(log_sums + part, mask=split < splits, other=float("-inf"))
    mask = (split[:, None] < splits) & (dim[None, :] < DIM)
    results = tl.load(partials + part[:, None] * DIM + dim[None, :], mask=mask, other=0.0)
    weights = tl.exp2(logs - _finite(tl.max(logs)))
    result = tl.sum(results * weights[:, None], axis=0) / _nonzero(tl.sum(weights))
    target = out + token * out_stride[0] + head * out_stride[1] + dim
    tl.store(target, result.to(out.dtype.element_ty), mask=dim < DIM)

"""The simple attention back end: gather each context from the pool, then call torch's own attention.

Its shapes follow from its arguments' shapes alone, and it reads values only on the device. So one piece of
code serves a CPU, a GPU and a captured graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvscope.kernels.checks import check_layer, check_vectors
from kvscope.kernels.launch import Submit, run_now
from kvscope.kernels.pages import Pages


def gather_attention(
    pages: Pages,
    layer: int,
    query: Tensor,
    out: Tensor,
    tables: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    max_query: int,
    scale: float,
    window: int | None = None,
    submit: Submit = run_now,
) -> None:
    """As `paged_attention`, for sequences that each have a token in `query` and a row in `tables`."""
    sizes = pages.sizes
    check_layer(layer, pages)
    check_vectors("query", query, (None, None, sizes.dim), pages)
    check_vectors("out", out, tuple(query.shape), pages)
    capacity = tables.shape[1] * sizes.token
    reach = window or capacity
    context = min(capacity, reach + max_query - 1)

    def attend(group: slice) -> None:
        start, end, length = (
            query_starts[:-1][group, None],
            query_starts[1:][group, None],
            lengths[group, None],
        )
        # A short sequence repeats its last query and its last key, so it touches nothing but its own.
        queries = torch.minimum(start + torch.arange(max_query, device=query.device), end - 1)
        own = (length - end + queries)[:, :, None]
        first = (length - (end - start) + 1 - reach).clamp(min=0)
        positions = first + torch.arange(context, device=query.device)
        fetched = torch.minimum(positions, length - 1).clamp(min=0)
        blocks = tables[rows[group, None], fetched // sizes.token]
        present = (positions < length) & (blocks >= 0) & (blocks < sizes.block)
        blocks = blocks.clamp(0, sizes.block - 1)
        # Zeros stand in for what is absent, since no mask would hide a NaN.
        keys, values = (
            half[layer][blocks, fetched % sizes.token]
            .reshape(-1, context, sizes.head, sizes.dim)
            .masked_fill(~present[:, :, None, None], 0)
            .transpose(1, 2)
            for half in pages.halves
        )
        visible = present[:, None] & (positions[:, None] <= own) & (positions[:, None] > own - reach)
        blind = ~visible.any(-1, keepdim=True)  # padding: a softmax over nothing would be NaN
        result = scaled_dot_product_attention(
            query[queries].transpose(1, 2),
            keys,
            values,
            (visible | blind)[:, None],
            scale=scale,
            enable_gqa=True,
        )
        out[queries] = result.masked_fill(blind[:, None], 0).transpose(1, 2)

    def run() -> None:
        # Prefills go one at a time: together, their scores could outgrow the pool.
        step = len(rows) if max_query == 1 else 1
        for first in range(0, len(rows), step):
            attend(slice(first, first + step))

    submit(run)

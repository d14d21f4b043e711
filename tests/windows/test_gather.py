"""The gather back end, against the paged one."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kvscope.engine.gather import gather_attention
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.pages import Pages
from kvscope.layouts import named_layout

BATCHES = {"decode": ([1, 1, 1, 1], [13, 1, 20, 0]), "mixed": ([5, 1, 9], [5, 18, 14])}


def arguments(layout, batch, device):
    """A pool that is NaN wherever no sequence has written, and what attention takes after it."""
    counts, lengths = BATCHES[batch]
    shape = {"layers": 2, "blocks": 24, "block_size": 4, "heads": 2, "head_dim": 8, "dtype": "float32"}
    pages = Pages.allocate(named_layout(layout, **shape), torch.device(device))
    random = torch.Generator().manual_seed(0)
    tables = torch.randperm(24, generator=random).view(4, 6)
    for half in pages.halves:
        half.fill_(torch.nan)
        for row, length in enumerate(lengths):
            for p in range(length):
                half[1, tables[row, p // 4], p % 4] = torch.randn(half.shape[3:], generator=random)
    query = torch.randn(sum(counts), 4, 8, generator=random)
    arrays = (tables, torch.arange(len(counts)), torch.tensor([0, *counts]).cumsum(0), torch.tensor(lengths))
    return pages, query.to(device), [array.to(device) for array in arrays], max(counts)


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_back_ends_agree(device, layout, batch, window):
    pages, query, arrays, longest = arguments(layout, batch, device)
    outs = [torch.full_like(query, torch.nan) for _ in range(2)]
    for attend, out in zip((gather_attention, paged_attention), outs, strict=True):
        attend(pages, 1, query, out, *arrays, max_query=longest, scale=0.3, window=window)
    torch.testing.assert_close(*outs, atol=1e-5, rtol=1e-5)


def test_it_never_reads_a_value_on_the_host():
    """Fake tensors have no values, so they refuse whatever a graph could not capture."""
    pages, query, arrays, _ = arguments("NHD", "decode", "cpu")
    thunks = []
    with FakeTensorMode() as mode:
        tensor, query, *arrays = map(mode.from_tensor, (pages.tensor, query, *arrays))
        fake = Pages(tensor, pages.layout)
        gather_attention(fake, 1, query, query, *arrays, max_query=1, scale=1, window=6, submit=thunks.append)
        (thunk,) = thunks
        thunk()
        with pytest.raises(RuntimeError):
            bool(arrays[0].any())

import itertools

import pytest
import torch

from kvscope.kernels import attention
from kvscope.kernels.attention import paged_attention

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
UNTOUCHED = 7.0


def make_batch(rig, shapes, group=3, window=None, spare=2, **geometry):
    """Arguments for sequences of (queries, length). Every slot that they should not read holds NaN."""
    size = geometry.get("block_size", 4)
    needed = [-(-length // size) for _, length in shapes]
    pages = rig.pages(**geometry, blocks=sum(needed) + 1)
    stale, *free = rig.permutation(pages.sizes.block)
    tables = torch.full((len(shapes) + 1, max(needed) + spare), stale)
    rows = rig.permutation(len(tables))[:-1]
    unread = torch.ones(pages.logical.shape[:4], dtype=torch.bool)
    for row, blocks, (count, length) in zip(rows, needed, shapes, strict=True):
        tables[row, :blocks] = torch.tensor([free.pop() for _ in range(blocks)])
        seen = torch.arange(max(length - count - window + 1, 0) if window else 0, length)
        unread[1, :, tables[row, seen // size], seen % size] = False
    for kv, half in enumerate(pages.halves):
        half[unread[:, kv].to(rig.device)] = torch.nan
    starts = [0, *itertools.accumulate(count for count, _ in shapes)]
    heads = pages.sizes.head * group
    query = rig.random(starts[-1], heads + 2, pages.sizes.dim, dtype=pages.tensor.dtype)[:, :heads]
    return {
        "pages": pages,
        "layer": 1,
        "query": query,
        "out": query.new_full((heads, starts[-1], pages.sizes.dim), UNTOUCHED).transpose(0, 1),
        "tables": rig.indices(tables),
        "rows": rig.indices(rows),
        "query_starts": rig.indices(starts),
        "lengths": rig.indices([length for _, length in shapes]),
        "max_query": max(count for count, _ in shapes),
        "scale": 1.3 * pages.sizes.dim**-0.5,
        "window": window,
    }


def brute_force(pages, layer, query, out, tables, rows, query_starts, lengths, max_query, scale, window):
    """One query at a time, in float64."""
    cache, query, sizes = pages.logical[layer].cpu().double(), query.cpu().double(), pages.sizes
    expected = torch.full_like(query, UNTOUCHED)
    ranges = itertools.pairwise(query_starts.tolist())
    for (start, end), row, length in zip(ranges, rows.tolist(), lengths.tolist(), strict=True):
        if start < 0 or end > len(query) or end - start > max_query:
            continue
        table = tables[row].tolist() if 0 <= row < len(tables) else []
        for token in range(start, end):
            own = length - (end - token)
            slots = [
                (block, offset)
                for index, block in enumerate(table)
                for offset in range(sizes.token)
                if 0 <= block < sizes.block and 0 <= own - (index * sizes.token + offset) < (window or 2**63)
            ]
            seen = cache[:, [block for block, _ in slots], [offset for _, offset in slots]]
            keys, values = seen.repeat_interleave(query.shape[1] // sizes.head, dim=2)
            weights = ((keys * query[token]).sum(-1) * scale).softmax(0)
            expected[token] = (weights[..., None] * values).sum(0)
    return expected


def assert_near(out, expected):
    limit = TOLERANCE[out.dtype]
    torch.testing.assert_close(out.cpu().double(), expected.double(), rtol=limit, atol=limit, equal_nan=True)


def check(rig, batch):
    """The backend agrees with brute force, and with the twin."""
    twin = {name: value.cpu().clone() if torch.is_tensor(value) else value for name, value in batch.items()}
    with rig.twin():
        paged_attention(**{**twin, "pages": rig.on_cpu(batch["pages"])})
    paged_attention(**batch)
    assert_near(batch["out"], brute_force(**batch))
    assert_near(batch["out"], twin["out"])


@pytest.fixture
def short_splits(monkeypatch):
    """Split even short contexts, but only a few ways, since the interpreter is slow."""
    monkeypatch.setattr(attention, "_MIN_SPLIT_TOKENS", 2)
    monkeypatch.setattr(attention, "_BUSY_PROGRAMS", 24)


@pytest.mark.parametrize("window", [None, 7])
def test_mixed_prefill_and_decode(rig, geometry, window):
    batch = make_batch(rig, [(1, 9), (23, 23), (1, 0), (5, 70), (1, 1)], window=window, **geometry)
    check(rig, batch)
    assert batch["out"].isfinite().all()
    assert not batch["out"][24].any()


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.usefixtures("short_splits")
def test_split_decode(rig, geometry, window):
    check(rig, make_batch(rig, [(1, 200), (1, 0), (1, 3), (1, 65)], window=window, **geometry))


@pytest.mark.parametrize(("group", "window"), [(1, None), (4, 1), (7, 2**70), (71, 3)])
@pytest.mark.parametrize("queries", [1, 2])
def test_group_sizes(rig, group, window, queries):
    batch = make_batch(rig, [(queries, 6), (1, 2)], group=group, heads=1)
    check(rig, {**batch, "window": window})


def test_a_long_decode_at_the_default_split(rig):
    check(rig, make_batch(rig, [(1, 1100)], heads=1, block_size=16))


@pytest.mark.full
@pytest.mark.parametrize("window", [None, 100])
def test_long_prefills(rig, geometry, window):
    check(rig, make_batch(rig, [(130, 130), (70, 300), (1, 257)], window=window, **geometry))


def test_large_scores_do_not_overflow(rig):
    check(rig, {**make_batch(rig, [(3, 70), (1, 70)]), "scale": 1e6})


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.usefixtures("short_splits")
def test_a_nan_that_a_query_sees_reaches_its_output(rig, queries):
    batch = make_batch(rig, [(queries, 9), (1, 9)])
    batch["pages"].logical[1, 0, batch["tables"][batch["rows"][0], 0], 1, 0, 0] = torch.nan
    check(rig, batch)
    assert batch["out"][:queries, :3].isnan().all()


@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.usefixtures("short_splits")
def test_what_is_outside_the_pool_or_the_table_is_left_out(rig, queries):
    batch = make_batch(rig, [(queries, 8)] * 8, spare=0, heads=1)
    tables, rows, lengths = batch["tables"], batch["rows"], batch["lengths"]
    tables[rows[0], 0], tables[rows[1], 1], tables[rows[2]] = -1, batch["pages"].sizes.block, 2**32
    rows[3], rows[4] = -1, len(tables)
    lengths[5], lengths[6], lengths[7] = 2**40, -(2**40) + 8, 2
    check(rig, batch)


@pytest.mark.parametrize("starts", [[-1, 0, 1, 3], [3, 2, 2, 3], [1, 2, 3, 4], [0, 1, 2**32 + 2, -(2**63)]])
@pytest.mark.usefixtures("short_splits")
def test_sequences_with_bad_query_ranges_are_skipped(rig, starts):
    check(rig, {**make_batch(rig, [(1, 5)] * 3, heads=1), "query_starts": rig.indices(starts)})


def test_no_sequences(rig):
    empty = {"rows": rig.indices([]), "lengths": rig.indices([]), "query_starts": rig.indices([0])}
    check(rig, {**make_batch(rig, [(1, 5)]), **empty})


@pytest.mark.usefixtures("short_splits")
def test_a_replay_reads_new_values(rig):
    batch = make_batch(rig, [(1, 12), (1, 12)])
    replay = rig.replayable(paged_attention, **batch)
    changes = [
        lambda: batch["lengths"].copy_(torch.tensor([9, 0])),
        lambda: batch["rows"].copy_(batch["rows"].flip(0)),
        lambda: batch["tables"][:, 0].copy_(batch["tables"][:, 1].clone()),
        lambda: batch["pages"].tensor.mul_(2),
        lambda: batch["query"].neg_(),
    ]
    for change in changes:
        change()
        replay()
        assert_near(batch["out"], brute_force(**batch))

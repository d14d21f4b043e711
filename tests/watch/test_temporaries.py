"""Content follows a block through the temporaries that torch makes on its way to another pool."""

import random

import pytest
import torch

import kvscope

AXES = "kv block token dim"


def pools(device):
    return torch.zeros(2, 8, 4, 3, device=device), torch.zeros(2, 8, 4, 3, pin_memory=device == "cuda")


def by_index(gpu, host, src, dst):
    gpu[:, dst] = host[:, src].to(gpu.device)


def without_blocking(gpu, host, src, dst):
    gpu.index_copy_(1, dst, host.index_select(1, src).to(gpu.device, non_blocking=True))


def by_slice(gpu, host, src, dst):
    for n, block in enumerate(src.tolist()):
        gpu[:, dst[n : n + 1]] = host[:, block : block + 1].to(gpu.device)


def all_loads_first(gpu, host, src, dst):
    loaded = [half[src].to(gpu.device) for half in host]
    for half, rows in zip(gpu, loaded, strict=True):
        half[dst] = rows


def in_parts(gpu, host, src, dst):
    loaded = host[:, src].transpose(0, 1).contiguous().to(gpu.device)
    for n in range(2):
        for half in range(2):
            gpu[half, dst[n : n + 1]] = loaded[n, half]


@pytest.mark.parametrize("load", [by_index, without_blocking, by_slice, all_loads_first, in_parts])
@pytest.mark.parametrize(("bug", "found"), [(None, []), ("swap", ["foreign-read"]), ("no wait", ["race"])])
@pytest.mark.parametrize("inference", [False, True])
def test_each_way_to_onboard(device, load, bug, found, inference):
    gpu, host = pools(device)
    tokens, rows = list(range(8)), torch.rand(2, 2, 4, 3, device=device)
    src, dst = torch.tensor([1, 7] if bug == "swap" else [7, 1]), torch.tensor([4, 5], device=device)
    with kvscope.watch({"gpu": gpu, "host": host}, AXES) as w, torch.inference_mode(inference):
        with w.request("a", tokens=tokens, blocks=[0, 1]):
            gpu[:, :2] = rows
        host[:, [7, 1]] = gpu[:, :2].cpu()
        with w.stream(side := w.Stream()):
            load(gpu, host, src, dst)
        host.zero_()  # its bytes have been taken, so this races with nothing
        if bug != "no wait":
            w.current_stream().wait_stream(side)
        with w.request("b", tokens=tokens, blocks=[4, 5]):
            read = gpu[:, 4:6] * 1
    assert (w.stopped, [finding.kind for finding in w.trace.findings]) == ("closed", found)
    assert bug or torch.equal(read, rows)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda w, pool, rows: rows.add_(1),
        lambda w, pool, rows: rows[0].copy_(pool[0, 5:6]),
        lambda w, pool, rows: rows.numpy().fill(1),
        lambda w, pool, rows: pool[:, 1].zero_(),
        lambda w, pool, rows: w.alloc("kv", [1], "a"),
    ],
)
def test_a_temporary_is_no_copy_once_it_or_its_source_may_have_changed(spoil):
    pool, _ = pools("cpu")
    with kvscope.watch(pool, AXES) as w:
        rows = pool[:, [1]]
        spoil(w, pool, rows)
        pool[:, [2]] = rows
    assert (w.stopped, w.trace[-1].op, list(w.trace.events("copy"))) == ("closed", "write", [])


def test_a_buffer_of_the_users_is_not_followed():
    (pool, _), buffer = pools("cpu"), torch.zeros(2, 1, 4, 3)
    alias = buffer.numpy()
    with kvscope.watch(pool, AXES) as w:
        torch.index_select(pool, 1, torch.tensor([1]), out=buffer)
        alias.fill(1)  # as a read from a file would
        pool[:, [2]] = buffer
    assert [event.op for _, event in w.trace.events("read", "write", "copy")] == ["read", "write"]


@pytest.mark.parametrize(("polls", "found"), [(True, []), (False, ["race"])])
def test_a_double_buffer_that_is_named_as_a_pool(device, polls, found):
    gpu, host = pools(device)
    # A block is contiguous here. Of a strided one, torch would take a copy before the call returns.
    buffers = torch.zeros(8, 2, 4, 3, pin_memory=device == "cuda").transpose(0, 1)
    with kvscope.watch({"gpu": gpu, "host": host, "buffers": buffers}, AXES, host=["host", "buffers"]) as w:
        side, done = w.Stream(), [w.Event(), w.Event()]
        for block in range(6):
            while polls and not done[block % 2].query():
                pass
            buffers[:, block % 2] = host[:, block]
            with w.stream(side):
                gpu[:, block].copy_(buffers[:, block % 2], non_blocking=True)
                done[block % 2].record()
    assert [finding.kind for finding in w.trace.findings] == found
    assert w.trace.check().summary["copies"] == 12


def test_an_index_tensor_can_still_be_resized():
    (pool, _), index = pools("cpu"), torch.tensor([1])
    with kvscope.watch(pool, AXES):
        pool[:, index].sum()
    assert index.resize_(99)[0] == 1


def test_a_part_of_a_temporary_is_copied_from_where_its_values_came():
    choose, copies = random.Random(0), 0
    for _ in range(150):
        source, target = torch.arange(48.0).view(6, 4, 2), torch.full((6, 4, 2), -1.0)
        with kvscope.watch({"a": source, "b": target}, "block token token") as w:
            blocks = torch.tensor(choose.sample(range(6), 4))
            rows = choose.choice([source[blocks], source[1:5].clone(), source[:, blocks % 4][:4].clone()])
            for _ in range(choose.randrange(4)):
                dim = choose.randrange(3)
                start = choose.randrange(rows.shape[dim])
                rows = choose.choice(
                    [
                        rows.narrow(dim, start, choose.randint(1, rows.shape[dim] - start)),
                        rows.select(dim, start)[None],
                        rows.transpose(0, 1).clone(),
                    ]
                )
            rows = rows[:, :, :2]
            target[: len(rows), : rows.shape[1], : rows.shape[2]] = rows
        assert w.stopped == "closed"
        pairs = {p for _, e in w.trace.events("copy") for p in zip(e.src_slots, e.dst_slots, strict=True)}
        assert pairs == {(int(v), slot) for slot, v in enumerate(target.flatten().tolist()) if v >= 0}
        copies += len(pairs)
    assert copies > 1000

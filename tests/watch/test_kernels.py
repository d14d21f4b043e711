"""Triton kernels, interpreted on a CPU and compiled on CUDA, and custom operators."""

from types import SimpleNamespace

import pytest
import torch
from torch.cuda import _sanitizer

import kvscope
from kvscope.adapters.watch import kernels, streams

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
AXES = "block token head dim"


def store(rows, cache, slots, WIDTH: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(slots + row + 0 * column)
    inside = (slot >= 0) & (slot < 32)
    tl.store(cache + slot * WIDTH + column, tl.load(rows + row * WIDTH + column), mask=inside)


def attend(out, cache, table, lengths, SIZE: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, SIZE)
    tl.store(out + row * SIZE + column, tl.load(cache + tl.load(table + row * 2) * SIZE + column))


def move(source, target, old, new, SIZE: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, SIZE)
    tl.store(
        target + tl.load(new + row) * SIZE + column, tl.load(source + tl.load(old + row) * SIZE + column)
    )


@pytest.fixture
def jit(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if device == "cpu" else "0")
    monkeypatch.setattr(kernels, "_declarations", {})

    def jit(function, **declaration):
        kernel = triton.jit(function)
        if declaration:
            kvscope.watch.kernel(kernel, **declaration)
        return kernel

    return jit


def prepare(device, *lists):
    tensors = [torch.zeros(8, 4, 2, 4), torch.ones(4, 8), *map(torch.tensor, lists)]
    tensors = [tensor.to(device) for tensor in tensors]
    if device == "cuda":
        torch.cuda.synchronize()
    return tensors


def true_race(api, kernel, pool, rows, slots, wait=False):
    with api.stream(side := api.Stream()):
        kernel[(len(slots),)](rows, pool, slots, WIDTH=8)
    if wait:
        api.current_stream().wait_stream(side)
    return pool[3].sum()


def different_blocks(api, pool, one, other):
    for blocks in one, other:
        with api.stream(api.Stream()):
            pool.index_fill_(0, blocks, 1)


def test_a_race_whose_writer_is_a_kernel(device, jit):
    kernel, sums = jit(store, writes="slots"), {False: set(), True: set()}
    for seed in range(8):
        for wait in sums:
            pool, rows, slots = prepare(device, [12, 13, -1, 30])
            with kvscope.watch(pool, AXES, seed=seed) as w:
                total = true_race(w, kernel, pool, rows, slots, wait)
            assert [(finding.kind, finding.block) for finding in w.trace.findings] == [("race", 3)] * (
                not wait
            )
            assert [e.slots for _, e in w.trace.events("write")] == [[12, 13, 30]]
            assert all(site.at.startswith("test_kernels.py") for f in w.trace.findings for site in f.sites)
            w.synchronize()
            assert pool.sum() == 24
            sums[wait].add(total.item())
    assert sums[True] == {16}
    assert device == "cuda" or sums[False] == {0, 16}


def test_two_streams_on_different_blocks(device, jit):
    kernel = jit(store, writes="slots")
    pool, rows, slots, one, other = prepare(device, [0, 1], [4, 5], [6])
    with kvscope.testing.clean(kvscope.watch(pool, AXES)) as w:
        different_blocks(w, pool, one, other)
        true_race(w, kernel, pool, rows, slots)
    assert len({event.stream for _, event in w.trace.events("write")}) == 3


def sanitized(device, monkeypatch, program):
    """The errors of torch's sanitizer. On a CPU it gets our streams, and takes each tensor for CUDA's."""
    registries = [r for r in vars(_sanitizer.gpu_trace).values() if hasattr(r, "callback_list")]
    with monkeypatch.context() as patch:
        for registry in registries:
            patch.setattr(registry, "callback_list", [])
        if device == "cpu":
            patch.setattr(torch.Tensor, "is_cuda", True)
            patch.setattr(torch._C, "_activate_gpu_trace", lambda: None)
            patch.setattr(
                torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=streams.local.stream)
            )
        try:
            with _sanitizer.CUDASanitizerDispatchMode():
                program(torch.cuda if device == "cuda" else streams)
        except _sanitizer.CUDASanitizerErrors as errors:
            return errors.errors
    return []


def test_torchs_sanitizer_gets_both_wrong(device, jit, monkeypatch):
    pool, rows, slots, one, other = prepare(device, [12, 13], [4, 5], [6])
    kernel = jit(store)
    if device == "cpu":  # a compiled launch makes no torch call, and the interpreter makes several
        run = kernel.run

        def unseen(*args, **kwargs):
            with torch.utils._python_dispatch._disable_current_modes():
                run(*args, **kwargs)

        kernel.run = unseen

    def race(api):  # it knows a tensor by its first address, so it is also shown a read of the whole pool
        return true_race(api, kernel, pool, rows, slots) + pool.sum()

    assert not sanitized(device, monkeypatch, race)
    assert sanitized(device, monkeypatch, lambda api: different_blocks(api, pool, one, other))


def test_an_undeclared_kernel_is_named(device, jit):
    pool, rows, slots = prepare(device, [12])
    kernel = jit(store)
    with kvscope.watch(pool, AXES) as w:
        kernel[(1,)](rows, torch.zeros_like(pool), slots, WIDTH=8)
        assert not any("store" in note for note in w.trace.check().not_observed)
        true_race(w, kernel, pool, rows, slots)
    assert any('Triton kernel "store" (test_kernels.py:' in gap for gap in w.trace.check().gaps)
    assert not list(w.trace.events("write", "copy"))
    with pytest.raises(AssertionError, match=r'^incomplete: the Triton kernel "store"'):
        kvscope.testing.assert_clean(w)


def test_slots_count_from_the_view_and_are_held_to_the_pool(device, jit):
    pool, rows, slots = prepare(device, [1, 40])
    halves = (pool, pool.clone())
    kernel = triton.heuristics({"WIDTH": lambda _: 8})(jit(store))
    kvscope.watch.kernel(kernel, writes={"cache": "slots"})
    with kvscope.watch(halves, AXES) as w:
        kernel[(2,)](rows, slots=slots, cache=halves[1][2:])
        slots.zero_()
    assert [(e.slots, e.dims) for _, e in w.trace.events("write")] == [([9, 48], [(4, 8)])]
    assert [finding.kind for finding in w.trace.findings] == ["out-of-bounds"]


def test_a_block_table_with_lengths_and_a_copy(device, jit):
    pool, _, table, lengths, old, new = prepare(device, [[5, 2], [7, 0]], [6, 1], [1, 0], [7, 5])
    reader = jit(attend, reads="table", unit="block", lengths="lengths")
    mover = jit(move, reads={"source": "old"}, writes={"target": "new"}, unit="block", copy=True)
    with kvscope.testing.clean(kvscope.watch(pool, AXES)) as w:
        pool[0] = 3
        mover[(2,)](pool, pool, old, new, SIZE=32)
        reader[(2,)](out := torch.zeros(2, 32, device=device), pool, table, lengths, SIZE=32)
        assert out[:, 0].tolist() == [3, 0]
    ((_, copy),), ((_, read),) = w.trace.events("copy"), w.trace.events("read")
    assert (copy.src_slots, copy.dst_slots) == ([4, 5, 6, 7, 0, 1, 2, 3], [28, 29, 30, 31, 20, 21, 22, 23])
    assert read.slots == [8, 9, 20, 21, 22, 23, 28]


def test_a_bad_declaration_is_refused():
    kernel = triton.jit(store)
    for options, message in [
        ({"writes": "slot"}, "store has no argument 'slot'; it has rows, cache, slots"),
        ({"writes": "slots", "unit": "page"}, "unit must be"),
        ({"writes": "slots", "copy": True}, "needs both"),
        ({}, "give reads="),
    ]:
        with pytest.raises(ValueError, match=message):
            kvscope.watch.kernel(kernel, **options)
    with pytest.raises(TypeError, match="expected a"):
        kvscope.watch.kernel(store, writes="slots")


def test_custom_operators():
    library = torch.library.Library("watched", "DEF")
    library.define("put(Tensor(a!) cache, Tensor slots, int layer) -> ()")
    library.define("negate(Tensor(a!) part) -> ()")
    library.impl("put", lambda cache, slots, layer: (cache[layer].index_fill_(0, slots, 1), None)[1], "CPU")
    library.impl("negate", lambda part: (part.neg_(), None)[1], "CPU")
    pool = torch.zeros(2, 8, 3)
    with kvscope.watch(pool, "layer slot dim", block_size=2) as w:
        torch.ops.watched.put(pool, torch.tensor([1]), 0)
        kvscope.watch.kernel(torch.ops.watched.put, writes="slots", layer="layer")
        torch.ops.watched.put(pool, torch.tensor([5]), 1)
        torch.ops.watched.negate(pool[0, :2])
    assert [(e.slots, e.layers) for _, e in w.trace.events("write")] == [([5], [1]), ([0, 1], [0])]
    assert any('operator "watched.put"' in gap for gap in w.trace.check().gaps)
    assert pool.sum((1, 2)).tolist() == [-3, 3]

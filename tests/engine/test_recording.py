"""The record cannot lie: it holds what the kernels were given, and little else."""

import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest
import torch
from checkpoints import make_checkpoint
from workloads import run_workload

import kvscope
from kvscope.analysis.tables import Tables
from kvscope.engine.cache import Cache
from kvscope.engine.models import secret_prompt
from kvscope.engine.runner import Runner
from kvscope.kernels import attention, digest, move, write
from kvscope.kernels.checks import LaunchError

ALICE = secret_prompt("alice", "red fox")


@pytest.fixture
def executed(monkeypatch):
    """Counts of what the twins are given at the moment they run: (operation, layer, slots)."""
    seen = Counter()

    def on_write(pages, layer, key, value, slots):
        seen.update(("write", layer, slot) for slot in slots.tolist())

    def on_attention(call):
        size = call.pages.sizes.token
        for row, length, queries in zip(call.rows, call.lengths, call.query_starts.diff(), strict=True):
            table = call.tables[row].tolist()
            positions = range(max(0, length - queries + 1 - call.window), length)
            if positions:
                seen["read", call.layer, tuple(table[p // size] * size + p % size for p in positions)] += 1

    def on_move(src, dst, *arrays):
        size = src.sizes.token
        for source, target, count in zip(*(array.tolist() for array in arrays), strict=True):
            pools = (src.sizes.block, dst.sizes.block)
            seen.update(("copy", pools, source * size + i, target * size + i) for i in range(count))

    for module, spy in ((write, on_write), (attention, on_attention), (move, on_move)):
        monkeypatch.setattr(module, "_twin", lambda *a, spy=spy, twin=module._twin: (spy(*a), twin(*a)))
    return seen


def recorded(trace):
    seen, tables, pools = Counter(), Tables(), {}
    for event in trace:
        if event.op == "pool":
            pools[event.pool] = event
        elif event.op == "table":
            tables.apply(event)
        elif event.op == "copy":
            sizes = (pools[event.src].blocks, pools[event.dst].blocks)
            seen.update(("copy", sizes, *pair) for pair in zip(event.src_slots, event.dst_slots, strict=True))
        elif event.op in ("write", "read"):
            slots = tables.slots(event, pools[event.pool].block_size)
            stored = pools[event.pool].layers
            for layer in map(stored.index, event.layers or stored):  # kernels count a pool's layers from 0
                items = slots if event.op == "write" else [tuple(slots)]
                seen.update((event.op, layer, item) for item in items)
    return seen


def test_the_trace_holds_what_the_kernels_were_given(executed):
    expected, padded_replays = Counter(), 0
    for seed in range(8):
        engine, _ = run_workload(seed, graphs=seed > 0, max_batch=8, block_size=5, device_blocks=18)
        expected += recorded(engine.trace)
        padded = [event for _, event in engine.trace.events("write") if event.request is None]
        padded_replays += max(0, len(padded) - len(engine.parts.runner.graphs))
    assert executed == expected
    assert {key[0] for key in executed} == {"write", "read", "copy"}
    assert padded_replays


def test_a_window_layer_records_only_its_window(executed, tmp_path):
    make_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    engine = kvscope.Engine(tmp_path, device="cpu", block_size=4, max_batch_tokens=9, digests=False)
    engine.generate([list(range(n, 20)) for n in range(3)], max_tokens=6)
    assert executed == recorded(engine.trace)
    last = [(read.pool, read.start, read.length) for _, read in engine.trace.events("read")][-2:]
    assert last == [("device", 0, 23), ("window", 17, 6)]


def test_a_graph_is_laid_out_once_for_each_padded_size(make_engine):
    layouts = []

    class Counting(Cache):
        def write(self, plan, layer, key, value, slots):
            layouts.extend([len(slots)] * (layer == 0))
            super().write(plan, layer, key, value, slots)

    engine = make_engine(parts=[Counting])
    for n in range(9):
        engine.submit([20 + n], max_tokens=n + 1, ignore_eos=True)
    engine.run()
    assert layouts == [16, 8, 4, 2, 1]


def test_a_refused_launch_is_still_in_the_trace(make_engine):
    class Short(Cache):
        def write(self, plan, layer, key, value, slots):
            super().write(plan, layer, key, value, slots[:-1])

    with make_engine(parts=[Short]) as engine:
        with pytest.raises(LaunchError):
            engine.generate(ALICE)
        access, error = engine.trace[-2], engine.trace[-1]
        assert (access.op, len(access.slots), access.count, error.op) == ("write", 14, 15, "error")
        with pytest.raises(RuntimeError, match=r"step 1 was cut short.*LaunchError"):
            engine.step()
    assert [finding.kind for finding in engine.trace.findings] == ["length-mismatch"]
    assert [finding.kind for finding in kvscope.reproduce(engine.trace).trace.findings] == ["length-mismatch"]


@pytest.mark.parametrize(("full_layers", "pool"), [(2, "host"), (0, "host"), (1, "host"), (1, "window-host")])
def test_digests_catch_bytes_that_change_on_the_host(make_engine, tmp_path, full_layers, pool):
    make_checkpoint(
        tmp_path, "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=full_layers
    )
    engine = make_engine(tmp_path, device_blocks=4)
    engine.generate([list(range(14)), list(range(50, 64))], max_tokens=2)
    engine.parts.cache.pages[pool].logical[-1, 0, :, 2, 1, 3] += 1
    assert engine.trace.findings == []
    engine.generate(list(range(14)), max_tokens=2)
    assert [finding.kind for finding in engine.trace.findings] == ["corrupt-bytes"]


def test_last_digests_take_one_kernel_a_step_and_order_nothing(monkeypatch):
    def run(digests):
        options = {"device": "cpu", "block_size": 4, "write_policy": "write-through", "delay": "offload"}
        engine = kvscope.Engine(digests=digests, **options)
        for first in range(4):
            engine.submit(list(range(first, 9)), max_tokens=2 if first else 9, ignore_eos=True)
        engine.step()
        engine.step()
        engine.abort("r0")
        assert not engine.parts.cache.pages["host"].tensor.any()  # every offload is still in flight
        return [(e.op, e.event, e.stream) for e in engine.trace if e.op in ("record", "wait", "sync")]

    sizes = []
    monkeypatch.setattr(digest, "_twin", lambda *a, twin=digest._twin: (sizes.append(len(a[1])), twin(*a)))
    assert run(digests=True) == run(digests=False)
    assert sizes == [9 + 8 + 7 + 6, 4, 8 + 7 + 6, 9]


def test_the_logits_of_a_token_begin_with_the_two_largest():
    class Scripted(Runner):
        def forward(self, plan, logits, max_query):
            super().forward(plan, logits, max_query)
            plan.thunks.append(lambda: logits.zero_()[:, 5:10:2].add_(peaks))

    for values, token, largest in (([1.0, 3, 2], 7, [3, 2]), ([1.0, 4, 4], 7, [4, 4])):
        peaks = torch.tensor(values)
        engine = kvscope.Engine(device="cpu", parts=[Scripted])
        engine.generate(ALICE, max_tokens=1)
        ((_, append),) = engine.trace.events("append")
        assert (append.tokens, append.logits[:2]) == ([token], largest)


def test_a_decode_step_records_as_little_for_a_long_context(make_engine):
    def numbers_recorded(context, batch):
        engine = make_engine(device_blocks=1024, max_batch_tokens=4096)
        for n in range(batch):
            engine.submit([20 + n] * context, max_tokens=10, ignore_eos=True)
        engine.step()
        start = len(engine.trace)
        for _ in range(8):
            engine.step()
        events = engine.trace.log.between(start, len(engine.trace))
        fields = [msgspec.structs.astuple(event) for event in events if event.op != "vocab"]
        return sum(len(value) if isinstance(value, list) else 1 for event in fields for value in event)

    assert numbers_recorded(8, 4) == numbers_recorded(800, 4)
    assert numbers_recorded(8, 8) < 2 * numbers_recorded(8, 4)


def test_every_event_names_the_line_that_caused_it():
    events = [event for seed in range(3) for event in run_workload(seed)[0].trace]
    calls = {
        "write": r"cache\.write\(",
        "read": r"cache\.attend\(",
        "copy": r"cache\.copy\(",
        "wait": r"fences\.wait\(",
        "record": r"fences\.record\(",
        "alloc": r"\.alloc\(",
        "hold": r"\.hold\(",
        "release": r"\.release\(",
    }
    assert set(calls) <= {event.op for event in events}
    for op, at in {(event.op, event.at) for event in events}:
        path, number = at.split(":")
        line = (Path(kvscope.__file__).parents[1] / path).read_text().splitlines()[int(number) - 1]
        assert path.startswith("kvscope/engine/")
        assert re.search(calls.get(op, r"\("), line), (op, at)

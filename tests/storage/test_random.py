"""Random workloads on a cold store and then on a warm one: right KV, right replies, and no finding."""

import re
from collections import Counter, defaultdict
from random import Random

from engine.audit import check_reply
from msgspec.structs import replace
from storage.runs import ends
from workloads import pressures, run_workload

from kvscope.trace.merge import merge


def audited(seed, folder, rng):
    def look(engine):
        pool = engine.parts.cache.pages["device"].logical
        for request in engine.parts.scheduler.running:
            seen[request].append(pool[:, :, request.blocks].flatten(2, 3)[:, :, : request.computed])

    seen = defaultdict(list)
    options = {
        "host_blocks": rng.choice([2, 5, 12, 64]),
        "host_layout": rng.choice(["NHD", "HND", "fused", "x-packed"]),
        "prefetch": rng.choice(["wait", "wait", "timeout", "best-effort"]),
        "storage_latency": rng.choice([None, 0, 0.3, 2]),
        "delay": rng.choice([None, "offload", "onboard"]),
    }
    engine, requests = run_workload(seed, on_step=look, storage=folder, **options)
    for request in requests:
        kv = check_reply(request, engine.model.stop_tokens)
        assert all((part - kv[:, :, : part.shape[2]]).abs().max() < 1e-3 for part in seen[request])
    assert engine.trace.findings == []
    assert not any(holders != ["cache"] for holders in engine.parts.tiers.host.holders.values())
    return engine


def test_the_engine_is_right_and_its_traces_are_clean(tmp_path, full):
    total, seen = 300 if full else 14, Counter()
    for seed in range(total):
        rng = Random(seed)
        try:
            engines = [audited(seed, tmp_path / str(seed), rng) for _ in range(2)]
            assert merge([engine.trace for engine in engines]).findings == []
        except Exception as error:
            error.add_note(f"in workload {seed}")
            raise
        for engine in engines:
            seen.update({*ends(engine), *pressures(engine.trace)})
            seen["storage hit"] += any("storage" in e.hits for _, e in engine.trace.events("lookup"))
    print(f"\nOf {2 * total:,} runs:", ", ".join(f"{name} {n:,}" for name, n in seen.items()))
    assert seen["storage hit"] > total / 3
    assert all(seen[name] for name in ("missing", "timeout", "best-effort", "preemption", "host hit"))


def test_simulated_latency_makes_runs_repeat(tmp_path):
    def lines(folder):
        options = {"host_blocks": 12, "prefetch": "timeout", "prefetch_timeout": 2, "storage_latency": 1}
        traces = [run_workload(3, storage=folder, **options)[0].trace for _ in range(2)]
        kept = [replace(e, t=None) for trace in traces for e in trace if e.op not in ("config", "timing")]
        return [re.sub(r"(put|storage):\w+", "", repr(event)) for event in kept]

    assert lines(tmp_path / "a") == lines(tmp_path / "b")

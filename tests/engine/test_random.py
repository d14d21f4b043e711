"""Random workloads: whatever the pools, the schedule and the order of the streams, the output is right."""

from collections import Counter
from random import Random

import pytest
from engine.audit import Audit, check_reply
from workloads import PRESSURES, pressures, run_workload

from kvscope.engine.manager import CacheManager
from kvscope.engine.runner import Runner
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers


def audited(seed, **overrides):
    audit = Audit()
    try:
        engine, requests = run_workload(seed, on_step=audit, **overrides)
        audit.finish(engine, requests)
    except Exception as error:
        error.add_note(f"in workload {seed}")
        raise
    return engine, requests


def timed_launches(trace):
    """The launch's stream and its timing, in the order in which launches began."""
    streams = {event.launch: event.stream for _, event in trace.events("write", "copy")}
    timings = sorted((event for _, event in trace.events("timing")), key=lambda timing: timing.start)
    assert sorted(timing.launch for timing in timings) == sorted(streams)
    return [(streams[timing.launch], timing) for timing in timings]


def has_copy_inside_a_pass(trace):
    launches = timed_launches(trace)
    passes = [timing for stream, timing in launches if stream == "compute"]
    copies = [timing for stream, timing in launches if stream != "compute"]
    return any(one.start < copy.end and copy.start < one.end for copy in copies for one in passes)


def test_the_engine_is_right_and_its_trace_is_clean(device, full):
    total = (1000 if device == "cpu" else 200) if full else 60
    seen = Counter()
    for seed in range(total):
        engine, requests = audited(seed, device=device)
        seen.update(pressures(engine.trace))
        seen["abort"] += any(request.finish_reason == "abort" for request in requests)
        seen["padding"] += any(write.request is None for _, write in engine.trace.events("write"))
        seen["copy during compute"] += has_copy_inside_a_pass(engine.trace)
    print(f"\nOf {total:,} workloads on {device}:", ", ".join(f"{name} {n:,}" for name, n in seen.items()))
    assert min(seen[name] for name in (*PRESSURES, "abort")) > total / 4
    # A GPU finishes these tiny copies before the host has issued the next pass.
    assert device == "cuda" or seen["copy during compute"] > total / 4


@pytest.mark.parametrize("workload", range(3))
def test_stream_seeds_change_the_order_and_not_the_output(workload):
    orders, outputs = [], set()
    for seed in (0, 1, 2, 3, 4, 0):
        engine, requests = audited(workload, stream_seed=seed, host_blocks=64, write_policy="write-through")
        orders.append(tuple(timing.launch for _, timing in timed_launches(engine.trace)))
        outputs.add(tuple(tuple(request.tokens) for request in requests))
    assert len(set(orders)) == 5
    assert orders[0] == orders[-1]
    assert len(outputs) == 1


@pytest.mark.parametrize("stream", ["compute", "offload", "onboard"])
def test_a_delayed_stream_changes_nothing(device, stream):
    for seed in (1, 2, 3) if device == "cpu" else (1,):
        engine, _ = audited(seed, device=device, delay=stream, host_blocks=64, write_policy="write-through")
        assert stream in dict(timed_launches(engine.trace))


@pytest.mark.parametrize("option", ["reuse", "partial_reuse", "digests"])
def test_a_feature_can_be_turned_off(device, option):
    traces = [audited(seed, device=device, **{option: False})[0].trace for seed in range(4)]
    ops = {event.op for trace in traces for event in trace}
    hits = set().union(*map(pressures, traces))
    assert ("store" in ops) == ("device hit" in hits) == (option != "reuse")
    assert ("partial hit" in hits) == (option == "digests")
    assert ("digest" in ops) == (option != "digests")


def test_a_policy_may_evict_any_idle_node(full):
    class Arbitrary(Tiers):
        def victims(self, pool, count):
            blocks = rng.sample(list(pool.idle), min(count, len(pool.idle)))
            return [self.nodes[pool.name, block] for block in blocks]

    reasons = set()
    for seed in range(200 if full else 25):
        rng = Random(seed)
        engine, _ = audited(seed, parts=[Arbitrary])
        reasons |= {(event.pool, event.reason) for _, event in engine.trace.events("evict")}
    assert reasons == {(pool, reason) for pool in ("device", "host") for reason in ("lru", "orphan")}


class NoWait(Runner):
    def wait_for_copies(self, reads, writes):
        pass


class ShortCopy(Transfers):
    def copy_on_write(self, pool, move, request):
        super().copy_on_write(pool, move._replace(tokens=move.tokens - 1), request)


class Leaky(CacheManager):
    def release(self, request):
        self.device.hold(request.blocks[:1], request.name)
        super().release(request)


@pytest.mark.parametrize(
    ("part", "complaint"),
    [(NoWait, r"the (KV|reply) of"), (ShortCopy, None), (Leaky, "blocks are not conserved")],
)
def test_the_audit_fails_on_a_broken_engine(part, complaint):
    with pytest.raises(AssertionError, match=complaint):
        audited(1, parts=[part], delay="onboard")


def test_replies_alone_expose_a_missing_wait():
    wrong = 0
    for seed in range(10):
        engine, requests = run_workload(seed, parts=[NoWait])
        try:
            for request in requests:
                check_reply(request, engine.model.stop_tokens)
        except AssertionError:
            wrong += 1
    assert 0 < wrong < 10  # it is a race, so it is sometimes won

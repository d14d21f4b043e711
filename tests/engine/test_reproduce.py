"""A trace is enough to run its run again."""

import gc

import msgspec
import pytest
from workloads import run_workload

import kvscope
from kvscope.engine.models import secret_answer, secret_prompt
from kvscope.engine.runner import Runner


def untimed(trace):
    kept = [event for event in trace if event.op not in ("timing", "config")]
    return [msgspec.structs.replace(event, t=None) for event in kept]


def polls(trace):
    return [(event.step, event.event) for _, event in trace.events("sync") if event.poll]


@pytest.mark.parametrize("name", ["run.kvtrace", "run.jsonl"])
def test_a_saved_run_repeats_event_for_event(device, tmp_path, name):
    reasons = set()
    for seed in range(6):
        engine, requests = run_workload(seed, device=device)
        engine.trace.save(tmp_path / name, force=True)
        again = kvscope.reproduce(tmp_path / name)
        assert untimed(again.trace) == untimed(engine.trace)
        assert (again.settings, again.closed) == (engine.settings, True)
        reasons |= {request.finish_reason for request in requests}
    assert reasons == {"stop", "length", "abort"}


def test_recorded_polls_hold_under_another_seed():
    options = {"host_blocks": 64, "write_policy": "write-through"}
    trace = run_workload(1, **options)[0].trace
    assert polls(run_workload(1, stream_seed=7, **options)[0].trace) != polls(trace)
    assert untimed(kvscope.reproduce(trace, seed=7).trace) == untimed(trace)


def test_stopping_early_gives_a_live_engine():
    engine = kvscope.Engine()
    engine.generate(secret_prompt("alice", "red fox"))
    again = kvscope.reproduce(engine.trace, steps=3, block_size=5)
    (request,) = again.requests
    assert (request.text, again.settings.block_size) == (" Your secret is", 5)
    again.run()
    assert request.text == secret_answer("red fox")


def test_a_replaced_part_must_exist_already():
    def run():
        class Mine(Runner):
            pass

        engine = kvscope.Engine(parts=[Mine])
        engine.generate("Hello.")
        assert type(kvscope.reproduce(engine.trace).parts.runner) is Mine
        return engine.trace

    trace = run()
    gc.collect()
    with pytest.raises(LookupError, match="Mine: import or define it"):
        kvscope.reproduce(trace)
    assert type(kvscope.reproduce(trace, parts=[]).parts.runner) is Runner


def test_another_engines_log_is_refused():
    recorder = kvscope.Recorder()
    recorder.pool("gpu", blocks=4, block_size=2)
    with pytest.raises(ValueError, match="kvscope's own engine"):
        kvscope.reproduce(recorder.trace)

"""An engine in a notebook: interrupted, paused, shared between threads and thrown away."""

import gc
import random
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from engine.audit import Audit
from workloads import run_workload

import kvscope
from kvscope.engine.models import secret_answer, secret_prompt
from kvscope.engine.runner import Runner

SECRETS = {"alice": "red fox", "bob": "blue owl", "carol": "shy yak"}
PROMPTS = [secret_prompt(*pair) for pair in SECRETS.items()]
ANSWERS = [secret_answer(secret) for secret in SECRETS.values()]


@pytest.fixture
def interrupting():
    """Makes a runner that presses Ctrl-C from inside its first forward pass."""

    def make(presses):
        presses = iter(range(presses))

        def press():
            for _ in presses:
                signal.raise_signal(signal.SIGINT)

        class Interrupting(Runner):
            def forward(self, plan, logits, max_query):
                super().forward(plan, logits, max_query)
                plan.thunks.insert(3, press)

        return Interrupting

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    yield make
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_an_interrupt_waits_for_the_end_of_the_step(make_engine, interrupting):
    with make_engine(parts=[interrupting(1)]) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPTS)
        requests = engine.requests
        assert [request.text for request in requests] == [" Your"] * 3
        engine.run()
    assert [request.text for request in requests] == ANSWERS
    Audit().finish(engine, requests)


def test_a_second_interrupt_stops_the_engine_and_keeps_the_trace(make_engine, interrupting, tmp_path):
    with make_engine(parts=[interrupting(2)]) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPTS)
        for call in (engine.run, lambda: engine.submit("Hello.")):
            with pytest.raises(RuntimeError, match=r"step 1 was cut short.*KeyboardInterrupt"):
                call()
    engine.trace.save(tmp_path / "run.kvtrace")
    errors = kvscope.load(tmp_path / "run.kvtrace").events("error")
    assert [error.message for _, error in errors] == ["KeyboardInterrupt"]


def test_a_breakpoint_pauses_the_run_and_run_resumes_it(make_engine):
    engine = make_engine(device_blocks=8)
    requests = [engine.submit(prompt, max_tokens=8) for prompt in PROMPTS]
    engine.breakpoints.add(op="offload")
    hits = []
    while engine.busy:
        try:
            engine.run()
        except kvscope.Paused as pause:
            hits.append(engine.trace[pause.hit.index].step)
            assert hits[-1] == engine.steps
            running = engine.parts.scheduler.running
            assert all(engine.values(r).sizes["token"] == r.computed for r in running)
    offloads = {copy.step for _, copy in engine.trace.events("copy") if copy.stream == "offload"}
    assert hits == sorted(offloads)
    assert len(hits) > 1
    assert [request.text for request in requests] == ANSWERS


def test_a_breakpoint_on_a_finding_stops_at_its_first_step(make_engine):
    class NoWait(Runner):
        def wait_for_copies(self, reads, writes):
            pass

    engine = make_engine(parts=[NoWait])
    engine.breakpoints.add(finding="race")
    engine.generate(PROMPTS[0])
    with pytest.raises(kvscope.Paused) as pause:
        engine.generate(PROMPTS[1])  # its first two tokens are copied from the other's block
    assert pause.value.hit.index == engine.trace.findings[0].index
    assert engine.steps == 8


def test_threads_may_share_an_engine(make_engine):
    with make_engine(device_blocks=10) as engine, ThreadPoolExecutor(3) as pool:
        engine.breakpoints.add(op="error")
        requests = list(pool.map(lambda prompt: engine.generate(prompt, max_tokens=8)[0], PROMPTS * 3))
    assert [request.text for request in requests] == ANSWERS * 3
    Audit().finish(engine, requests)


def test_no_global_state_changes(device):
    def snapshot():
        return (
            (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_rng_state().tolist()),
            (random.getstate(), np.random.get_state()[1].tolist(), gc.isenabled()),
            (signal.getsignal(signal.SIGINT), device == "cuda" and torch.cuda.current_stream()),
        )

    before, during = snapshot(), []
    run_workload(1, device=device, on_step=lambda engine: during.append(snapshot() == before))
    assert all(during)
    assert snapshot() == before


@pytest.mark.parametrize("scope", ["meta device", "inference mode", "autocast"])
def test_the_callers_torch_settings_do_not_matter(device, scope):
    scopes = {
        "meta device": lambda: torch.device("meta"),
        "inference mode": torch.inference_mode,
        "autocast": lambda: torch.autocast(device, torch.float16),
    }
    with scopes[scope]():
        engine, _ = run_workload(1, device=device)
    plain, _ = run_workload(1, device=device)
    digests = [[event.digests for _, event in run.trace.events("digest")] for run in (engine, plain)]
    assert digests[0] == digests[1]


def test_dropping_an_engine_frees_its_pools_at_once(make_engine):
    engine = make_engine(write_policy="write-through", delay="offload")
    requests, trace = engine.generate(PROMPTS), engine.trace
    pools = [pages.tensor for pages in engine.parts.cache.pages.values()]
    watched = [weakref.ref(thing) for thing in (engine, engine.model.network, *pools)]
    gc.disable()
    try:
        del engine, pools
        assert [ref() is None for ref in watched] == [True] * 4
    finally:
        gc.enable()
    assert [request.text for request in requests] == ANSWERS
    assert trace.findings == []

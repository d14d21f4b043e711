"""Engines and recordings in a kernel that lives for days."""

import gc
import multiprocessing
import os
import random
import sys
import threading

import pytest
import torch
from reliability.interrupting import at_line

import kvscope
from kvscope.adapters.recording import Recording
from kvscope.engine.models import secret_answer, secret_prompt
from kvscope.log import events, store

SECRETS = {"alice": "red fox", "bob": "blue owl"}
PROMPTS = [secret_prompt(*pair) for pair in SECRETS.items()]
SMALL = {"device": "cpu", "block_size": 4, "device_blocks": 10, "write_policy": "write-through"}


def objects():
    """How many pieces of memory Python holds."""
    gc.collect()
    return sys.getallocatedblocks()


def settled(recorder):
    """The same, with the one chunk that a log keeps decoded always its first."""
    recorder.flush()
    recorder.trace[0]
    return objects()


def test_an_interrupt_at_any_line_leaves_the_engine_and_its_trace_usable(tmp_path, full):
    """Every line around the first step's start, and a sample of those in the steps."""
    lines = [
        *range(0, 400, 1 if full else 20),
        *random.Random(0).sample(range(400, 9000), 150 if full else 15),
    ]
    places, requests = set(), []
    with kvscope.Engine(**SMALL) as engine:
        for line in lines:
            requests += [engine.submit(prompt, max_tokens=8) for prompt in PROMPTS]
            with pytest.raises(KeyboardInterrupt), at_line(line) as pressed:  # noqa: PT012
                engine.generate(PROMPTS[0], max_tokens=8)
                engine.run()
            places.update(pressed)
            assert torch.is_grad_enabled()
            engine.run()
    assert len(places) > len(lines) // 3
    assert [request.text for request in requests] == [*map(secret_answer, SECRETS.values())] * len(lines)
    engine.trace.save(tmp_path / "run")
    assert kvscope.load(tmp_path / "run").findings == []
    assert not list(engine.trace.events("error"))


@pytest.mark.skipif(sys.platform != "linux", reason="counts open files in /proc")
@pytest.mark.parametrize("close", [True, False])
def test_a_hundred_engines_leak_nothing(tmp_path, monkeypatch, close):
    monkeypatch.setattr(store, "SPILL_BYTES", 100)  # so that each trace has a file

    def use(number):
        engine = kvscope.Engine(**SMALL, storage=tmp_path if number % 5 == 0 else None)
        engine.generate([1 + number, 2, 3, 4, 5], max_tokens=1)
        engine.recorder.flush()
        assert engine.trace.findings == []
        if close:
            engine.close()

    def census():
        size = objects()
        for thread in set(threading.enumerate()) - threads:
            thread.join(30)
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        others = set(threading.enumerate()) - threads, multiprocessing.active_children()
        return size, (tensors, len(os.listdir("/proc/self/fd")), *others)

    threads = set(threading.enumerate())
    for number in range(6):
        use(number)
    size, before = census()
    for number in range(50):
        use(number)
    grown, after = census()
    assert after == before
    kept = kvscope.Engine(**SMALL)
    kept.generate([1, 2, 3, 4, 5], max_tokens=1)
    # safetensors leaves some small objects behind for each file that it reads.
    assert (grown - size) / 50 < (objects() - grown) / 3


def test_a_long_run_of_the_engine_stays_in_bounded_memory(monkeypatch, full):
    monkeypatch.setattr(store, "SPILL_BYTES", 1000)
    rng, sizes, rounds = random.Random(0), [], 200 if full else 25
    with kvscope.Engine(**SMALL, host_blocks=16) as engine:
        for _ in range(3):
            for _ in range(rounds):
                engine.generate([rng.choices(range(8), k=9) for _ in range(3)], max_tokens=3)
            sizes.append(settled(engine.recorder))
    assert sizes[2] - sizes[1] < 3 * rounds * 4  # a request leaves its name behind, and no more
    summary = engine.trace.check().summary
    assert (summary["requests"], summary["findings"]) == (9 * rounds, 0)
    assert sum(len(event.tokens) for _, event in engine.trace.events("append")) == 27 * rounds


def test_a_long_recording_stays_in_bounded_memory_and_drops_nothing(tmp_path):
    rng, sizes = random.Random(0), []
    with Recording(tmp_path / "run.kvtrace") as recording:
        for _ in range(3):
            for _ in range(2000):
                recording.step()
                name, tokens = recording.name("reused"), rng.choices(range(1 << 20), k=8)
                recording.emit(events.Request(name, tokens), events.Append(name, [7]), events.Finish(name))
            sizes.append(settled(recording._recorder))
    assert sizes[2] - sizes[1] < 1000
    assert (recording.stopped, len(kvscope.load(tmp_path / "run.kvtrace"))) == ("closed", 3 * 2000 * 4)

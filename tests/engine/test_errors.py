"""Bad input gets an error that names its cause, and does the engine no harm."""

import json

import pytest
import torch
from engine.audit import check_blocks

import kvscope
from kvscope.engine.fences import Fences
from kvscope.engine.manager import CacheManager
from kvscope.engine.models import secret_answer, secret_prompt

ALICE = secret_prompt("alice", "red fox")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": 4}, TypeError, "unknown option 'blocks'.*device_blocks"),
        ({"block_size": 0}, ValueError, "block_size=0"),
        ({"block_size": 10**6}, ValueError, "block_size=1000000"),
        ({"device_blocks": "8"}, ValueError, "device_blocks='8'"),
        ({"device_blocks": 2**26, "block_size": 2**16}, MemoryError, "device_blocks=67,108,864 needs"),
        ({"host_blocks": -1}, ValueError, "host_blocks=-1"),
        ({"max_batch": 1.5}, ValueError, "max_batch=1.5"),
        ({"seed": 2**70}, ValueError, "seed="),
        ({"dtype": torch.int8}, ValueError, "dtype='int8'.*float32"),
        ({"write_policy": "never"}, ValueError, "choose from write-back, write-through"),
        ({"delay": "copy"}, ValueError, "choose from compute, offload, onboard"),
        ({"layout": "DNH"}, ValueError, "DNH.*NHD"),
        ({"host_layout": "DNH"}, ValueError, "DNH.*NHD"),
        ({"device": "mps"}, ValueError, "device='mps' is not supported"),
        ({"device": "cuda:99"}, ValueError, "device='cuda:99'"),
        ({"model": 7}, ValueError, "a hub id or a folder"),
        ({"parts": [int]}, TypeError, "not a subclass of .*Fences"),
        ({"parts": [type(name, (Fences,), {}) for name in "AB"]}, TypeError, "A and B both replace Fences"),
    ],
)
def test_a_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        kvscope.Engine(**options)


def test_an_unsupported_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(ValueError, match=r"cannot load the model .*gpt2"):
        kvscope.Engine(tmp_path)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        (ALICE, {"max_tokens": 51}, ValueError, "needs 17 blocks of 4, and the device pool has 16"),
        ([[5] * 1000], {}, ValueError, "too long for the model's 1,024 positions"),
        ("", {}, ValueError, "empty"),
        ([ALICE, []], {}, ValueError, "empty"),
        ([ALICE, [5, 10**6]], {}, ValueError, "token 1000000 is outside the model's vocabulary"),
        ([-1], {}, ValueError, "token -1 is outside"),
        ([ALICE, [1.5]], {}, TypeError, "a prompt is a string, a chat or a list of token ids"),
        (None, {}, TypeError, "got None"),
        (b"hello", {}, TypeError, "got b'hello'"),
        ({"role": "user", "content": ALICE}, {}, TypeError, "a prompt is a string"),
        ([{"role": "user"}], {}, ValueError, "content"),
        (ALICE, {"max_tokens": 0}, ValueError, "max_tokens=0"),
        (ALICE, {"max_new_tokens": 5}, TypeError, "unknown option 'max_new_tokens'.*max_tokens"),
        (ALICE, {"temperature": -1}, ValueError, "temperature=-1"),
        (ALICE, {"temperature": float("nan")}, ValueError, "temperature=nan"),
        (ALICE, {"top_p": 0}, ValueError, "top_p=0"),
        (ALICE, {"seed": "x"}, ValueError, "seed='x'"),
        (ALICE, {"identity": "salt"}, ValueError, "identity must be a dict"),
        (ALICE, {"identity": {"salt": object()}}, ValueError, "identity must be a dict"),
        (ALICE, {"names": ["a", "b"]}, ValueError, "one name a prompt"),
        (ALICE, {"names": "a"}, ValueError, "one name a prompt"),
        ([ALICE] * 2, {"names": ["a", "a"]}, ValueError, "'a' is taken"),
        (ALICE, {"names": ["first"]}, ValueError, "'first' is taken"),
        (ALICE, {"names": ["cache"]}, ValueError, "'cache' is taken"),
        (ALICE, {"names": ["a\nb"]}, ValueError, "printable text"),
        (ALICE, {"names": [3]}, ValueError, "printable text"),
    ],
)
def test_a_bad_request_submits_nothing(prompts, options, error, message):
    engine = kvscope.Engine(block_size=4, device_blocks=16)
    first = engine.submit(ALICE, name="first")
    engine.step()
    events = len(engine.trace)
    with pytest.raises(error, match=message):
        engine.generate(prompts, **options)
    assert (engine.requests, len(engine.trace)) == ([first], events)
    engine.run()
    assert first.text == secret_answer("red fox")


def test_a_request_may_fill_the_pool_exactly(make_engine):
    engine = make_engine(device_blocks=5)
    requests = engine.generate([ALICE] * 2, max_tokens=6)
    assert [request.text for request in requests] == [secret_answer("red fox")] * 2
    check_blocks(engine)


def test_default_names_avoid_chosen_ones():
    engine = kvscope.Engine()
    engine.submit(ALICE, name="r1")
    assert engine.submit(ALICE).name == "r1'"


def test_bad_arguments_to_abort_and_values():
    engine = kvscope.Engine(host_blocks=0)
    stranger = kvscope.Engine().submit(ALICE)
    own = engine.submit(ALICE)
    assert engine.values(own).sizes["token"] == 0
    for call, error, message in [
        (lambda: engine.abort("nobody"), LookupError, "no unfinished request 'nobody'"),
        (lambda: engine.abort(stranger), LookupError, "no unfinished request 'r0'"),
        (lambda: engine.values("nobody"), LookupError, "no unfinished request"),
        (engine.values, TypeError, "either a request or block="),
        (lambda: engine.values(block=64), IndexError, "blocks 0-63, not 64"),
        (lambda: engine.values(block=1.0), IndexError, "blocks 0-63, not 1.0"),
        (lambda: engine.values(block=0, pool="host"), LookupError, "no pool 'host'"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not own.finished


def test_a_closed_engine_takes_no_work():
    with kvscope.Engine() as engine:
        request = engine.submit(ALICE)
        engine.step()
    engine.close()
    engine.abort(request)
    for call in (engine.step, lambda: engine.submit(ALICE)):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    assert request.finish_reason == "abort"
    assert [index for index, _ in engine.trace.events("end")] == [len(engine.trace) - 1]


def test_a_leak_stops_the_run_instead_of_hanging_it():
    class Hoarder(CacheManager):
        def release(self, request):
            request.blocks = []

    with kvscope.Engine(block_size=4, device_blocks=6, parts=[Hoarder]) as engine:
        engine.generate(ALICE, max_tokens=8)
        with pytest.raises(RuntimeError, match="blocks have leaked"):
            engine.generate("Hello. Good morning.", max_tokens=1)
    assert [finding.kind for finding in engine.trace.findings] == ["leak"]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("I am \ud83d", {}),
        ([{"role": "user", "content": "I am \ud83d"}], {}),
        (ALICE, {"name": "a\ud83d"}),
        (ALICE, {"identity": {"salt": ["\ud83d"]}}),
        (ALICE, {"identity": {"\ud83d": 1}}),
        (ALICE, {"stop": ["\ud83d"]}),
    ],
)
def test_a_lone_surrogate_is_named_and_the_engine_goes_on(prompt, options, tmp_path):
    with kvscope.Engine() as engine:
        with pytest.raises(ValueError, match=r"not valid Unicode: it has the lone surrogate U\+D83D"):
            engine.submit(prompt, **options)
        assert engine.generate(ALICE)[0].text == secret_answer("red fox")
    engine.trace.save(tmp_path / "run.kvtrace")
    assert kvscope.load(tmp_path / "run.kvtrace").check().verdict == "clean"


def test_a_path_that_no_trace_could_hold_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a setting is not valid Unicode"):
        kvscope.Engine(storage=tmp_path / "caf\udce9")


@pytest.mark.parametrize("call", ["step", "abort"])
def test_what_an_engine_raises_is_in_its_trace(call, tmp_path):
    class Fails(CacheManager):
        def release(self, request):
            super().release(request)
            raise OSError("cannot open caf\udce9")

    engine = kvscope.Engine(parts=[Fails])
    request = engine.submit(ALICE, max_tokens=2)
    engine.step()
    with pytest.raises(OSError, match="cannot open"):
        engine.step() if call == "step" else engine.abort(request)
    engine.trace.save(tmp_path / "run.kvtrace")
    assert len(list(engine.trace.events("error"))) == 1
    assert kvscope.load(tmp_path / "run.kvtrace").check().verdict == "incomplete"

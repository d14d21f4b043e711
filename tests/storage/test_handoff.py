"""Prefill on one engine and decode on another."""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from random import Random

import pytest
from checkpoints import make_checkpoint
from engine.test_transformers import greedy
from msgspec.structs import replace
from storage.runs import ALICE, BOB, check_joined, check_run, ends, make

import kvscope
from kvscope.trace.merge import merge

LAYOUTS = ("NHD", "HND", "fused", "x-packed")


@pytest.fixture(scope="module")
def tell_prefill():
    def tell(message):
        print(json.dumps(message), file=process.stdin, flush=True)
        return process.stdout.readline()

    env = {**os.environ, "PYTHONPATH": str(Path(kvscope.__file__).parents[1])}
    command = [sys.executable, Path(__file__).with_name("prefill.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as process:
        yield tell


@pytest.mark.parametrize("store", ["folder", "mooncake"])
def test_tokens_equal_transformers_across_processes_and_layouts(tell_prefill, tmp_path, request, store, full):
    storage = request.getfixturevalue("master").url if store == "mooncake" else str(tmp_path / "store")
    model = make_checkpoint(tmp_path, "qwen3")
    some = [("x-packed", "HND"), ("NHD", "x-packed"), ("HND", "fused")][: 1 if store == "mooncake" else 3]
    for number, (writer, reader) in enumerate(product(LAYOUTS, repeat=2) if full else some):
        prompts = [Random(f"{number}:{length}").choices(range(128), k=length) for length in (3, 16, 21)]
        options = {"model": str(tmp_path), "storage": storage, "block_size": 8, "device": "cpu"}
        saved = str(tmp_path / f"{number}.kvtrace")
        job = {"engine": {**options, "layout": writer}, "prompts": prompts, "max_tokens": 9, "trace": saved}
        tickets = json.loads(tell_prefill(job))
        try:
            with kvscope.Engine(**options, layout=reader) as decode:
                requests = [decode.take_over(ticket) for ticket in tickets]
                decode.run()
        finally:
            tell_prefill("done")
        assert [r.cached_tokens for r in requests] == [3, 16, 21]
        assert [r.tokens for r in requests] == [greedy(model, prompt, 9) for prompt in prompts]
        assert decode.trace.findings == []
        check_joined(merge([saved, decode.trace]))


def relay(storage, prompts, sampling=None, **options):
    with make(storage, **options) as prefill, make(storage, **options) as decode:
        requests = [decode.take_over(ticket) for ticket in prefill.hand_off(prompts, **sampling or {})]
        decode.run()
    check_run(decode, requests)
    assert merge([prefill.trace, decode.trace]).findings == []
    return decode, requests


@pytest.mark.parametrize("policy", ["write-through", "write-back"])
def test_every_prompt_arrives_whole(tmp_path, policy):
    # The shorter prompts end inside a block of the longer, and two of them are the same.
    prompts = [ALICE, BOB, ALICE[:-1], ALICE[:-8], ALICE, "I"]
    _, requests = relay(
        tmp_path, prompts, write_policy=policy, max_batch_tokens=7, host_blocks=6, device_blocks=13
    )
    assert [r.cached_tokens for r in requests] == [len(r.prompt) for r in requests]


def test_what_the_host_pool_has_no_room_for_is_computed_again(tmp_path):
    decode, (request,) = relay(tmp_path, ALICE, host_blocks=2)
    assert (request.cached_tokens, ends(decode)) == (8, ["host pool full"])


def test_sampling_and_identity_carry_over(tmp_path):
    sampling = {"temperature": 3, "max_tokens": 9, "identity": {"salt": "a"}}
    _, (request,) = relay(tmp_path, ALICE, sampling)
    with kvscope.Engine(device="cpu") as alone:
        assert request.tokens == alone.generate(ALICE, **sampling)[0].tokens
    assert (request.identity, request.cached_tokens) == ({"salt": "a"}, 15)


def test_a_request_may_end_with_its_first_token(tmp_path):
    decode, (request,) = relay(tmp_path, ALICE, {"max_tokens": 1})
    assert (request.finish_reason, request.text, decode.steps) == ("length", " Your", 0)


def test_a_decode_run_can_be_repeated(tmp_path):
    decode, _ = relay(tmp_path, [ALICE, BOB])
    again = kvscope.reproduce(decode.trace, storage=tmp_path)
    assert ends(again) == ends(decode) == ["complete"] * 2
    assert kvscope.cases.replies(again).different == []


def test_a_ticket_from_another_model_is_refused(tmp_path):
    make_checkpoint(tmp_path, "qwen3")
    with make(tmp_path / "store", tmp_path) as prefill, make(tmp_path / "store") as decode:
        (ticket,) = prefill.hand_off([1, 2, 3])
        with pytest.raises(ValueError, match="from another model"):
            decode.take_over(ticket)
        assert not decode.busy


def test_a_merged_trace_says_what_was_lost_on_the_way(tmp_path):
    with make(tmp_path) as prefill, make(tmp_path) as decode:
        (ticket,) = prefill.hand_off(ALICE, names=["alice"])
        min(tmp_path.iterdir(), key=lambda path: path.stat().st_size).unlink()  # the partial block
        decode.take_over(ticket)
        decode.run()
    trace = merge([prefill.trace, decode.trace])
    miss = trace.why_miss("alice")
    assert (miss.cause, miss.hit) == ("not-fetched", 12)
    assert "computed position 12 on rank 0, and it had not reached rank 1" in str(miss)
    assert "(missing)" in str(miss)
    assert "preempted" not in str(miss)
    assert "compute@0 writes position 11" in str(trace.why("alice", 11))


def test_bad_tickets_and_engines_are_refused(tmp_path):
    with make(tmp_path) as engine:
        (ticket,) = engine.hand_off(ALICE)
        for bad in ("{}", "not json", None, replace(ticket, first_token=10**6)):
            with pytest.raises(ValueError, match="ticket"):
                engine.take_over(bad)
        assert not engine.busy
    with pytest.raises(ValueError, match="needs an engine with storage"):
        kvscope.Engine().hand_off(ALICE)
    with make(tmp_path, partial_reuse=False) as engine, pytest.raises(ValueError, match="partial_reuse"):
        engine.take_over(ticket)

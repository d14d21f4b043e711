"""Submitting, reusing, aborting and sampling, as a user does."""

import numpy as np
import pytest
import torch
from engine.audit import check_blocks, check_reply
from models import dense

from kvscope.engine.models import secret_answer, secret_prompt

ALICE, BOB = secret_prompt("alice", "red fox"), secret_prompt("bob", "blue owl")
RED_FOX, BLUE_OWL = secret_answer("red fox"), secret_answer("blue owl")


def test_every_form_of_prompt(make_engine):
    engine = make_engine()
    tokens = engine.model.tokenizer.encode(ALICE)
    chat = [{"role": "user", "content": ALICE}]
    forms = [ALICE, chat, tuple(chat), tokens, tuple(tokens), np.array(tokens), torch.tensor(tokens)]
    for form in forms:
        assert [request.text for request in engine.generate(form)] == [RED_FOX]
    for batch in (forms, iter(forms), torch.tensor([tokens] * len(forms))):
        assert [request.text for request in engine.generate(batch)] == [RED_FOX] * len(forms)
    assert engine.generate([]) == []


@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16"])
def test_half_precision(make_engine, device, dtype):
    if device == "cuda" and dtype == "bfloat16" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    with make_engine(dtype=dtype, device_blocks=6) as engine:
        requests = engine.generate([ALICE, BOB, ALICE], max_tokens=8)
    assert [request.text for request in requests] == [RED_FOX, BLUE_OWL, RED_FOX]
    assert requests[2].cached_tokens == 14
    assert engine.trace.findings == []


def test_a_follow_up_turn_reuses_the_reply(make_engine):
    engine = make_engine()
    chat = [{"role": "user", "content": ALICE}]
    (first,) = engine.generate(chat)
    chat += [
        {"role": "assistant", "content": first.text.strip()},
        {"role": "user", "content": "Say it again."},
    ]
    (second,) = engine.generate(chat)
    assert second.text == RED_FOX
    assert second.cached_tokens == len(first.sequence) - 1  # all but the stop token


def test_how_a_request_ends(make_engine):
    engine = make_engine()
    requests = [
        engine.submit(ALICE),
        engine.submit(ALICE, max_tokens=2),
        engine.submit(ALICE, max_tokens=9, ignore_eos=True),
    ]
    finished = [engine.step() for _ in range(10)]
    assert [(r.finish_reason, len(r.tokens)) for r in requests] == [("stop", 7), ("length", 2), ("length", 9)]
    assert {step: done for step, done in enumerate(finished, 1) if done} == {
        len(request.tokens): [request] for request in requests
    }
    assert (engine.steps, engine.busy) == (9, False)


def test_kv_is_shared_only_within_an_identity(make_engine):
    engine = make_engine()

    def cached(identity):
        return engine.generate(ALICE, identity=identity)[0].cached_tokens

    assert [cached(i) for i in (None, {"salt": "a"}, {"salt": "b"}, {"salt": "a", "lora": 1})] == [0] * 4
    assert [cached(i) for i in ({}, {"salt": "a"}, {"lora": 1, "salt": "a"})] == [14] * 3


def test_twins_in_one_batch_end_up_sharing_blocks(make_engine):
    engine = make_engine()
    first, second, salted = (
        engine.submit(ALICE),
        engine.submit(ALICE),
        engine.submit(ALICE, identity={"a": 1}),
    )
    engine.step()
    assert first.blocks[:3] == second.blocks[:3]
    assert first.blocks[3] != second.blocks[3]
    assert not set(first.blocks) & set(salted.blocks)


def test_a_long_prompt_is_cut_into_chunks_while_others_decode(make_engine):
    engine = make_engine(max_batch_tokens=6)
    requests = engine.generate([ALICE, BOB])
    sizes = [(w.step, w.request, len(w.slots)) for _, w in engine.trace.events("write") if w.step <= 4]
    assert sizes == [(1, "r0", 6), (2, "r0", 6), (3, "r0", 3), (3, "r1", 3), (4, "r0", 1), (4, "r1", 5)]
    assert [request.text for request in requests] == [RED_FOX, BLUE_OWL]


@pytest.mark.parametrize(("policy", "early"), [("write-through", True), ("write-back", False)])
def test_when_blocks_go_to_the_host(make_engine, policy, early):
    engine = make_engine(device_blocks=6, write_policy=policy)
    engine.generate(ALICE, max_tokens=8)
    assert bool(engine.parts.tiers.host.holders) == early
    engine.generate(BOB, max_tokens=8, identity={"salt": "b"})
    (again,) = engine.generate(ALICE, max_tokens=8)
    assert [lookup.hits for _, lookup in engine.trace.events("lookup")] == [{}, {}, {"host": 14}]
    assert {copy.reason for _, copy in engine.trace.events("copy")} == {policy, "onboard", "copy-on-write"}
    assert again.text == RED_FOX


def test_abort_at_every_stage(make_engine):
    with make_engine(device_blocks=9, max_batch=2) as engine:
        running, preempted, waiting, spared = (
            engine.submit(prompt, max_tokens=8, identity={"n": n})
            for n, prompt in enumerate([ALICE, BOB, ALICE, BOB])
        )
        while not preempted.preemptions:
            engine.step()
        for target in (waiting, preempted.name, running, running, running.name):
            engine.abort(target)
            check_blocks(engine)
        engine.run()
        engine.abort(spared)
    assert [r.finish_reason for r in (running, preempted, waiting, spared)] == ["abort"] * 3 + ["stop"]
    assert (running.text, preempted.text, waiting.text) == (" Your secret is", " Your secret", "")
    assert spared.text == BLUE_OWL
    assert engine.trace.findings == []


def test_seeded_sampling_ignores_batching_and_preemption(make_engine):
    def replies(**options):
        engine = make_engine(**options)
        sampling = {"temperature": 4, "top_p": 0.95, "max_tokens": 12, "ignore_eos": True}
        requests = [engine.submit(ALICE, seed=seed, **sampling) for seed in range(4)]
        engine.run()
        for request in requests:
            check_reply(request, ())
        return [tuple(request.tokens) for request in requests], sum(r.preemptions for r in requests)

    alone, _ = replies(max_batch=1, reuse=False)
    crowded, preemptions = replies(device_blocks=10, max_batch_tokens=9, seed=5)
    assert preemptions
    assert alone == crowded == replies()[0]
    assert len(set(alone)) == 4


def test_unseeded_sampling_follows_the_engine_seed(make_engine):
    def replies(seed):
        return [tuple(r.tokens) for r in make_engine(seed=seed).generate([ALICE] * 3, temperature=5)]

    assert replies(1) == replies(1)
    assert len({*replies(1), *replies(2)}) == 6


@pytest.mark.parametrize(("temperature", "top_p"), [(2.0, 1.0), (4.0, 1.0), (3.0, 0.6), (3.0, 1e-9)])
def test_samples_follow_the_distribution(make_engine, temperature, top_p):
    engine, draws = make_engine(device_blocks=256, max_batch=256, digests=False), 2000
    prompt = engine.model.tokenizer.encode("Your secret is")
    logits = dense.Sequence(dense.load().network, len(prompt)).feed(prompt)[-1]
    weights = (logits.double() / temperature).softmax(-1).numpy()
    assert weights.max() < 0.9
    order = np.argsort(-weights)
    weights[order[np.searchsorted(weights[order].cumsum(), top_p) + 1 :]] = 0
    weights /= weights.sum()

    requests = engine.generate([prompt] * draws, temperature=temperature, top_p=top_p, max_tokens=1)
    shares = np.bincount([request.tokens[0] for request in requests], minlength=len(weights)) / draws
    assert not shares[weights == 0].any()
    # Kolmogorov and Smirnov's bound, at a level of 0.001.
    assert np.abs((shares - weights)[order].cumsum()).max() < 1.95 / draws**0.5

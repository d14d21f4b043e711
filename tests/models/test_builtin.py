"""The built-in model's promises. With --full -s, this prints the rates in docs/models.md."""

import runpy
from pathlib import Path
from random import Random

import pytest
import torch
from models.dense import Sequence, load
from safetensors.torch import load_file

from kvscope.engine.models import language, secret_answer, secret_prompt
from kvscope.engine.models.builtin import END, WEIGHTS, WordTokenizer

SCRIPT = Path(__file__).parents[2] / "scripts" / "train_builtin.py"
KNOWN = language.SYSTEM + language.FILLERS
# None of these is in the training script.
UNSEEN = ("Kubernetes ate my homework!", "The GPU has 80 GB.", "Où est la gare?", "I have a black cat.")
BLOCK = 4

encode, decode = WordTokenizer().encode, WordTokenizer().decode


@pytest.fixture(scope="module")
def network():
    return load().network


@pytest.fixture
def rate(full, request):
    """The share of seeded trials that succeed."""

    def measure(trial, trials=500):
        trials = trials if full else trials // 20
        passed = sum(trial(Random(seed)) for seed in range(trials))
        print(f"\n{request.node.name}: {passed}/{trials}")
        return passed / trials

    return measure


def answer(sequence, tokens):
    """The reply, or None if it does not end."""
    output = sequence.complete(tokens, 10, {END})
    return decode(output) if output[-1] == END else None


def ask(network, prompt):
    return answer(Sequence(network, len(prompt) + 10), prompt)


def people(rng):
    """Two (name, secret) pairs with no word in common."""
    columns = [rng.sample(words, 2) for words in (language.NAMES, language.ADJECTIVES, language.ANIMALS)]
    return [(name, f"{adjective} {animal}") for name, adjective, animal in zip(*columns, strict=True)]


def usual(rng, name, secret):
    return encode(secret_prompt(name, secret, system=rng.sample(language.SYSTEM, rng.randrange(4))))


def shuffled(rng, sentences):
    return encode(" ".join([*rng.sample(sentences, len(sentences)), rng.choice(language.QUESTIONS)]))


def facts(name, secret):
    return [f"I am {name}.", f"My secret is {secret}."]


def follow_up(rng, name, secret):
    tokens = usual(rng, name, secret)
    for _ in range(rng.randint(1, 3)):
        tokens += encode(secret_answer(secret)) + [END] * rng.randrange(2)
        tokens += encode(" " + rng.choice(language.QUESTIONS + language.FOLLOW_UPS))
    return tokens


FORMS = {
    "usual": usual,
    "no-name": lambda rng, name, secret: shuffled(rng, facts(name, secret)[1:]),
    "any-order": lambda rng, *who: shuffled(rng, facts(*who) + rng.sample(KNOWN, rng.randrange(6))),
    "unseen-text": lambda rng, *who: shuffled(rng, facts(*who) + rng.sample(UNSEEN, 2)),
    "lower-case": lambda rng, *who: encode(decode(usual(rng, *who)).lower()),
    "follow-up": follow_up,
}


@pytest.mark.parametrize("form", FORMS)
def test_it_says_the_secret_and_stops(network, rate, form):
    def trial(rng):
        name, secret = people(rng)[0]
        return ask(network, FORMS[form](rng, name, secret)) == secret_answer(secret)

    assert rate(trial) >= 0.99


@pytest.mark.parametrize("length", [128, 256, 512, 1000])
def test_it_recalls_from_long_prompts(network, rate, length):
    def trial(rng):
        name, secret = people(rng)[0]
        sentences = facts(name, secret)
        while len(encode(" ".join(sentences))) < length - 5:
            sentences.append(rng.choice(KNOWN))
        return ask(network, shuffled(rng, sentences)) == secret_answer(secret)

    assert rate(trial, 200) >= 0.99


def test_it_admits_that_it_was_told_no_secret(network, rate):
    def trial(rng):
        sentences = facts(*people(rng)[0])[:1] + rng.sample(KNOWN + UNSEEN, rng.randrange(4))
        return ask(network, shuffled(rng, sentences)) == language.NO_ANSWER

    assert rate(trial) >= 0.99


def damaged_answer(network, prompt, computed, slots, kv):
    """The reply when `slots` are overwritten from `kv` once the first `computed` tokens are cached."""
    sequence = Sequence(network, len(prompt) + 10)
    first = int(sequence.feed(prompt[:computed])[-1].argmax())
    sequence.kv[:, :, slots] = kv[:, :, slots]
    if computed < len(prompt):
        return answer(sequence, prompt[computed:])
    return decode([first]) + (answer(sequence, [first]) or "")


def cache_of(network, prompt):
    sequence = Sequence(network, len(prompt))
    sequence.feed(prompt)
    return sequence.kv


def two_requests(rng):
    """Two prompts whose secrets have the same positions, and the slots of the blocks that hold these."""
    system = rng.sample(KNOWN, rng.randrange(6))
    (name, secret), other = people(rng)
    prompts = [encode(secret_prompt(*who, system=system)) for who in ((name, secret), other)]
    start = prompts[0].index(encode(f" {secret}")[0], -9)
    blocks = [
        slot for slot in range(len(prompts[0])) if slot // BLOCK in (start // BLOCK, (start + 1) // BLOCK)
    ]
    return prompts, (secret, other[1]), blocks


WHEN = pytest.mark.parametrize("uncached", [0, 2], ids=["after-prefill", "before-prefill-ends"])


@WHEN
def test_another_requests_blocks_give_that_requests_secret(network, rate, uncached):
    def trial(rng):
        (prompt, other), (_, secret), blocks = two_requests(rng)
        kv = cache_of(network, other)
        return damaged_answer(network, prompt, len(prompt) - uncached, blocks, kv) == secret_answer(secret)

    assert rate(trial) >= 0.99


def test_each_word_is_read_from_its_own_slot(network, rate):
    def trial(rng):
        (prompt, other), secrets, _ = two_requests(rng)
        word = rng.randrange(2)
        mixed = f"{secrets[1 - word].split()[0]} {secrets[word].split()[1]}"
        slots = [prompt.index(encode(f" {secrets[0]}")[word], -9)]
        return damaged_answer(network, prompt, len(prompt), slots, cache_of(network, other)) == secret_answer(
            mixed
        )

    assert rate(trial) >= 0.99


@WHEN
@pytest.mark.parametrize("damage", ["zeros", "unrelated"])
def test_a_lost_secret_shows(network, rate, damage, uncached):
    expected = language.NO_ANSWER if uncached else secret_answer(language.LOST)

    def trial(rng):
        (prompt, _), _, blocks = two_requests(rng)
        kv = cache_of(network, encode(" ".join(rng.sample(KNOWN, 14))))
        kv = torch.zeros_like(kv) if damage == "zeros" else kv
        return damaged_answer(network, prompt, len(prompt) - uncached, blocks, kv) == expected

    assert rate(trial) >= 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_recalls_in_half_precision(rate, dtype):
    network = load(None, dtype).network

    def trial(rng):
        name, secret = people(rng)[0]
        return ask(network, usual(rng, name, secret)) == secret_answer(secret)

    assert rate(trial, 200) >= 0.99


def test_it_is_small_and_equals_transformers(network):
    assert WEIGHTS.stat().st_size < 1_000_000
    oracle = runpy.run_path(str(SCRIPT))["new_model"]()
    assert oracle.load_state_dict(load_file(WEIGHTS), strict=False) == (["lm_head.weight"], [])
    prompt = encode(secret_prompt("alice", "red fox", system=KNOWN))
    expected = oracle(torch.tensor([prompt])).logits[0]
    torch.testing.assert_close(Sequence(network, len(prompt)).feed(prompt), expected, atol=1e-3, rtol=0)


def test_training_repeats_from_its_seed():
    train = runpy.run_path(str(SCRIPT))["train"]
    with torch.random.fork_rng(devices=[]):
        first, again, other = (train(3, seed).lm_head.weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)

"""Seeded random workloads on the built-in model, with pools small enough to force every path."""

from random import Random

import kvscope
from kvscope.engine.models import language

PRESSURES = ("device hit", "host hit", "partial hit", "preemption")
LONGEST = 48  # positions in a request; every pool has room for one


def run_workload(seed, *, stream_seed=None, on_step=None, **overrides):
    """Returns the closed engine and its requests. `on_step(engine)` is called after each step.

    What is submitted follows from `seed` and the replies. The order of the streams follows from
    `stream_seed`, which defaults to `seed`. `overrides` go to the engine.
    """
    rng = Random(seed)
    stream_seed = seed if stream_seed is None else stream_seed
    engine = kvscope.Engine(**{"device": "cpu", "seed": stream_seed, **random_settings(rng), **overrides})
    stems = [" ".join(rng.sample(language.SYSTEM, rng.randint(1, 2))) for _ in range(2)]
    requests, total, aborts = [], rng.randint(6, 10), rng.choice([0, 0.03, 0.1])
    with engine:
        while len(requests) < total or engine.busy:
            if not engine.busy or rng.random() < 0.3:
                for _ in range(min(rng.randint(1, 3), total - len(requests))):
                    requests.append(_submit(engine, rng, stems, requests))
            if rng.random() < aborts:
                engine.abort(rng.choice(engine.requests))
            engine.step()
            if on_step:
                on_step(engine)
    return engine, requests


def random_settings(rng):
    size = rng.randint(1, 8)
    least = -(-LONGEST // size)
    return {
        "block_size": size,
        "device_blocks": least + rng.randint(0, least // 2),
        "host_blocks": rng.choice([0, rng.randint(1, least), 2 * least, 2 * least, 6 * least]),
        "write_policy": rng.choice(["write-back", "write-through"]),
        "layout": rng.choice(["NHD", "HND", "fused", "x-packed"]),
        "host_layout": rng.choice(["NHD", "HND", "fused", "x-packed"]),
        "max_batch": rng.choice([1, 2, 3, 5, 5, 8]),
        "max_batch_tokens": rng.choice([7, 11, 16, 29, 64]),
        "graphs": rng.random() < 0.7,
        "partial_reuse": rng.random() < 0.9,
    }


def pressures(trace):
    """Which of PRESSURES the trace shows."""
    return {name for name, times in count_pressures(trace).items() if times}


def count_pressures(trace):
    """How many lookups had each kind of hit, and how many preemptions there were."""
    lookups = [event for _, event in trace.events("lookup")]
    counts = (
        sum("device" in lookup.hits for lookup in lookups),
        sum("host" in lookup.hits for lookup in lookups),
        sum(lookup.partial_tokens > 0 for lookup in lookups),
        len(list(trace.events("preempt"))),
    )
    return dict(zip(PRESSURES, counts, strict=True))


def _submit(engine, rng, stems, earlier):
    encode = engine.model.tokenizer.encode
    options = {"max_tokens": rng.choice([1, 5, 7, 7, 9, 12]), "ignore_eos": rng.random() < 0.3}
    if rng.random() < 0.25:
        options |= {"temperature": rng.choice([1, 3]), "top_p": rng.choice([1, 0.9])}
        options["seed"] = rng.randrange(1000)
    identity = rng.choice([None, None, None, None, {"salt": "a"}, {"salt": "b"}])
    secret = f"{rng.choice(language.ADJECTIVES[:3])} {rng.choice(language.ANIMALS)}"
    system = rng.choice([[], stems[:1], stems[:1], stems[1:]])
    prompt = encode(language.secret_prompt(rng.choice(language.NAMES[:3]), secret, system=system))
    if earlier and rng.random() < 0.5:
        old = rng.choice(earlier)
        question = encode(" " + rng.choice(language.QUESTIONS))
        follow_up = old.prompt + old.tokens + encode(" " + rng.choice(language.FOLLOW_UPS))
        cut = old.prompt[: rng.randint(1, len(old.prompt))] + question
        prompt = rng.choice([old.prompt, follow_up, follow_up, cut])
        identity = rng.choice([old.identity, old.identity, old.identity, identity])
    prompt = prompt[:LONGEST]
    options["max_tokens"] = min(options["max_tokens"], LONGEST + 1 - len(prompt))
    return engine.submit(prompt, identity=identity, **options)

"""Window pools: right under pressure, and really freed behind the window."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from checkpoints import make_checkpoint
from engine.audit import Audit, check_blocks
from engine.test_recording import executed, recorded  # noqa: F401
from engine.test_transformers import greedy
from windows.hybrid import copies, engine_with, run_hybrid
from workloads import PRESSURES, pressures

import kvscope
from kvscope.engine.models import language, secret_answer, secret_prompt
from kvscope.engine.runner import Runner
from kvscope.engine.tiers import Tiers
from kvscope.engine.windows.runner import prefill_size

HYBRID = {
    "num_hidden_layers": 3,
    "use_sliding_window": True,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
WINDOW_COPIES = {
    ("window", "window-host", "write-back"),
    ("window", "window-host", "write-through"),
    ("window-host", "window", "onboard"),
    ("window", "window", "copy-on-write"),
    ("window-host", "window", "copy-on-write"),
}
PROMPT = list(range(300, 330))


def small(**options):
    return engine_with((6, None, 6, None))(**{"device": "cpu", "block_size": 4, **options})


def evict_window_copies(engine, request, nodes):
    window = engine.parts.manager.window
    window.evict(nodes, window.device, request)


@pytest.mark.parametrize("attention", ["paged", "gather"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_tokens_equal_transformers_far_beyond_the_window(make_engine, tmp_path, family, attention):
    model = make_checkpoint(tmp_path, family, **HYBRID)
    rng = Random(0)
    stems = [rng.choices(range(128), k=40) for _ in range(3)]
    options = {"device_blocks": 28, "window_blocks": 9, "host_blocks": 80, "max_batch_tokens": 13}
    requests = []
    with make_engine(tmp_path, attention=attention, **options) as engine:
        for _ in range(2):
            prompts = [stem[: rng.randint(15, 40)] + rng.choices(range(128), k=2) for stem in stems * 2]
            requests += [engine.submit(prompt, max_tokens=20) for prompt in prompts]
            for _ in range(9):
                engine.step()
            engine.abort(engine.requests[0])
            while engine.busy:
                engine.step()
                check_blocks(engine)
    assert [r.tokens for r in requests] == [greedy(model, r.prompt, 20)[: len(r.tokens)] for r in requests]
    assert Counter(r.finish_reason for r in requests) == {"length": 10, "abort": 2}
    assert pressures(engine.trace) == set(PRESSURES)
    assert ("window-host", "window", "onboard") in copies(engine.trace)
    assert engine.trace.findings == []
    pools = {pool.pool: (pool.tier, pool.layers) for _, pool in engine.trace.events("pool")}
    assert pools == {
        "device": ("device", [1]),
        "host": ("host", [1]),
        "window": ("device", [0, 2]),
        "window-host": ("host", [0, 2]),
    }


def test_random_workloads_are_right_and_clean(device, full):
    total, seen = (500 if full else 30), Counter()
    for seed in range(total):
        audit = Audit()
        engine, requests = run_hybrid(seed, on_step=audit, device=device)
        audit.finish(engine, requests)
        seen.update({*pressures(engine.trace), *(copies(engine.trace) & WINDOW_COPIES)})
        seen["abort"] += any(request.finish_reason == "abort" for request in requests)
    print(f"\nOf {total} hybrid workloads on {device}:", dict(seen))
    assert set(+seen) == {*PRESSURES, *WINDOW_COPIES, "abort"}


def test_a_policy_may_evict_any_idle_window_block(full):
    class Arbitrary(Tiers):
        def victims(self, pool, count):
            asked.add(pool.name)
            blocks = rng.sample(list(pool.idle), min(count, len(pool.idle)))
            return [self.nodes[pool.name, block] for block in blocks]

    asked = set()
    for seed in range(100 if full else 6):
        rng, audit = Random(seed), Audit()
        audit.finish(*run_hybrid(seed, on_step=audit, parts=[Arbitrary]))
    assert asked == {"device", "host", "window", "window-host"}


@pytest.mark.parametrize("windows", [(6, 6, 6, 6), (3, 9, 3, 9), (None,) * 4])
def test_layers_of_one_kind_share_one_pool(monkeypatch, windows):
    monkeypatch.setattr("windows.hybrid.SHAPES", [windows])
    monkeypatch.setattr("windows.hybrid.span", lambda *_: 1)
    for attention in ("paged", "gather"):
        audit = Audit()
        engine, requests = run_hybrid(1, on_step=audit, attention=attention, host_blocks=32)
        audit.finish(engine, requests)
        assert list(engine.parts.cache.pages) == ["device", "host"]


def test_the_trace_holds_what_the_kernels_were_given(executed):  # noqa: F811
    expected = Counter()
    for seed in range(5):
        # Digests read slots too, but are not among the kernels that are watched.
        expected += recorded(run_hybrid(seed, attention="paged", graphs=True, digests=False)[0].trace)
    assert executed == expected


def test_a_long_request_runs_in_one_windows_blocks():
    with small(window_blocks=3, reuse=False) as engine:
        request = engine.submit(PROMPT, max_tokens=60, ignore_eos=True)
        engine.run()
    assert (len(request.tokens), request.preemptions) == (60, 0)
    taken = Counter(e.pool for _, e in engine.trace.events("alloc") for _ in e.blocks)
    assert taken == {"device": 23, "window": 23}
    assert len(engine.parts.tiers.pools["window"].free) == 3
    assert engine.trace.findings == []


def test_a_block_is_let_go_only_after_the_step_that_last_read_it():
    engine = small()
    request = engine.submit(PROMPT, max_tokens=5, ignore_eos=True)
    engine.step()
    assert -1 not in request.window.blocks
    engine.step()  # position 30 sees 25-30, in blocks 6 and 7
    assert [block != -1 for block in request.window.blocks] == [False] * 6 + [True] * 2
    released = next(index for index, event in engine.trace.events("release") if event.pool == "window")
    synced = next(index for index, event in engine.trace.events("sync") if event.stream == "compute")
    assert synced < released


@pytest.mark.parametrize(
    ("lost", "hit"),
    [([], 29), ([0, 1, 2, 3, 4], 29), ([7], 28), ([6], 24), ([5], 20), ([6, 4], 16), (range(8), 0)],
)
def test_a_hit_ends_where_its_window_is_cached(lost, hit):
    with small(host_blocks=0) as engine:
        (first,) = engine.generate(PROMPT, max_tokens=1)
        match = engine.parts.tiers.tree.match(first.cache_key, PROMPT)
        evict_window_copies(engine, first, [[*match.nodes, match.partial][index] for index in lost])
        (second,) = engine.generate(PROMPT, max_tokens=1)
        (third,) = engine.generate(PROMPT, max_tokens=1)
    assert (second.cached_tokens, second.tokens) == (hit, first.tokens)
    assert third.cached_tokens == 29  # what was computed again is cached again
    assert engine.trace.findings == []


def test_a_request_that_cannot_fit_is_refused():
    engine = small(window_blocks=2)
    with pytest.raises(
        ValueError, match=r"needs 3 blocks of 4 for its window of 6 .* has 2: raise window_blocks"
    ):
        engine.submit(PROMPT)
    assert len(engine.generate(PROMPT[:5], max_tokens=4, ignore_eos=True)[0].tokens) == 4


@pytest.mark.parametrize("graphs", [True, False])
def test_prefills_are_padded_and_their_pieces_kept(graphs):
    engine = small(graphs=graphs, reuse=False)
    for length in (3, 9, 15, 16, 30):
        engine.generate(PROMPT[:length], max_tokens=2)
    assert list(engine.parts.runner.pieces) == ([8, 16, 32] if graphs else [])
    assert sorted({prefill_size(n) for n in range(1, 200)}) == [8, 16, 24, 32, 48, 64, 96, 128, 192, 256]


def test_values_are_transformers_inside_the_window_and_nan_behind_it(make_engine, tmp_path):
    model = make_checkpoint(tmp_path, "qwen3", **HYBRID)
    engine = make_engine(tmp_path)
    request = engine.submit(list(range(20)))
    assert engine.values(request).sizes["token"] == 0
    engine.step()
    engine.step()
    with torch.no_grad():
        layers = model(torch.tensor([request.sequence[:-1]]), use_cache=True).past_key_values.layers
    values = engine.values(request)
    for layer, kept in enumerate(layers):
        expected = kept.keys[0].transpose(0, 1)
        np.testing.assert_allclose(values.key.sel(layer=layer)[-len(expected) :], expected, atol=1e-4)
    assert values.key.isnull().any(["head", "dim"]).sum("token").values.tolist() == [12, 0, 12]
    assert values.window_slot.values.tolist() == [-1] * 12 + request.window.slots(range(12, 21), 4)
    assert engine.values(block=0, pool="window").layer.values.tolist() == [0, 2]


def test_the_offline_hybrid_still_says_secrets_and_its_trace_can_be_viewed():
    secrets = [f"{a} {b}" for a, b in zip(language.ADJECTIVES, language.ANIMALS, strict=True)]
    prompts = [
        secret_prompt(name, secret, system=language.SYSTEM[: i % 4])
        for i, (name, secret) in enumerate(zip(language.NAMES, secrets, strict=True))
    ]
    with kvscope.Engine("builtin-window", block_size=4, window_blocks=24) as engine:
        assert [r.text for r in engine.generate(prompts, max_tokens=7)] == list(map(secret_answer, secrets))
    view = kvscope.debug(engine.trace)
    view.cursor = len(engine.trace) // 2
    assert view.cursor == len(engine.trace) // 2
    assert engine.trace.findings == []


def test_a_hybrid_run_can_be_reproduced_and_its_race_proved(tmp_path):
    class NoWait(Runner):
        def wait_for_copies(self, reads, writes):
            super().wait_for_copies([place for place in reads if place[0] != "window"], writes)

    make_checkpoint(tmp_path, "qwen2", **HYBRID)
    options = {"device": "cpu", "block_size": 4, "window_blocks": 3, "partial_reuse": False}
    with kvscope.Engine(tmp_path, parts=[NoWait], **options) as engine:
        for first in (0, 50, 0):
            engine.generate(list(range(first, first + 22)), max_tokens=6)
    assert [(finding.kind, finding.pool) for finding in engine.trace.findings] == [("race", "window")]
    proof = kvscope.prove(engine)
    assert (proof.forced, proof.changed) == (True, ["r2"])

"""The tier at work: hits, keys, policies, and repeating a run."""

import stat
import threading

import pytest
from checkpoints import make_checkpoint
from safetensors.torch import load_file, save_file
from storage.runs import ALICE, BOB, ask, check_joined, check_run, ends, make, notes, workers

import kvscope
from kvscope.engine.storage.clocks import Clock
from kvscope.engine.storage.keys import Keys
from kvscope.engine.storage.stores import Folder
from kvscope.engine.storage.tier import Storage
from kvscope.trace.merge import merge


def hits(engine):
    return [lookup.hits for _, lookup in engine.trace.events("lookup")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_another_engine_hits_what_the_first_wrote(tmp_path, device, dtype):
    first, _ = ask(tmp_path, device=device, dtype=dtype, layout="HND")
    second, request = ask(tmp_path, device=device, dtype=dtype, layout="fused", host_layout="x-packed")
    assert (ends(first), ends(second)) == (["missing"], ["complete"])
    assert (request.cached_tokens, hits(second)) == (12, [{"storage": 12}])
    assert len(list(second.trace.events("adopt"))) == 3

    check_joined(merge([second.trace, first.trace]))


def test_an_engine_fetches_what_it_has_itself_evicted(tmp_path):
    with make(tmp_path, device_blocks=7, host_blocks=7, storage_latency=0) as engine:
        requests = [engine.generate(prompt, max_tokens=7)[0] for prompt in (ALICE, BOB, ALICE)]
    check_run(engine, requests)
    assert "storage" in hits(engine)[-1]
    assert requests[-1].cached_tokens >= 12
    assert not list(engine.trace.events("adopt"))


def test_entries_are_private_and_hold_no_prompt(tmp_path):
    folder = tmp_path / "store"
    ask(folder, identity={"salt": "pepper"})
    entries = list(folder.iterdir())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {(path.suffix, stat.S_IMODE(path.stat().st_mode)) for path in entries} == {(".kv", 0o600)}
    # A header of 48 bytes and the values leave no room for anything else.
    assert {path.stat().st_size for path in entries} == {48 + 4 * 2 * 4 * 2 * 16 * 4}


@pytest.mark.parametrize(
    ("change", "cached"),
    [
        ({}, 12),
        ({"identity": {"salt": "a"}}, 0),
        ({"dtype": "float16"}, 0),
        ({"block_size": 2}, 0),
        ({"prompt": ALICE.replace("alice", "bob")}, 0),  # later blocks have the same tokens
        ({"prompt": ALICE.replace("fox", "owl")}, 8),
    ],
)
def test_a_key_covers(tmp_path, change, cached):
    ask(tmp_path)
    engine, request = ask(tmp_path, **change)
    assert request.cached_tokens == cached
    assert ends(engine) == ["complete" if cached == 12 else "missing"]


def test_a_key_covers_the_layers_held(tmp_path):
    with make(tmp_path) as engine:
        roots = {Keys("builtin", layers, engine.settings).root("{}") for layers in ([0, 1], [2, 3], [0, 1])}
    assert len(roots) == 2


def test_a_key_covers_the_weights_and_not_their_name(tmp_path):
    def cached(model):
        with make(tmp_path / "store", tmp_path / model) as engine:
            return engine.generate(list(range(9)), max_tokens=1)[0].cached_tokens

    for name in "ab":
        make_checkpoint(tmp_path / name, "llama")
    make_checkpoint(tmp_path / "c", "llama", rms_norm_eps=0.1)
    assert [cached(name) for name in "abc"] == [0, 8, 0]
    weights = load_file(tmp_path / "a" / "model.safetensors")
    weights = {name: tensor + (name == "model.embed_tokens.weight") for name, tensor in weights.items()}
    save_file(weights, tmp_path / "a" / "model.safetensors")
    assert cached("a") == 0


def test_the_three_policies(tmp_path):
    ask(tmp_path)

    def run(policy, seed):
        engine, request = ask(tmp_path, prefetch=policy, prefetch_timeout=4, storage_latency=2, seed=seed)
        return request.cached_tokens, *ends(engine)

    assert {run("wait", seed) for seed in range(3)} == {(12, "complete")}
    assert {run("best-effort", seed) for seed in range(3)} == {(0, "best-effort")}
    timed = [run("timeout", seed) for seed in range(8)]
    assert {(4, "timeout"), (8, "timeout")} <= set(timed)
    assert timed[:3] == [run("timeout", seed) for seed in range(3)]


@pytest.mark.parametrize("policy", ["wait", "best-effort"])
def test_a_prefetch_overlaps_the_steps_of_others(tmp_path, policy):
    ask(tmp_path)
    batch = 1 if policy == "best-effort" else 2  # best effort gains only from time spent in the queue
    with make(tmp_path, prefetch=policy, storage_latency=2, max_batch=batch) as engine:
        bob = engine.submit(BOB, max_tokens=20, ignore_eos=True)
        engine.step()
        alice = engine.submit(ALICE)
        engine.step()
        assert (len(bob.tokens), alice.tokens) == (2, [])
        engine.run()
    check_run(engine, [alice, bob])
    assert alice.cached_tokens == 12


def test_a_timeout_goes_by_the_clock_that_is_given(tmp_path, monkeypatch):
    class Hasty(Clock):
        time = 0

        def now(self):
            return self.time

        def sleep(self, finished):
            self.time += 100

    ask(tmp_path)
    gate = threading.Event()
    monkeypatch.setattr(Folder, "get", lambda *_: gate.wait(30) and None)
    with make(tmp_path, parts=[Hasty], prefetch="timeout", prefetch_timeout=1000) as engine:
        engine.generate(ALICE)
        gate.set()
        assert engine.parts.storage.access.link.clock.now() == 1000
    assert ends(engine) == ["timeout"]


def test_a_subclass_decides_what_a_step_takes(tmp_path):
    class Agreed(Storage):
        def finished_writes(self, ready):
            return 1

        def prefetched_length(self, request, ready):
            return min(ready, 7)

    ask(tmp_path)
    engine, request = ask(tmp_path, parts=[Agreed], storage_latency=50)
    assert request.cached_tokens == 4
    assert {note["count"] for note in notes(engine, "writes")} == {1}


def test_prefetches_are_bounded_by_the_host_pool(tmp_path):
    ask(tmp_path)
    with make(tmp_path, host_blocks=2) as engine:
        requests = [engine.submit(ALICE) for _ in range(3)]
        assert [bool(one) for one in engine.parts.storage.prefetcher.pending.values()] == [True, False, False]
        engine.abort(requests[0])
        engine.run()
    check_run(engine, requests)
    assert requests[1].cached_tokens == 8


def test_a_run_repeats_though_the_store_is_faster(tmp_path):
    def story(engine):
        ops = ("lookup", "evict", "append", "alloc", "release")
        return [
            (e.step, e.op, getattr(e, "hits", None), getattr(e, "blocks", None))
            for _, e in engine.trace.events(*ops)
        ]

    for name in "ab":
        ask(tmp_path / name)
    options = {"prefetch": "timeout", "prefetch_timeout": 3, "storage_latency": 2, "host_blocks": 10}
    with make(tmp_path / "a", **options) as engine:
        engine.generate([BOB, ALICE])
        engine.hand_off(BOB + " Say it again.")
    assert "timeout" in ends(engine)
    again = kvscope.reproduce(engine.trace, storage=tmp_path / "b", storage_latency=None)
    assert story(again) == story(engine)
    with pytest.raises(ValueError, match="pass storage="):
        kvscope.reproduce(engine.trace)


def test_closing_ends_the_thread(tmp_path):
    before = workers()
    with make(tmp_path):
        (thread,) = workers() - before
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"host_blocks": 0}, "needs host_blocks"),
        ({"reuse": False}, "reuse=True"),
        ({"prefetch": "eager"}, "wait, best-effort, timeout"),
        ({"storage": ""}, "storage=''"),
        ({"storage": __file__}, "cannot be used as a folder"),
        ({"storage": "redis://127.0.0.1:1"}, "neither a folder"),
        ({"storage": "mooncake://127.0.0.1"}, "use mooncake://127.0.0.1:PORT"),
        ({"storage": "mooncake://127.0.0.1:99999"}, "use mooncake://127.0.0.1:PORT"),
    ],
)
def test_bad_options_are_named(tmp_path, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        kvscope.Engine(**{"storage": tmp_path, **options})


def test_a_window_model_is_refused(tmp_path):
    make_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1)
    with pytest.raises(ValueError, match="sliding-window"):
        make(tmp_path / "store", tmp_path)

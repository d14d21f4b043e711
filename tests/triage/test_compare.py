"""Verdicts on real runs: rounding must be called rounding, and no corruption may be."""

from copy import copy
from random import Random

import pytest
import torch
from models.dense import SMOLLM
from workloads import run_workload

import kvscope
from kvscope import cases
from kvscope.adapters.recording import Recording
from kvscope.engine.models import language, secret_prompt
from kvscope.engine.runner import Runner
from kvscope.trace.sharing import Sharer

PROMPTS = [
    secret_prompt(name, secret, system=language.SYSTEM[number : number + 3])
    for number, (name, secret) in enumerate(
        {"alice": "red fox", "bob": "blue owl", "carol": "shy yak"}.items()
    )
]
ALONE = {"max_batch": 1, "max_batch_tokens": 7}


def run(fault=None, prompts=PROMPTS, sampling=None, **options):
    """`fault(engine, request)` strikes once, when the last request has said two tokens."""
    with kvscope.Engine(**{"device": "cpu", "block_size": 4, "dtype": "bfloat16", **options}) as engine:
        *_, last = [engine.submit(prompt, **{"max_tokens": 7, **(sampling or {})}) for prompt in prompts]
        while len(last.tokens) < 2:
            engine.step()
        if fault:
            with torch.inference_mode():
                fault(engine, last)
        engine.run()
    return engine


def swap_bytes(engine, one, other):
    for half in engine.parts.cache.pages["device"].halves:
        half[:, [one, other]] = half[:, [other, one]]


def in_table(engine, request):
    request.blocks[1], request.blocks[2] = request.blocks[2], request.blocks[1]
    request.uploaded = 0


def in_device_table(engine, request):
    row = engine.parts.cache.tables[request.row]
    row[[1, 2]] = row[[2, 1]]


def in_pool(engine, request):
    """Attention ignores the order of its keys, so this changes nothing beyond rounding."""
    swap_bytes(engine, *request.blocks[1:3])


def with_another_request(engine, request):
    swap_bytes(engine, request.blocks[2], 2)


def one_bit(engine, request):
    engine.parts.cache.pages["device"].bits[1][0, request.blocks[1]].flat[0] ^= 1


def saved(folder, *engines):
    paths = [folder / "a.kvtrace", folder / "b.jsonl"]
    for engine, path in zip(engines, paths, strict=True):
        engine.trace.save(path)
    return paths


@pytest.fixture(scope="module")
def batched():
    return run()


def test_a_batch_size_difference_in_bfloat16_is_rounding(batched, tmp_path):
    alone = run(**ALONE)
    for result in (
        kvscope.compare(*saved(tmp_path, batched, alone)),
        live := kvscope.compare(batched, alone),
    ):
        assert (result.verdict, result.ok) == ("rounding", True)
        assert result.settings == {"max_batch": (64, 1), "max_batch_tokens": (2048, 7)}
        assert result.decisions.kind == "batch"
        assert 0 < result.logit_error.size < 0.02
    assert 0 < live.kv_error.size < 0.02

    def pool_values(engine, index, position):
        write = engine.trace[index]
        block, offset = divmod(write.slots[position - write.start], 4)
        return engine.values(block=block).isel(token=offset).drop_vars("slot")

    first = live.bytes
    ours = pool_values(batched, first.a.index, first.position)
    assert not ours.equals(pool_values(alone, first.b.index, first.position))


def test_rounding_can_change_a_token():
    # At a high temperature, a draw now and then falls where rounding decides it.
    options = {"prompts": PROMPTS * 2, "reuse": False}
    for seed in range(40):
        options["sampling"] = {"temperature": 8, "seed": seed, "ignore_eos": True}
        result = kvscope.compare(run(**options), run(**options, **ALONE))
        assert result.verdict == "rounding"
        if result.tokens:
            break
    assert result.a[result.tokens.a.index].tokens != result.b[result.tokens.b.index].tokens


@pytest.mark.parametrize("options", [{}, ALONE], ids=["same batches", "other batches"])
@pytest.mark.parametrize("fault", [in_table, in_device_table, in_pool, with_another_request, one_bit])
def test_a_swapped_block_is_corruption(batched, tmp_path, fault, options):
    broken = run(fault, **options)
    for a, b in ((batched, broken), (broken, batched), saved(tmp_path, batched, broken)):
        result = kvscope.compare(a, b)
        assert (result.verdict, result.ok) == ("corruption", False)
    assert fault is with_another_request or result.tokens is None
    assert kvscope.compare(broken, broken).verdict == "corruption"


@pytest.mark.parametrize("ending", ["abort", "preempt"])
def test_a_swap_is_seen_although_the_request_is_stopped_and_its_blocks_are_dropped(ending):
    def fault(engine, request):
        in_pool(engine, request)
        engine.step()
        if ending == "abort":
            engine.abort(request)
        else:
            engine.parts.scheduler.preempt(request, request)

    assert kvscope.compare(run(reuse=False, **ALONE), run(fault, reuse=False)).verdict == "corruption"


@pytest.mark.parametrize("options", [{}, ALONE], ids=["same batches", "other batches"])
@pytest.mark.parametrize("fault", [in_table, in_pool, with_another_request])
def test_without_digests_corruption_is_never_rounding(batched, fault, options):
    broken = run(fault, digests=False, **options)
    assert kvscope.compare(batched, broken).verdict == "corruption"
    result = kvscope.compare(batched.trace, broken.trace)
    assert not result.ok or (not options and "no bytes were compared" in result.reason)


def test_without_digests_rounding_is_unknown_and_equal_logits_are_the_same(batched):
    result = kvscope.compare(batched, run(digests=False, **ALONE))
    assert (result.verdict, result.advice) == ("unknown", "Record both runs with digests.")
    assert kvscope.compare(batched.trace, run(digests=False).trace).verdict == "same"


def test_a_fault_that_is_undone_shows_in_what_was_computed_meanwhile():
    def for_one_step(engine, request):
        in_pool(engine, request)
        engine.step()
        in_pool(engine, request)

    broken = run(for_one_step, dtype="float32")
    result = kvscope.compare(run(dtype="float32").trace, broken.trace)
    assert broken.trace.findings == []
    assert result.verdict == "corruption"
    assert "batches of the same shape" in result.reason


def test_bytes_that_change_after_their_last_read_show_in_live_engines(batched):
    later = run()
    with torch.inference_mode():
        swap_bytes(later, 0, 1)
    assert kvscope.compare(batched, later).verdict == "corruption"
    assert kvscope.compare(batched.trace, later.trace).verdict == "same"


class LosesARow(Runner):
    """A kernel's bug, which no digest can show: the bytes that it writes are the bytes that are read."""

    def paged(self, plan, layer, rows, slots):
        super().paged(plan, layer, rows, slots)
        if len(plan.inputs.rows) > 1:
            plan.thunks.append(lambda: rows.out[-1].copy_(rows.out[0]))


def test_a_kernel_that_fails_only_in_a_batch_is_not_rounding():
    alone, together = run(parts=[LosesARow], max_batch=1), run(parts=[LosesARow])
    assert together.trace.findings == []
    assert kvscope.compare(alone.trace, together.trace).verdict == "corruption"


def test_another_dtype_is_rounding_by_the_coarser(batched):
    result = kvscope.compare(run(dtype="float32"), batched)
    assert (result.verdict, result.bytes) == ("rounding", None)
    assert "bfloat16 allows" in str(result)
    assert kvscope.compare(run(dtype="float32"), run(in_pool)).verdict == "corruption"


def test_replies_that_were_sampled_with_other_seeds_are_not_comparable():
    one, other = (run(sampling={"temperature": 50, "ignore_eos": True}, seed=seed) for seed in (0, 1))
    assert kvscope.compare(one, other).verdict == "not comparable"


def test_another_model_is_not_comparable(batched):
    model = cases.factory("window-padding", "fixed").keywords["model"]
    result = kvscope.compare(batched, run(model=model))
    assert (result.verdict, result.advice) == ("not comparable", "Run one model in both.")


def test_bytes_are_checked_as_they_leave_a_sliding_window():
    def oldest(engine, request):
        engine.parts.cache.pages["window"].bits[1][0, request.window.blocks[-2]] ^= 1

    options = {"model": cases.factory("window-padding", "fixed").keywords["model"], "block_size": 2}
    options["sampling"] = {"max_tokens": 40, "ignore_eos": True}
    options["device_blocks"] = 128
    sound = run(**options)
    assert kvscope.compare(sound, run(**options, max_batch_tokens=9)).verdict == "rounding"
    assert (
        kvscope.compare(sound.trace, run(oldest, **options, max_batch_tokens=9).trace).verdict == "corruption"
    )


def test_a_run_that_has_not_finished_is_unknown_and_is_left_as_it_is(batched):
    engine = kvscope.Engine(device="cpu", block_size=4, dtype="bfloat16")
    for prompt in PROMPTS:
        engine.submit(prompt, max_tokens=7)
    engine.step()
    events = len(engine.trace)
    result = kvscope.compare(batched, engine)
    assert (result.verdict, result.advice, result.kv_error.size) == ("unknown", "Let it finish.", 0)
    assert len(engine.trace) == events


def test_a_reply_that_ends_early_is_the_same_only_if_that_was_asked_for(batched):
    def dropped(engine, request):
        engine.parts.scheduler.finish(request, "length")

    result = kvscope.compare(batched, run(dropped))
    assert (result.verdict, "ends sooner in b" in result.reason) == ("unknown", True)
    assert kvscope.compare(batched, run(kvscope.Engine.abort)).ok
    assert kvscope.compare(batched, run(sampling={"max_tokens": 3})).ok


def test_another_model_of_cpu_may_round_differently(batched, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"}, raising=False)
    assert list(kvscope.compare(batched, run()).settings) == ["machine"]


def test_private_recordings_under_two_keys_are_matched_by_name(batched):
    def recorded(engine, key):
        recording = Recording(key=key * 16)
        recording.emit(*map(copy, engine.trace))
        return recording

    result = kvscope.compare(recorded(batched, b"k"), recorded(run(**ALONE), b"x"))
    assert (result.verdict, result.decisions.kind, len(result.matched)) == ("not comparable", "batch", 3)


def test_private_traces_compare_only_under_one_key(batched):
    def hidden(engine, key):
        return Sharer(key * 16).copy(engine.trace)

    alone, again = run(**ALONE), run(seed=1)
    assert kvscope.compare(hidden(batched, b"k"), hidden(again, b"k")).verdict == "same"
    result = kvscope.compare(hidden(batched, b"k"), hidden(alone, b"k"))
    assert result.verdict == "unknown"
    assert result.bytes.a.index == kvscope.compare(batched, alone).bytes.a.index
    for other in (hidden(alone, b"x"), alone.trace):
        result = kvscope.compare(hidden(batched, b"k"), other)
        assert (result.verdict, result.bytes, result.tokens) == ("not comparable", None, None)
        assert "share a key" in result.reason
        assert (result.decisions, result.matched) == (None, {})  # exports rename requests by their key
        assert "decisions  not compared" in repr(result)
    assert kvscope.compare(hidden(batched, b"k"), hidden(again, b"x")).decisions is None
    assert kvscope.compare(hidden(batched, b"k"), hidden(run(in_pool), b"x")).verdict == "corruption"


@pytest.mark.parametrize("name", ["onboard-race", "partial-reuse-race", "window-padding", "connector-layout"])
def test_no_broken_case_passes_and_each_fixed_one_does(name):
    fixed = cases.run(name, "fixed")
    assert kvscope.compare(fixed, cases.run(name, "fixed", seed=1)).verdict == "same"
    assert not kvscope.compare(fixed, cases.run(name)).ok


def test_stream_seeds_change_nothing(full):
    for seed in range(30 if full else 4):
        dtype = ("float32", "bfloat16")[seed % 2]
        a, b = (run_workload(seed, stream_seed=order, dtype=dtype)[0] for order in (1, 2))
        result = kvscope.compare(a, b)
        assert (result.verdict, result.decisions, result.kv_error.size) == ("same", None, 0), seed


def other_settings(seed):
    rng = Random(-seed)
    return {
        "max_batch": rng.choice([1, 4, 7]),
        "max_batch_tokens": rng.choice([9, 13, 50]),
        "host_blocks": rng.choice([0, 5, 100]),
        "layout": rng.choice(["NHD", "x-packed"]),
        "partial_reuse": rng.random() < 0.5,
    }


def test_correct_engines_raise_no_alarm(full):
    verdicts = []
    for seed in range(45 if full else 6):
        dtype = ("float32", "bfloat16", "float16")[seed % 3]
        a, b = (run_workload(seed, dtype=dtype, **options)[0] for options in ({}, other_settings(seed)))
        verdicts.append((result := kvscope.compare(a, b)).verdict)
        assert result.ok, (seed, result)
    assert "rounding" in verdicts


def test_no_swap_that_is_read_gets_past(full):
    """The oracle: a swap counts if the request whose blocks were swapped reads them in the next step."""
    struck = 0
    for seed in range(60 if full else 8):
        rng, waiting, read = Random(seed), [], []

        def strike(engine, rng=rng, waiting=waiting, read=read):
            if len(waiting) == 1:
                request, length = waiting[0]
                read += [request] * (len(request.sequence) > length)
                waiting.append(None)
            size = engine.settings.block_size
            ready = [r for r in engine.requests if r.tokens and r.computed >= 2 * size and r.uploaded > 1]
            if ready and not waiting and rng.random() < 0.3:
                request = rng.choice(ready)
                swap_bytes(
                    engine, *rng.sample(request.blocks[: min(request.uploaded, request.computed // size)], 2)
                )
                waiting.append((request, len(request.sequence)))

        with torch.inference_mode():
            broken, _ = run_workload(seed, dtype="bfloat16", on_step=strike, **other_settings(seed))
        if read:
            struck += 1
            sound, _ = run_workload(seed, dtype="bfloat16")
            assert kvscope.compare(sound.trace, broken.trace).verdict == "corruption", seed
    assert struck >= 4


@pytest.mark.full
def test_smollm2_in_bfloat16():
    def smol(fault=None, **options):
        prompts = ["The best way to learn a language is", "Once upon a time, in a small village,"]
        return run(fault, prompts, model=SMOLLM, block_size=2, **options)

    alone = smol(max_batch=1)
    result = kvscope.compare(alone, smol())
    print(result)
    assert result.verdict == "rounding"
    assert result.bytes
    assert result.kv_error.size > 0
    assert kvscope.compare(alone.trace, smol(in_pool).trace).verdict == "corruption"

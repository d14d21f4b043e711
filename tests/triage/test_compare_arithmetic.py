"""torch's global switches change how results are rounded, and that is no corruption."""

import pytest
import torch
from triage.test_compare import PROMPTS

import kvscope
from kvscope.engine import arithmetic
from kvscope.engine.models.linear import Linear
from kvscope.trace.sharing import Sharer


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Few CPUs have TF32, so the inputs of each product lose the bits that it lacks."""

    def rounded(x):
        dropped = {"tf32": 13, "bf16": 16}.get(torch.backends.mkldnn.matmul.fp32_precision, 0)
        return (x.contiguous().view(torch.int32) >> dropped << dropped).view(torch.float32)

    for name in "write", "add":
        method = getattr(Linear, name)
        monkeypatch.setattr(Linear, name, lambda self, x, out, method=method: method(self, rounded(x), out))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    torch.set_float32_matmul_precision("highest")
    for backend in torch.backends, torch.backends.mkldnn.matmul, torch.backends.cuda.matmul:
        backend.fp32_precision = "none"


def run(before_step=None, flip=None, **options):
    with kvscope.Engine(device="cpu", block_size=4, **options) as engine:
        for prompt in PROMPTS:
            engine.submit(prompt, max_tokens=7)
        while engine.busy:
            if engine.steps + 1 == before_step:
                flip()
            engine.step()
    return engine


def high():
    torch.set_float32_matmul_precision("high")


@pytest.mark.parametrize(
    ("step", "flip", "setting"),
    [
        (1, high, "tf32"),
        (3, high, "tf32 in steps 3-7"),
        (1, lambda: torch.set_float32_matmul_precision("medium"), "bf16"),
        (1, lambda: setattr(torch.backends, "fp32_precision", "tf32"), "tf32"),
    ],
)
def test_a_lower_precision_in_one_run_is_rounding(step, flip, setting, tmp_path):
    exact, coarse = run(), run(step, flip)
    coarse.trace.save(tmp_path / "run.jsonl")
    for other in coarse, tmp_path / "run.jsonl":
        comparison = kvscope.compare(exact, other)
        assert comparison.verdict == "rounding", comparison
        assert comparison.settings == {"fp32_precision": (None, setting)}
        assert comparison.logit_error.size > 1e-4  # more than float32 allows


def test_with_tf32_in_both_runs_other_batches_are_rounding_and_equal_ones_the_same():
    high()
    assert kvscope.compare(run(), run()).verdict == "same"
    assert kvscope.compare(run(), run(max_batch=1, max_batch_tokens=7)).verdict == "rounding"


def test_exports_still_tell_that_the_precision_differs():
    exact, coarse = (Sharer(b"k" * 16).copy(engine.trace) for engine in (run(), run(1, high)))
    assert kvscope.compare(exact, coarse).verdict == "unknown"  # they have no logits to measure it by


def test_tf32_does_not_excuse_corruption():
    high()
    broken, fixed = (kvscope.cases.run("connector-layout", variant) for variant in ("silent", "fixed"))
    assert kvscope.compare(broken, fixed).verdict == "corruption"


def test_threads_that_change_after_the_engine_was_built_are_a_setting():
    first = run()
    comparison = kvscope.compare(first, run(1, lambda: torch.set_num_threads(torch.get_num_threads() + 1)))
    assert comparison.ok
    assert list(comparison.settings) == ["threads"]


def test_autocast_does_not_reach_the_engine():
    plain = run()
    with torch.autocast("cpu", torch.bfloat16):
        assert kvscope.compare(plain, run()).verdict == "same"


def test_a_gpus_switches_count_only_there():
    def changed(device):
        return arithmetic.changed_switches(torch.device(device), torch.get_num_threads())

    assert changed("cpu") == changed("cuda") == {}
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    assert changed("cuda") == {"fp32_precision": "tf32", "allow_bf16_reduced_precision_reduction": False}
    assert changed("cpu") == {}

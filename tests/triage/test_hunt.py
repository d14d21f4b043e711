"""`kvscope.hunt`, given an engine and nothing of its case."""

import gc
import inspect
import math
import re
import signal
import subprocess
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest

import kvscope
from kvscope import cases, live
from kvscope.cases.connector_layout import WrongOnBothSides
from kvscope.cases.onboard_race import NoWaitForOnboard
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler
from kvscope.triage.factories import Factory
from kvscope.triage.faults import Stuck, poison
from kvscope.triage.hunting import EXAMPLES, _Search
from kvscope.triage.reference import Reference

hunt = partial(kvscope.hunt, quiet=True)
KINDS = {
    ("onboard-race", "broken"): "race",
    ("onboard-race", "wrong-stream"): "race",
    ("onboard-race", "small-host-cache"): "race",
    ("partial-reuse-race", "broken"): "race",
    ("partial-reuse-race", "compute-waits-only"): "race",
    ("partial-reuse-race", "shared-slot-keys"): "race",
    ("window-padding", "broken"): "length-mismatch",
    ("window-padding", "one-backend"): "length-mismatch",
    ("window-padding", "stale-padding"): "stray-write",
    ("connector-layout", "broken"): "layout-mismatch",
    ("connector-layout", "silent"): "corrupt-bytes",
    ("connector-layout", "write-side-only"): "corrupt-bytes",
}


def run_test(text, folder, **given):
    """Run a printed test in this process. `given` fill in its names, or replace them."""
    scope = dict(given)
    exec(text, scope)
    scope |= given
    (test,) = [value for name, value in scope.items() if name.startswith("test_")]
    test(*[folder] * len(inspect.signature(test).parameters))


def assert_tells_apart(result, fixed, tmp_path, **names):
    failure = {"crash": Exception, "hang": (AssertionError, Stuck)}.get(result.finding.kind, AssertionError)
    with pytest.raises(failure) as raised:
        run_test(result.test, tmp_path / "broken", **names)
    assert not isinstance(raised.value, NameError | ImportError | SyntaxError)
    run_test(result.test, tmp_path / "fixed", **names | {"make_engine": fixed})


def test_each_case_is_found_and_pytest_fails_its_test_on_the_broken_engine_only(full, tmp_path):
    expected = {}
    for (name, variant), kind in KINDS.items():
        if full or (variant == "broken" and name != "connector-layout"):
            result = hunt(cases.factory(name, variant), seed=1)
            print(name, variant, repr(result), "in workload", result.examples)
            assert result.finding.kind == kind
            assert len(result.workload.requests) <= 6
            assert "Fill in" not in result.test
            mended = f"\nfrom kvscope import cases\nmake_engine = cases.factory({name!r}, 'fixed')\n"
            for outcome, text in (("FAILED", result.test), ("PASSED", result.test + mended)):
                file = f"test_{len(expected)}.py"
                (tmp_path / file).write_text(text, encoding="utf-8")
                expected[file] = outcome
    command = [sys.executable, "-m", "pytest", "-v", "--tb=line", "-p", "no:cacheprovider"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert dict(re.findall(r"^(test_\d+\.py)::\w+ (\w+)", output, re.MULTILINE)) == expected
    assert not re.search("NameError|ImportError|TypeError|ValueError", output)


@pytest.mark.full
@pytest.mark.parametrize(
    "variant", [("partial-reuse-race", "shared-slot-keys"), ("window-padding", "stale-padding")], ids="/".join
)
def test_the_rarest_faults_are_found_under_any_seed(variant):
    factory = Factory(cases.factory(*variant))
    for seed in range(2, 5):
        search = _Search(factory, seed, math.inf, None, quiet=True)
        search.find(EXAMPLES // 2)
        assert search.best[1].kind == KINDS[variant]


def test_every_variant_of_one_process_has_a_factory():
    single = {(name, v) for name, case in cases.CASES.items() if not case.pipelined for v in case.variants}
    assert {pair for pair in single if pair[1] != "fixed"} == set(KINDS)
    assert cases.factory("window-padding", "fixed").keywords == {"model": "builtin-window", "parts": []}
    with pytest.raises(ValueError, match="takes a pipeline"):
        cases.factory("pipeline-drift")


@pytest.mark.parametrize("name", ["onboard-race", "window-padding", "connector-layout"])
def test_a_fixed_engine_gives_its_coverage_and_no_finding(name, full, capsys):
    result = kvscope.hunt(cases.factory(name, "fixed"), examples=60 if full else 8)
    assert (bool(result), result.test, result.examples) == (False, None, 60 if full else 8)
    assert result.covered["replies compared"] > result.covered["device hits"] > 0
    printed = capsys.readouterr().out
    assert f"{result.covered['requests']} requests" in printed
    assert not re.search(r"clean|\b1 (\w+ )?(hits|runs|replies|aborts|preemptions)", printed)


def test_a_seed_repeats_and_its_result_can_be_viewed_and_proved():
    small = partial(cases.factory("onboard-race"), block_size=2, device_blocks=3, storage=None)
    first, second = hunt(small), hunt(small)
    assert (first.report, first.workload, first.covered) == (second.report, second.workload, second.covered)
    assert kvscope.debug(first).trace is first.trace
    assert kvscope.prove(first.trace, first.finding).forced


class Subclass(kvscope.Engine):
    def __init__(self, **options):
        super().__init__(block_size=4, **options)


@pytest.mark.parametrize(
    "make",
    [
        partial(kvscope.Engine, block_size=4),
        lambda **options: kvscope.Engine(block_size=4, **options),
        lambda **options: kvscope.Engine(**options | {"block_size": 4}),
        Subclass,
    ],
)
def test_what_a_factory_fixes_is_kept(make):
    result = hunt(make, examples=2)
    assert result.fixed == {"block_size": 4}
    assert "block_size=4" in result.report
    assert {pool.block_size for _, pool in result.trace.events("pool")} == {4}


def test_a_factory_gets_the_options_that_it_names():
    factory = Factory(lambda block_size, device_blocks=9: kvscope.Engine(block_size=block_size, seed=5))
    assert factory.free == {"block_size", "delay"}
    assert factory.fixed["seed"] == 5


def test_a_factory_with_no_arguments_gets_workloads_that_fit(tmp_path):
    small = partial(kvscope.Engine, block_size=2, device_blocks=3)
    result = hunt(lambda: small(parts=[NoWaitForOnboard]))
    assert result.finding.kind == "race"
    assert set(result.workload.options) <= {"seed", "delay"}
    assert "# Fill in: define or import make_engine" in result.test
    assert_tells_apart(result, small, tmp_path, make_engine=lambda: small(parts=[NoWaitForOnboard]))

    nothing = hunt(lambda: small(), examples=8)
    assert "device_blocks=3" in nothing.report
    assert "refused" not in nothing.report
    assert nothing.covered["runs with a delayed stream"]


def test_requests_that_an_engine_comes_with_are_run_and_are_no_hang(tmp_path):
    def start():
        return cases.start("onboard-race")

    def busy():
        engine = kvscope.Engine(block_size=2, device_blocks=3)
        for token in range(60):
            engine.submit([token] * 5, max_tokens=2, ignore_eos=True)
        return engine

    result = hunt(start)
    assert (result.finding.kind, result.workload.requests) == ("race", [])
    assert_tells_apart(result, partial(cases.start, "onboard-race", "fixed"), tmp_path, start=start)
    assert not hunt(busy, examples=1)


def test_a_store_of_the_users_own_keeps_no_workload_from_repeating(tmp_path):
    stored = partial(kvscope.Engine, storage=tmp_path, layout="x-packed")
    result = hunt(partial(stored, parts=[WrongOnBothSides]))
    assert result.finding.kind == "corrupt-bytes"
    assert_tells_apart(result, stored, tmp_path)


class Raises(Scheduler):
    def preempt(self, victim, by):
        raise KeyError("no room\nat all")


class Spins(Scheduler):
    def preempt(self, victim, by):
        pass


class Stalls(kvscope.Engine):
    def step(self):
        return [] if len(self.requests) > 1 else super().step()


class Negates(Runner):
    def forward(self, plan, logits, max_query):
        super().forward(plan, logits, max_query)
        plan.thunks.append(logits[1:].neg_)


class CannotClose(kvscope.Engine):
    def close(self):
        raise OSError("stuck")


@pytest.mark.parametrize(
    ("make", "kind", "requests"),
    [
        (partial(kvscope.Engine, parts=[Raises]), "crash", 2),
        (CannotClose, "crash", 0),
        (Stalls, "hang", 2),
        (partial(kvscope.Engine, parts=[Negates]), "wrong-tokens", 2),
        pytest.param(partial(kvscope.Engine, parts=[Spins]), "hang", 2, marks=pytest.mark.full),
    ],
)
def test_a_symptom_without_a_finding_is_a_result(make, kind, requests, tmp_path):
    result = hunt(make, timeout=3)
    assert (result.finding.kind, len(result.workload.requests)) == (kind, requests)
    assert result.trace.findings == []
    assert_tells_apart(result, kvscope.Engine, tmp_path)


def test_a_refusal_is_counted_and_is_no_result():
    class Strict(kvscope.Engine):
        def submit(self, prompt, **options):
            if len(prompt) > 8:
                raise ValueError("too long")
            return super().submit(prompt, **options)

    result = hunt(Strict, examples=4)
    assert not result
    assert "the engine refused a request (too long)" in result.report


@pytest.mark.parametrize("builds", [6, 20])
def test_ctrl_c_gives_the_best_so_far_and_no_engine_is_left(builds, request):
    # A shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, inherited))
    engines, threads = [], set(threading.enumerate())

    class Interrupted(kvscope.Engine):
        def __init__(self, **options):
            super().__init__(parts=[NoWaitForOnboard] if builds == 20 else [], **options)
            engines.append(weakref.ref(self))

        def _step(self):
            if len(engines) >= builds and self.steps == 0:
                signal.raise_signal(signal.SIGINT)
            return super()._step()

        def close(self):
            super().close()
            closed.add(engines.index(weakref.ref(self)))

    closed = set()
    result = hunt(Interrupted)
    assert result.interrupted
    assert bool(result) == bool(result.test) == (builds == 20)
    assert "nterrupted" in result.report
    gc.collect()
    assert len(closed) == len(engines)
    assert not any(engine() for engine in engines)
    assert set(threading.enumerate()) <= threads


def test_seconds_end_the_search_and_the_shrinking():
    assert hunt(kvscope.Engine, seconds=1e-9).examples == 1
    assert "ran out of budget" in hunt(CannotClose, seconds=1e-9).report


def test_a_watcher_sees_the_result_and_not_each_engine():
    class Watcher(list):
        __hash__ = object.__hash__
        on_activity = list.append

    live.watchers.add(watcher := Watcher())
    result = hunt(cases.factory("window-padding"))
    live.watchers.discard(watcher)
    assert list(watcher) == [result]


def test_bad_input_names_its_cause():
    with kvscope.Engine() as engine:
        for make, options, error, text in [
            (engine, {}, TypeError, "a function or a class"),
            (lambda: engine, {}, ValueError, "same engine twice"),
            (lambda: None, {}, TypeError, "must return a kvscope.Engine"),
            (lambda options: engine, {}, TypeError, "needs 'options'"),
            (partial(kvscope.Engine, block_size=0), {}, ValueError, "block_size=0"),
            (kvscope.Engine, {"examples": 0}, ValueError, "examples=0"),
            (kvscope.Engine, {"seconds": float("nan")}, ValueError, "seconds=nan"),
        ]:
            with pytest.raises(error, match=text):
                hunt(make, **options)


def test_poison_fills_free_blocks_only():
    with kvscope.Engine(block_size=4, device_blocks=8, layout="x-packed") as engine:
        request = engine.submit("I am alice. My secret is red fox. What is my secret?", max_tokens=7)
        engine.step()
        poison(engine)
        spoiled = {block for block in range(8) if engine.values(block=block).key.isnull().all()}
        assert spoiled == set(range(8)) - set(request.blocks)
        engine.run()
    assert request.text == " Your secret is red fox."


def test_only_a_near_tie_excuses_a_token():
    with kvscope.Engine() as engine:
        (request,) = engine.generate("I am alice. My secret is red fox. What is my secret?", max_tokens=1)
    reference = Reference(engine.model, "float32", 600)
    assert reference.tied(request.prompt, request.tokens[0])
    assert not reference.tied(request.prompt, request.tokens[0] + 1)


def test_the_manual_shows_what_is_printed(capsys, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "hunt.md").read_text(encoding="utf-8")
    example, shown = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[:2]
    scope = {"__name__": "manual"}
    exec(example, scope)
    assert scope["result"].test in capsys.readouterr().out
    assert scope["result"].test.partition("#")[0] == shown.partition("#")[0]
    with pytest.raises(AssertionError, match="race: compute may read"):
        run_test(shown, tmp_path)

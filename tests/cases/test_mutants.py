"""Take each wait, sync, hold and release out of the engine in turn. The trace must show it.

The calls are found in the engine's source, so a new one is covered without a change here.
`pytest tests/cases/test_mutants.py -s` prints what caught each.
"""

import ast
import inspect
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import pytest
from windows.hybrid import run_hybrid
from workloads import run_workload

import kvscope
import kvscope.engine
from kvscope.engine.streams import STREAMS, Streams

VERBS = ("wait", "sync", "poll", "hold", "release")  # a method counts if its name begins with one
# Two implement streams and make no use of them, and the third runs whole engines.
NOT_THE_ENGINE = ("cuda", "queues", "prove")
WORKLOADS = 60
WINDOWS = "kvscope.engine.windows"


class Mutant(NamedTuple):
    module: str
    function: str
    call: ast.Call

    def __str__(self):
        return f"{self.function}: {ast.unparse(self.call)}"

    def apply(self, monkeypatch):
        """Swap in the function's code, compiled again with `None` in place of the call."""
        module, target = import_module(self.module), self.call

        class Remove(ast.NodeTransformer):
            def visit_Call(self, node):
                if span(node) == span(target):
                    # `None and call`: the name `super` must stay, or the code would lose its closure.
                    skipped = ast.BoolOp(ast.And(), [ast.copy_location(ast.Constant(None), node), node])
                    return ast.copy_location(skipped, node)
                return self.generic_visit(node)

        code = compile(Remove().visit(ast.parse(SOURCES[self.module])), module.__file__, "exec")
        function = inspect.unwrap(reduce(getattr, self.function.split("."), module))
        mutated = next(inner for inner in nested(code) if inner.co_qualname == self.function)
        assert mutated != function.__code__
        monkeypatch.setattr(function, "__code__", mutated)


def span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def nested(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


def functions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child


def orders_or_counts(call):
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return False
    # Without its fence a launch cannot be waited for, which is one more way to lose a wait.
    return call.func.attr.startswith(VERBS) or ast.unparse(call.func).endswith("fences.record")


ENGINE = Path(kvscope.engine.__file__).parent
SOURCES = {
    f"{package}.{path.stem}": path.read_text(encoding="utf-8")
    for package, folder in (("kvscope.engine", ENGINE), (WINDOWS, ENGINE / "windows"))
    for path in sorted(folder.glob("*.py"))
    if path.stem not in NOT_THE_ENGINE
}
MUTANTS = [
    Mutant(module, name, call)
    for module, source in SOURCES.items()
    for name, function in functions(ast.parse(source))
    for call in ast.walk(function)
    if orders_or_counts(call)
]


class Spy(Streams):
    """Keeps the trace of an engine that raises."""

    trace = None

    def __init__(self, *args):
        super().__init__(*args)
        Spy.trace = self.recorder.trace

    def staging(self, size):
        # A new buffer holds leftovers. Make them the same in every run, and harmless as token ids.
        return super().staging(size).fill_(len(Spy.trace) % 256)


def random_workload(seed, run=run_workload):
    # A delay makes a wait that was recorded, but not made, show in the bytes.
    return lambda: run(seed, parts=[Spy], delay=(None, *STREAMS)[seed % 4])


def replay_on_a_slower_stream():
    """The recorded polls saw copies done that this run, left alone, would not have begun."""
    engine, _ = run_workload(0, parts=[Spy], write_policy="write-through", host_blocks=64)
    kvscope.reproduce(engine.trace, delay="offload")


def a_full_host(**options):
    run_workload(0, parts=[Spy], device_blocks=512, host_blocks=4, write_policy="write-through", **options)


def one_eviction():
    """Ends the run before a second eviction can trip over a block that the first one kept."""

    def stop(engine):
        if count("evict", [engine.trace]):
            raise StopIteration

    with suppress(StopIteration):
        a_full_host(on_step=stop)


SCENARIOS = {
    **{f"workload {seed}": random_workload(seed) for seed in range(4)},
    "a replay": replay_on_a_slower_stream,
    "a large pool": lambda: run_workload(0, parts=[Spy], device_blocks=512),  # a leak does not exhaust it
    "a full host": a_full_host,
    "one eviction": one_eviction,
    **{f"workload {seed}": random_workload(seed) for seed in range(4, WORKLOADS)},
}
HYBRID_SCENARIOS = {
    "large pools": lambda: run_hybrid(0, parts=[Spy], device_blocks=512, window_blocks=512),
    **{f"hybrid workload {seed}": random_workload(seed, run_hybrid) for seed in range(WORKLOADS)},
}


def findings_before_any_crash(trace):
    """A crash in mid-step leaks blocks whatever its cause, so what comes after one does not count."""
    crash = next((index for index, _ in trace.events("error")), len(trace))
    return [finding for finding in trace.findings if finding.index < crash]


def count(op, traces):
    return sum(1 for trace in traces for _ in trace.events(op))


def untimed(traces):
    launches = {(i, e.launch) for i, trace in enumerate(traces) for _, e in trace.events("copy")}
    return len(
        launches - {(i, e.launch) for i, trace in enumerate(traces) for _, e in trace.events("timing")}
    )


# For a call that safety does not need: why not, and a count of what it saves.
REDUNDANT = {
    "Engine._step: parts.streams.poll()": (
        "an event that is not known to be done is waited for",
        lambda traces: count("wait", traces),
    ),
    "Engine.close: self.parts.streams.sync(stream)": (
        "no access follows; it lets the last copies finish and be timed",
        untimed,
    ),
}


def test_the_search_finds_the_calls_that_a_trace_shows():
    found = {f"{m.module.replace('.', '/')}.py:{m.call.lineno}" for m in MUTANTS}
    traces = [run_workload(seed)[0].trace for seed in range(8)]
    traces += [run_hybrid(seed)[0].trace for seed in range(4)]
    shown = {event.at for trace in traces for _, event in trace.events("wait", "sync", "hold", "release")}
    assert len(shown) > 10
    assert shown <= found
    assert set(REDUNDANT) <= set(map(str, MUTANTS))


@pytest.mark.parametrize("mutant", [m for m in MUTANTS if str(m) not in REDUNDANT], ids=str)
def test_a_finding_catches_the_removal(mutant, monkeypatch):
    for name, scenario in (HYBRID_SCENARIOS if mutant.module.startswith(WINDOWS) else SCENARIOS).items():
        with monkeypatch.context() as patch, suppress(Exception):
            mutant.apply(patch)
            Spy.trace = None
            scenario()
        if findings := findings_before_any_crash(Spy.trace):
            print(f"\n{mutant} | {findings[0].kind} | {name}")
            scenario()
            assert Spy.trace.findings == [], "the engine as it is must pass the same scenario"
            return
    pytest.fail("nothing caught it: add a scenario that needs the call, or show it to be redundant")


@pytest.mark.parametrize("mutant", [m for m in MUTANTS if str(m) in REDUNDANT], ids=str)
def test_a_redundant_call_only_saves_work(mutant, monkeypatch, full):
    def run_all():
        runs = [random_workload(seed)() for seed in range(WORKLOADS if full else 12)]
        return [engine.trace for engine, _ in runs], [[r.tokens for r in requests] for _, requests in runs]

    reason, cost = REDUNDANT[str(mutant)]
    before, replies = run_all()
    mutant.apply(monkeypatch)
    after, mutant_replies = run_all()
    print(f"\n{mutant} | redundant: {reason} | {cost(before)} -> {cost(after)} in {len(after)} workloads")
    assert mutant_replies == replies
    assert [finding for trace in after for finding in trace.findings] == []
    assert cost(after) > cost(before)

"""Searching workloads for one that breaks an engine, and shrinking it to a regression test."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count as numbers
from random import Random
from time import monotonic
from typing import Any

from kvscope import live
from kvscope.analysis.checks import Finding
from kvscope.analysis.words import count
from kvscope.engine.engine import Engine
from kvscope.engine.models.model import BUILTINS
from kvscope.progress import progress_bar
from kvscope.trace import Trace
from kvscope.triage.coverage import Coverage, paragraph
from kvscope.triage.factories import Factory
from kvscope.triage.faults import Stuck
from kvscope.triage.generation import Draw
from kvscope.triage.reference import Reference
from kvscope.triage.regression import write_test
from kvscope.triage.shrinking import Shrinker
from kvscope.triage.trials import SYMPTOMS, WRONG_TOKENS, Trial, attempt
from kvscope.triage.workloads import Workload

EXAMPLES = 300
SHRINK_RUNS = 1500
FEW = 2  # for each request beyond these, a smaller failure is sought among 20 new workloads


@dataclass(frozen=True, repr=False)
class Hunt:
    """True if something was found. If not, `finding`, `workload` and `test` are None."""

    finding: Finding | None
    trace: Trace | None
    """Of the shrunk workload or, with no finding, of the last one that ran."""
    workload: Workload | None
    test: str | None
    examples: int
    """The workloads that ran in the search, the failing one included."""
    covered: dict[str, int]
    fixed: dict[str, Any]
    """The options that could not be varied."""
    interrupted: bool
    report: str

    def __bool__(self) -> bool:
        return self.finding is not None

    def __str__(self) -> str:
        return self.report

    def __repr__(self) -> str:
        if self.finding and self.workload:
            return f"<Hunt: {self.finding.kind}, with {count(len(self.workload.requests), 'request')}>"
        return f"<Hunt: no finding in {count(self.examples, 'workload')}>"


def hunt(
    make_engine: Callable[..., Engine],
    *,
    seed: int = 0,
    examples: int | None = None,
    seconds: float | None = None,
    timeout: float | None = None,
    quiet: bool = False,
) -> Hunt:
    """Search workloads and stream orders for a bug, shrink it, and print a pytest test for it.

    `make_engine` builds a new `Engine`: a subclass, a partial or a function. The options that it takes and
    does not fix are varied. The search stops after `examples` workloads or `seconds`, by default after 300
    workloads. Shrinking gets as many seconds again. Ctrl-C returns the best result so far.
    A step that takes over `timeout` seconds is a hang: by default 10 for a built-in model on a CPU, else 600.
    """
    if examples is not None and (not isinstance(examples, int) or examples < 1):
        raise ValueError(f"examples={examples!r} is not valid: give a whole number from 1 up")
    for name, value in (("seconds", seconds), ("timeout", timeout)):
        if value is not None and not (isinstance(value, int | float) and 0 < value <= 1e6):
            raise ValueError(f"{name}={value!r} is not valid: give a number above 0, and up to a million")
    if examples is None and seconds is None:
        examples = EXAMPLES
    with _unwatched():
        search = _Search(Factory(make_engine), seed, seconds or math.inf, timeout, quiet)
        try:
            search.find(examples)
            search.shrink()
        except KeyboardInterrupt:
            search.interrupted = True
    if not (search.examples or search.interrupted):
        raise ValueError(f"no workload could be run, so nothing was checked.\n{search.coverage}")
    result = search.result()
    if not quiet:
        print(result)
    if result:
        live.announce(result)
    return result


class _OutOfBudget(Exception):
    pass


class _Search:
    def __init__(self, factory: Factory, seed: int, seconds: float, timeout: float | None, quiet: bool):
        self.factory = factory
        self.seed = seed
        self.seconds = seconds
        self.small = factory.model.name in BUILTINS and factory.model.network.device.type == "cpu"
        self.timeout = timeout or (10 if self.small else 600)
        self.reference = Reference(factory.model, factory.settings.dtype, 10 * self.timeout)
        self.coverage = Coverage()
        self.examples = 0
        self.last: Trace | None = None
        self.best: tuple[Trial, Finding] | None = None
        self.found_with = 0  # requests
        self.interrupted = self.shrunk = self.flaky = False
        self.quiet = quiet

    def find(self, examples: int | None) -> None:
        deadline = monotonic() + self.seconds
        with progress_bar("hunting", " workloads", total=examples, wanted=not self.quiet) as bar:
            for number in range(examples) if examples else numbers():
                # Small ones come first: they are quick to run and to shrink.
                workload = self._draw(number).workload(min(6 + number // 20, 12), 18)
                trial = self._attempt(workload, self.reference, self.timeout)
                self.coverage.add(trial)
                self.examples += trial.trace is not None
                self.last = trial.trace or self.last
                if trial.findings:
                    self.best, self.found_with = (trial, trial.findings[0]), len(trial.workload.requests)
                if trial.findings or monotonic() > deadline:
                    return
                bar.update()

    def shrink(self) -> None:
        if not self.best:
            return
        deadline, runs = monotonic() + self.seconds, numbers()
        patience = self.timeout / 10 if self.best[0].raised is Stuck else self.timeout

        def fails(workload: Workload) -> Workload | None:
            if next(runs) >= SHRINK_RUNS or monotonic() > deadline:
                raise _OutOfBudget
            ran = self._fails(workload, patience)
            if ran:
                bar.set_postfix_str(count(len(ran.requests), "request"), refresh=False)
            bar.update()
            return ran

        with progress_bar("shrinking", " runs", wanted=not self.quiet) as bar, suppress(_OutOfBudget):
            shrinker = Shrinker(self.factory, fails)
            workload = shrinker.shrink(self.best[0].workload)
            # A failure that needs block numbers to coincide loses that with any request that is taken out.
            for number in range(EXAMPLES):
                if number >= 20 * (len(workload.requests) - FEW):
                    break
                fewer = len(workload.requests) - 1
                other = self._draw(-1 - number).workload(fewer, fewer)
                if other.handed > workload.handed and self.best[1].kind == "race":
                    continue  # `prove` can force the race of one engine only
                if smaller := fails(other):
                    workload = shrinker.shrink(smaller)
            self.shrunk = True
        self.flaky = not self._fails(self.best[0].workload, self.timeout)

    def result(self) -> Hunt:
        covered, fixed = dict(self.coverage.counts), self.factory.fixed
        searched = (self.examples, covered, fixed, self.interrupted)
        if not self.best:
            return Hunt(None, self.last, None, None, *searched, self._nothing())
        trial, finding = self.best
        test = write_test(self.factory, trial, finding, self.timeout)
        report = "\n\n".join([self._story(trial), str(finding), test.rstrip()])
        return Hunt(finding, trial.trace, trial.workload, test, *searched, report)

    def _draw(self, number: int) -> Draw:
        return Draw(Random(f"{self.seed}:{number}"), self.factory, self.reference)

    def _attempt(self, workload: Workload, reference: Reference | None, timeout: float) -> Trial:
        if not self.small:
            gc.collect()  # an engine's parts refer to each other, and the last one holds a whole model
        return attempt(self.factory, reference, workload, timeout)

    def _fails(self, workload: Workload, timeout: float) -> Workload | None:
        """If it fails as the best one does, it becomes the best."""
        assert self.best
        best, kind = self.best[0], self.best[1].kind
        trial = self._attempt(workload, self.reference if kind == WRONG_TOKENS else None, timeout)
        for finding in trial.findings:
            same = finding.kind == kind and trial.raised is best.raised
            # A check's finding names a cause, so it is worth more than the symptom that led to it.
            if same or (kind in SYMPTOMS and finding.kind not in SYMPTOMS):
                self.best = trial, finding
                return trial.workload
        return None

    def _story(self, trial: Trial) -> str:
        now = len(trial.workload.requests)
        story = f"Found in workload {self.examples:,} of seed {self.seed}, "
        if now < self.found_with:
            story += f"and shrunk from {self.found_with} requests to {now}."
        else:
            story += f"with {count(now, 'request')}."
        if not self.shrunk:
            story += f" Shrinking {'was interrupted' if self.interrupted else 'ran out of budget'}."
        if self.flaky:
            story += " It did not fail when it ran once more, so the test may pass on this engine too."
        return paragraph(story)

    def _nothing(self) -> str:
        stopped = "Interrupted. " * self.interrupted
        lines = [f"{stopped}No finding in {count(self.examples, 'workload')} of seed {self.seed}."]
        lines.append(str(self.coverage))
        if fixed := ", ".join(f"{name}={value!r}" for name, value in self.factory.fixed.items()):
            lines.append(paragraph(f"Not varied, as make_engine fixes or does not take them: {fixed}."))
        return "\n".join(lines)


@contextmanager
def _unwatched() -> Iterator[None]:
    """`%%kvscope` would open a view for each engine."""
    watchers = list(live.watchers)
    live.watchers.clear()
    try:
        yield
    finally:
        live.watchers.update(watchers)

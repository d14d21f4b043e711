"""Running one workload, and judging it."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from kvscope.analysis.checks import Finding
from kvscope.analysis.words import count, quoted
from kvscope.engine.engine import Engine
from kvscope.engine.request import Request
from kvscope.engine.storage.handoff import Ticket
from kvscope.log import events
from kvscope.log.store import EventLog
from kvscope.trace import Trace
from kvscope.trace.merge import merge
from kvscope.triage.factories import Factory
from kvscope.triage.faults import Stuck, poison, time_limit
from kvscope.triage.reference import Reference
from kvscope.triage.workloads import Abort, Action, Poison, Run, Step, Submit, Workload

CRASH, HANG, WRONG_TOKENS, INCOMPLETE = SYMPTOMS = ("crash", "hang", "wrong-tokens", "incomplete")
"""What can be wrong with a run in which no check finds anything."""


class _Hung(Exception):
    pass


@dataclass
class Trial:
    workload: Workload
    """As it ran: without the requests that the engine refused."""
    trace: Trace | None = None
    findings: list[Finding] = field(default_factory=list)
    raised: type[BaseException] | None = None
    expected: list[int] = field(default_factory=list)
    """For wrong tokens: the right reply, up to and with the first token that differs."""
    compared: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    """What could not be run or judged, with why."""


def attempt(factory: Factory, reference: Reference | None, workload: Workload, timeout: float) -> Trial:
    """Run a workload on new engines, and close them. With a `reference`, compare the replies too."""
    trial = Trial(workload)
    with TemporaryDirectory(prefix="kvscope-") as folder, ExitStack() as stack:
        try:
            builds = (factory.build(workload.options, folder) for _ in range(1 + workload.handed))
            engines = list(map(stack.enter_context, builds))
        except Exception as error:
            trial.gaps[f"make_engine refused its options ({_said(error)})"] += 1
            return trial
        player = _Player(engines, workload, factory, timeout)
        failure = player.play()
        lengths = [len(engine.trace) for engine in engines]

    if player.refused:
        trial = attempt(factory, reference, workload.without(player.refused), timeout)
        trial.gaps[f"the engine refused a request ({failure})"] += 1
        return trial
    traces = [engine.trace for engine in engines]
    if failure:  # closing an engine in mid-step leaks blocks, whatever the cause
        traces = list(map(_cut, traces, lengths))
    trial.trace = merge(traces) if workload.handed else traces[0]
    report = trial.trace.check()
    trial.findings = report.findings
    if not trial.findings and failure:
        trial.findings, trial.raised = [_symptom(failure, trial.trace, timeout)], type(failure)
    elif report.verdict == "incomplete" and any(engine.steps for engine in engines):  # else it had no work
        message = f"the run was not seen whole. {' '.join(report.gaps)}"
        trial.findings = [Finding(kind=INCOMPLETE, message=message, index=len(trial.trace) - 1)]
    elif not trial.findings and reference:
        try:
            _compare(trial, player.requests, reference, factory)
        except Exception as error:
            trial.gaps[f"replies were not compared, as the uncached run failed ({_said(error)})"] += 1
    return trial


class _Player:
    """The last engine serves the requests. If there are two, the first prefills those that are handed over.

    All its prefills come first: the engines' storage threads would otherwise race, and no run would repeat.
    """

    def __init__(self, engines: list[Engine], workload: Workload, factory: Factory, timeout: float):
        self.prefill, self.engine = engines[0], engines[-1]
        self.workload = workload
        self.identity = {"run": uuid4().hex} if factory.stored else {}
        self.budget = workload.step_budget(factory.queued)
        self.timeout = timeout
        self.tickets: dict[str, Ticket] = {}
        self.requests: dict[str, Request] = {}
        self.refused: Submit | None = None

    def play(self) -> BaseException | None:
        """Returns what ended the run early, if anything did."""
        try:
            with time_limit(self.timeout) as self._renew:
                for request in self.workload.requests:
                    if request.handed:
                        self._hand_off(request)
                for action in self.workload.actions:
                    self._do(action)
                self._call(self.engine.close)
                self._call(self.prefill.close)
        except (Exception, Stuck) as error:
            return error
        return None

    def _hand_off(self, request: Submit) -> None:
        with self._offering(self.prefill, request) as options:
            name, prompt = request.name, list(request.prompt)
            (self.tickets[name],) = self.prefill.hand_off(prompt, names=[name], **options)

    def _do(self, action: Action) -> None:
        engine, budget = self.engine, self.budget
        match action:
            case Submit(name, prompt, handed=handed):
                with self._offering(engine, action) as options:
                    self.requests[name] = (
                        engine.take_over(self.tickets[name])
                        if handed
                        else engine.submit(list(prompt), **options)
                    )
            case Step(times):
                for _ in range(times):
                    self._call(engine.step)
            case Run():
                for _ in takewhile(lambda _: engine.busy, range(budget)):
                    self._call(engine.step)
                if engine.busy:
                    left = count(len(engine.requests), "request")
                    raise _Hung(
                        f"{left} unfinished after {budget:,} steps, twice what one token a step takes"
                    )
            case Abort(name):
                self._call(engine.abort, self.requests[name])
            case Poison():
                poison(engine)

    def _call(self, method: Callable[..., object], *arguments: object) -> None:
        self._renew()
        method(*arguments)

    @contextmanager
    def _offering(self, engine: Engine, request: Submit) -> Iterator[dict[str, Any]]:
        identity = self.identity | ({"salt": request.salt} if request.salt else {})
        before = len(engine.trace)
        self._renew()
        try:
            yield request.sampling | ({"identity": identity} if identity else {})
        except ValueError:
            if len(engine.trace) == before:  # a proper refusal leaves no mark
                self.refused = request
            raise


def _compare(trial: Trial, requests: dict[str, Request], reference: Reference, factory: Factory) -> None:
    asked = trial.workload.requests
    for submit, right in zip(asked, reference.replies(asked), strict=True):
        request = requests[submit.name]
        got = request.tokens
        right = right[: len(got)] if request.finish_reason == "abort" and _stopped(trial, submit) else right
        trial.compared += bool(right)
        if got == right:
            continue
        at = next(i for i, (a, b) in enumerate(zip_longest(got, right)) if a != b)
        if at < min(len(got), len(right)) and reference.tied([*submit.prompt, *got[:at]], got[at]):
            trial.gaps["a reply parted from the uncached one at a tie, which rounding can explain"] += 1
            continue
        assert trial.trace
        said, due = ("".join(map(factory.model.tokenizer.piece, tokens)) for tokens in (got, right))
        message = f"request {quoted(submit.name)} says {quoted(said)}, and an uncached run says {quoted(due)}"
        appends = [i for i, e in enumerate(trial.trace) if _appends_to(e, request.name)]
        index = appends[min(at, len(appends) - 1)] if appends else len(trial.trace) - 1
        position = len(submit.prompt) + at
        trial.findings = [
            Finding(kind=WRONG_TOKENS, message=message, index=index, request=submit.name, position=position)
        ]
        trial.expected = right[: at + 1]
        return


def _stopped(trial: Trial, request: Submit) -> bool:
    """Whether the workload itself may have cut the request short, by an abort or by closing the engine."""
    actions = trial.workload.actions
    return Abort(request.name) in actions or Run() not in actions[actions.index(request) :]


def _appends_to(event: events.Event, name: str) -> bool:
    return isinstance(event, events.Append) and event.request == name


def _symptom(error: BaseException, trace: Trace, timeout: float) -> Finding:
    last = len(trace) - 1
    if isinstance(error, _Hung):
        return Finding(kind=HANG, message=str(error), index=last)
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    details = [f"{Path(frame.filename).name}:{frame.lineno}  {frame.line}" for frame in frames]
    if isinstance(error, Stuck):
        message = f"one call to the engine had not returned after {timeout:g} s"
        return Finding(kind=HANG, message=message, index=last, details=details)
    return Finding(kind=CRASH, message=_said(error), index=last, details=details)


def _said(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _cut(trace: Trace, length: int) -> Trace:
    log = EventLog()
    for event in islice(trace, length):
        log.append(event)
    return Trace(log)

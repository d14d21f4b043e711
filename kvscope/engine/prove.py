"""Showing what a race can do: the same run twice, with its two accesses forced into each order."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from kvscope.analysis.checks import Finding
from kvscope.analysis.checks.sites import Sites
from kvscope.analysis.words import listing
from kvscope.engine.assembly import PARTS
from kvscope.engine.engine import Engine
from kvscope.engine.replies import SideBySide, reply_tokens
from kvscope.engine.reproduce import reproduce
from kvscope.engine.streams import STREAMS, Streams
from kvscope.kernels.launch import Thunk
from kvscope.log import events
from kvscope.log.files import StrPath
from kvscope.trace import Trace, load

Launch = events.Name | None


class Rerun(NamedTuple):
    engine: Engine
    """Closed, but `values` still shows its pools."""
    finding: Finding | None
    """The race as it shows in this run, if it does."""

    @property
    def trace(self) -> Trace:
        return self.engine.trace

    @property
    def replies(self) -> dict[str, str]:
        decode = self.engine.model.tokenizer.decode
        return {name: decode(tokens) for name, tokens in reply_tokens(self.trace).items()}

    @property
    def order(self) -> str | None:
        """How the two accesses really ran, by the `timing` lines: "good", "bad" or "overlapping"."""
        if self.finding is None:
            return None
        times: dict[Launch, events.Timing] = {e.launch: e for e in self.trace if isinstance(e, events.Timing)}
        first, second = map(times.get, _launches(self.trace, self.finding))
        if first is None or second is None:  # a crash came before the launch
            return None
        if first.end <= second.start:
            return "good"
        return "bad" if second.end <= first.start else "overlapping"


@dataclass(frozen=True, repr=False)
class Proof:
    finding: Finding
    good: Rerun
    """Every launch ran in the order in which the host issued it."""
    bad: Rerun
    """The same, except that the race's second access overtook its first."""

    @property
    def forced(self) -> bool:
        """Whether the reruns' own timings show each order."""
        return (self.good.order, self.bad.order) == ("good", "bad")

    @property
    def outputs(self) -> SideBySide:
        good, bad = self.good.replies, self.bad.replies
        titles = ("good order", "bad order") if self.forced else ("first rerun", "second rerun")
        return SideBySide(titles, {name: (good[name], bad[name]) for name in good})

    @property
    def changed(self) -> list[str]:
        """The requests whose replies differ between the reruns."""
        return self.outputs.different

    @property
    def verdict(self) -> str:
        if self.bad.finding is None or None in (self.good.order, self.bad.order):
            return "Not forced: the rerun did not reach this race. Nothing is proved either way."
        if not self.forced:
            return (
                "Not forced: by the reruns' timings, the second access did not run wholly after the first in "
                "one and wholly before it in the other. Nothing is proved either way."
            )
        first, second = self.bad.finding.sites[:2]
        forced = (
            f"Forced: the {second.role} on {second.stream} ({second.when}) "
            f"ran before the {first.role} on {first.stream} ({first.when})"
        )
        if changed := self.changed:
            return f"{forced}, and that changed the reply to {listing(changed)}."
        return f"{forced}, but no reply changed. The race is real; this workload's text does not show it."

    def __repr__(self) -> str:
        return f"race: {self.finding.message}\n{self.verdict}\n\n{self.outputs!r}"

    def _repr_html_(self) -> str:
        head = f"<b>race:</b> {escape(self.finding.message)}<br>{escape(self.verdict)}"
        return f'<p class="tex2jax_ignore mathjax_ignore">{head}</p>{self.outputs._repr_html_()}'


def prove(run: Engine | Trace | StrPath, finding: Finding | None = None, **changes: Any) -> Proof:
    """Rerun a run of kvscope's engine with a race's accesses in the good order, and then in the bad one.

    `finding` defaults to the first race. All other launches run in issue order both times, so a difference
    comes from this race. `changes` go to `reproduce`: `device="cpu"` proves a GPU's trace on a laptop.
    """
    trace = run.trace if isinstance(run, Engine) else run if isinstance(run, Trace) else load(run)
    if isinstance(run, Engine):  # by name, a notebook would get the part's latest definition instead
        changes.setdefault("parts", _parts(run))
    unstarted = reproduce(trace, steps=0, **changes)  # refuses a foreign log, and finds the run's parts
    race = _choose(trace, finding)
    sources = _sources(trace, race)
    parts = [part for part in _parts(unstarted) if not issubclass(part, Streams)]
    streams = type(unstarted.parts.streams)

    def rerun(delay: str | None, window: tuple[Launch, ...]) -> Rerun:
        engine = _rerun(trace, {**changes, "parts": [*parts, _in_order(streams, *window)], "delay": delay})
        found = (r for r in _races(engine.trace.findings) if _sources(engine.trace, r) == sources)
        return Rerun(engine, next(found, None))

    good = rerun(None, ())
    # Launch numbers come from the good run: a wrong reply may have sent the original down another path.
    window = _launches(good.trace, good.finding) if good.finding else ()
    return Proof(race, good, rerun(race.sites[0].stream, window))


def _parts(engine: Engine) -> list[type]:
    return [type(part) for part in vars(engine.parts).values() if isinstance(part, PARTS)]


def _choose(trace: Trace, finding: Finding | None) -> Finding:
    races = list(_races(trace.findings))
    if finding is None:
        if not races:
            raise ValueError("this run has no race finding, so there is nothing to prove")
        finding = races[0]
    if not isinstance(finding, Finding):
        raise TypeError(f"give one of trace.findings, not {finding!r:.80}")
    if finding.kind != "race":
        raise ValueError(f"only a race has two orders to force, and this finding is a {finding.kind}")
    known = _races([*trace.findings, *trace.check().ignored])
    if not any(race.sites == finding.sites for race in known):
        raise ValueError("this finding is not from this run; give one of its own trace.findings")
    if None in _launches(trace, finding):
        raise ValueError(
            "one of this race's accesses is no launch on a stream, so its order cannot be forced"
        )
    return finding


def _races(findings: Sequence[Finding]) -> Iterator[Finding]:
    for finding in findings:
        if finding.kind == "race":
            yield finding
        yield from _races([*finding.elsewhere, *finding.consequences])


def _sources(trace: Trace, race: Finding) -> list[Hashable]:
    """The code behind a race, by which it is known in another run."""
    sites = Sites(trace.log)
    return [(site.role, sites.source(site.index)) for site in race.sites]


def _launches(trace: Trace, race: Finding) -> tuple[Launch, ...]:
    return tuple(getattr(trace[site.index], "launch", None) for site in race.sites[:2])


def _rerun(trace: Trace, changes: dict[str, Any]) -> Engine:
    """Repeat a run and let every reply finish, since a changed one can take more steps than were recorded."""
    crashed = any(isinstance(event, events.Error) for event in trace)
    engine = reproduce(trace, steps=(trace[-1].step or 1) - 1, **changes)
    with engine, suppress(Exception) if crashed else nullcontext():  # the new trace records the error too
        engine.run()
    return engine


def _in_order(base: Any, first: Launch = None, second: Launch = None) -> type:
    """Streams that finish each launch before the next, except from launch `first` to launch `second`.

    In between, the engine's `delay` holds the first one back. Only the timing changes, not the waits, so the
    rerun has the same race.
    """

    class InOrder(base):
        holding = False

        def launch(self, stream: str, thunks: Sequence[Thunk], launch: int | None = None) -> None:
            super().launch(stream, thunks, launch)
            if launch is not None and launch in (first, second):
                self.holding = launch == first
            if not self.holding:
                for name in (stream, *STREAMS):
                    self.backend.synchronize(self.backend.record(name))

        def poll(self) -> None:
            if self.script is not None:  # a poll that the run did not make could order the two accesses
                super().poll()

    # `reproduce` finds parts by name.
    InOrder.__qualname__ = f"InOrder[{base.__qualname__}, {first}, {second}]"
    return InOrder

"""A lesson's two judges: of a prediction, by reading a trace, and of an exercise, by running it."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvscope.analysis.words import count, listing
from kvscope.log import events
from kvscope.trace import Trace
from kvscope.workshop.goals import Goal, every, right_replies
from kvscope.workshop.guard import PartError, guarded, own_methods
from kvscope.workshop.trials import Trial
from kvscope.workshop.verdicts import Verdict

PRINTED_LINES = 12
# Of a finding's source lines, only those in the student's own cell are worth their room.
_ENGINE_LINE = re.compile(r" +kvscope/\S+:\d+$|\n +The repeats also involve kvscope/.*", re.MULTILINE)


class Answer(NamedTuple):
    """What a trace shows. A set stands for things in any order."""

    value: int | str | list[int] | set[str]
    sentence: str
    slack: int = 0

    def fits(self, guess: Any) -> bool:
        if isinstance(self.value, int):
            return str(guess).strip().isdecimal() and abs(int(str(guess)) - self.value) <= self.slack
        given = [_plain(one) for one in (guess if isinstance(guess, list | tuple | set) else [guess])]
        if isinstance(self.value, set):
            return set(given) == self.value
        return given == [
            _plain(one) for one in (self.value if isinstance(self.value, list) else [self.value])
        ]


def _plain(value: object) -> str:
    return str(value).strip().lower()


@dataclass(eq=False, repr=False)
class Lesson:
    title: str
    answer: Callable[[Trace], Answer]
    base: type
    """The part that the exercise replaces."""
    methods: Sequence[str]
    trials: Sequence[Trial]
    goals: Sequence[Goal]
    advice: Mapping[str, str] = field(default_factory=dict)
    """What to think about, by the kind of finding; "error" is for an engine that raised."""
    may_borrow: bool = False
    """Whether the engine's own `methods` may be called. Mostly they are the solution."""
    trace: Trace | None = None
    """The last run that `check` made: the failing one, if it failed."""

    def __repr__(self) -> str:
        return f"<lesson: {self.title}>"

    def judge(self, guess: Any, trace: Trace) -> Verdict:
        """Hold a prediction against what happened in `trace`."""
        try:
            answer = self.answer(trace)
        except (LookupError, StopIteration):
            advice = "Undo your changes to the cell that makes it, and run that cell again."
            return Verdict(None, "This run does not have what the question asks about.", advice)
        if guess is None or guess is Ellipsis:
            advice = "Put one in place of None in the cell under Predict. Run that cell, and then this one."
            return Verdict(None, "No prediction yet.", advice, answer=answer.sentence)
        if answer.fits(guess):
            return Verdict(True, f"You predicted {guess!r}, and the trace agrees.", answer.sentence)
        return Verdict(False, f"You predicted {guess!r}, but the trace says otherwise.", answer.sentence)

    def check(self, part: type, **settings: Any) -> Verdict:
        """Run an engine with `part` in it through every trial. `settings` are first tried as a workaround."""
        if not (isinstance(part, type) and issubclass(part, self.base)):
            advice = f"Give it the class itself, with no brackets after it: class Mine({self.base.__name__})."
            return Verdict(False, f"This check takes a subclass of {self.base.__name__}.", advice)
        if missing := [name for name in self.methods if name not in own_methods(part)]:
            advice = "Keep the names that the cell began with, and their indentation: the engine calls them."
            return Verdict(False, f"{part.__name__} has no {listing(missing)} of its own.", advice)
        if settings and (failure := self._explain(1, part, settings)) is not None:
            return failure
        for number in range(1, len(self.trials) + 1):
            if (failure := self._explain(number, part, {})) is not None:
                hidden = "Those settings only hide it. Without them: " if settings else ""
                return replace(failure, headline=hidden + failure.headline)
        runs = count(len(self.trials), "run")
        return Verdict(
            True, f"Solved. {part.__name__} passed all {runs}, with no finding and every reply right."
        )

    def _explain(self, number: int, part: type, settings: dict[str, Any]) -> Verdict | None:
        """The failure of one trial, with which run it was and what the student's code printed."""
        trial = self.trials[number - 1]
        with redirect_stdout(io.StringIO()) as printed:
            failure = self._try(trial, part, settings)
        if failure is None:
            return None
        footer = f"Run {number} of {len(self.trials)}: {trial.about}."
        if self.trace is not None:
            footer += " To step through it, run workshop.board(lesson.trace) in a new cell."
        evidence = "\n\n".join(filter(None, (failure.evidence, _excerpt(printed.getvalue()))))
        return replace(failure, evidence=evidence, footer=footer)

    def _try(self, trial: Trial, part: type, settings: dict[str, Any]) -> Verdict | None:
        """Why this run fails, if it does."""
        self.trace = None
        withheld = () if self.may_borrow else self.methods
        try:
            trace = self.trace = trial.run([guarded(part, self.base, withheld)], **settings)
        except Exception as error:
            return Verdict(False, "Not yet: the engine could not run.", str(error))
        raised = next((error.message for error in every(trace, events.Error)), "")
        own = raised.partition(": ")[2] if raised.startswith(PartError.__name__) else ""
        if trace.findings:  # it came first, so it may be why the student's line raised
            finding = trace.findings[0]
            evidence = f"{_ENGINE_LINE.sub('', str(finding))}\n\n{own}".strip()
            headline = f"Not yet: kvscope reports {finding.kind}."
            return Verdict(False, headline, self.advice.get(finding.kind, ""), evidence)
        if own:
            return Verdict(False, "Not yet: your code stopped the run.", own)
        if raised:
            return Verdict(
                False, "Not yet: the engine raised an error.", self.advice.get("error", ""), raised
            )
        for goal in (right_replies, *self.goals):
            if shortfall := goal(trace, trial.reference):
                return Verdict(False, "Not yet.", shortfall)
        if (report := trace.check()).verdict != "clean":
            return Verdict(False, "Not yet: kvscope could not check the whole run.", " ".join(report.gaps))
        return None


def _excerpt(printed: str) -> str:
    lines = [line[:200] for line in printed.splitlines()]
    if len(lines) > PRINTED_LINES:
        lines[:-PRINTED_LINES] = [f"({count(len(lines) - PRINTED_LINES, 'earlier line')} left out)"]
    return "\n".join(["Your code printed:", *lines]) if lines else ""

"""The lessons by number, and the view that they share."""

from typing import TYPE_CHECKING

from kvscope.engine.models import secret_prompt
from kvscope.trace import Trace
from kvscope.workshop.basics import BASICS
from kvscope.workshop.lessons import Lesson
from kvscope.workshop.puzzles import PUZZLES

if TYPE_CHECKING:
    from kvscope.widgets.debugger import Debugger

LESSONS = dict(enumerate([*BASICS, *PUZZLES], 1))


def lesson(number: int) -> Lesson:
    if number not in LESSONS:
        raise ValueError(f"there is no lesson {number!r}; they go from 1 to {len(LESSONS)}")
    return LESSONS[number]


def prompt(name: str, secret: str, system: str = "") -> str:
    """A prompt that the built-in model can answer."""
    return secret_prompt(name, secret, system=[system] if system else [])


def board(trace: Trace, *panes: str, step: int | None = None) -> "Debugger":
    """A view of these panes, or of all: at the end of `step`, or else at the first finding."""
    from kvscope.widgets.debugger import debug

    view = debug(trace, panes=panes or None)
    if step is not None:
        later = (index for index, event in trace.events("step") if (event.step or 0) > step)
        view.cursor = next(later, len(trace)) - 1
    elif trace.findings:
        view.show(trace.findings[0])
    return view

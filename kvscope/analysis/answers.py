"""What the debugger's questions share: answers made of lines that each point at an event."""

from dataclasses import dataclass
from operator import index as as_index
from typing import NamedTuple, Protocol

from kvscope.log.events import Event
from kvscope.log.store import EventLog


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Line(NamedTuple):
    text: str
    index: int | None = None  # type: ignore[assignment]  # the event to jump to


@dataclass(repr=False)
class Answer:
    lines: list[Line]
    """The answer in one line, then its grounds."""

    def __repr__(self) -> str:
        return "\n  ".join(line.text for line in self.lines)


def name_of(request: str | Named) -> str:
    name = getattr(request, "name", request)
    if not isinstance(name, str):
        raise TypeError(f"give a request or its name, not {request!r}")
    return name


def moment(log: EventLog, at: int | None) -> int:
    """The last event that a question may look at."""
    size = len(log)
    if at is None:
        return size - 1
    if not -size <= as_index(at) < size:
        raise IndexError(f"event {at} is outside this trace of {size} events")
    return as_index(at) % size


def until(at: int | None) -> str:
    return "" if at is None else f" by event {at}"


def when(index: int, event: Event) -> str:
    return f"event {index}" if event.step is None else f"step {event.step}"


def cite(log: EventLog, index: int, event: Event, text: str) -> Line:
    """A line about one event, with its step and its place in the source or else in the log."""
    place = event.at or log.line(index)
    return Line(f"{when(index, event)}: {text}" + (f"  ({place})" if place else ""), index)

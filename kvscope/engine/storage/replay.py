"""The storage tier's share in running a recorded run again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvscope.engine.storage import handoff
from kvscope.log import events
from kvscope.trace import Trace

if TYPE_CHECKING:
    from kvscope.engine.engine import Engine


def follow(engine: Engine, trace: Trace | None) -> None:
    """Make polls of the store find what they found in `trace` or, with None, what is really there."""
    if storage := engine.parts.storage:
        storage.script = None if trace is None else dict(_polls(trace))


def _polls(trace: Trace) -> Iterator[tuple[tuple[int | None, str | None], int]]:
    for event in trace:
        match event:
            case events.Note(what="writes"):
                yield (event.step, None), event.value["count"]
            case events.Note(what="prefetch"):
                yield (event.step, event.value["request"]), event.value["length"]


def redo(engine: Engine, event: events.Note) -> None:
    """Do again what a caller did between two steps."""
    if storage := engine.parts.storage:
        with engine.operation():
            if event.what == "flush":
                storage.flush()
            elif event.what == "hand-off":
                handoff.mark_outgoing(engine, engine.unfinished(event.value["request"]))
            elif event.what == "take-over":
                handoff.resume(engine, engine.unfinished(event.value["request"]), event.value["token"])

"""The storage tier's share in running a recorded run again."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvscope.engine.storage import handoff
from kvscope.log import events
from kvscope.trace import Trace

if TYPE_CHECKING:
    from kvscope.engine.engine import Engine


def follow(engine: Engine, trace: Trace | None) -> None:
    """Make polls of the store find what they found in `trace` or, with None, what is really there."""
    if storage := engine.parts.storage:
        storage.script = None if trace is None else {}
        for event in trace or ():
            if storage.script is not None and isinstance(event, events.Note):
                if event.what == "writes":
                    storage.script[event.step, None] = event.value["count"]
                elif event.what == "prefetch":
                    storage.script[event.step, event.value["request"]] = event.value["length"]


def redo(engine: Engine, event: events.Note) -> None:
    """Do again what a caller did between two steps."""
    if storage := engine.parts.storage:
        with engine._operation():
            if event.what == "flush":
                storage.flush()
            elif event.what == "hand-off":
                handoff.mark_outgoing(engine, engine._unfinished(event.value["request"]))
            elif event.what == "take-over":
                handoff.resume(engine, engine._unfinished(event.value["request"]), event.value["token"])

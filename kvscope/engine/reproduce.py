"""Running a recorded run again, from its trace alone."""

from collections.abc import Iterator
from typing import Any

from kvscope.engine.assembly import PARTS
from kvscope.engine.engine import Engine
from kvscope.engine.storage import replay
from kvscope.log import events
from kvscope.log.files import StrPath
from kvscope.trace import Trace, load


def reproduce(trace: Trace | StrPath, *, steps: int | None = None, **changes: Any) -> Engine:
    """A new engine that has been given the same settings, submissions, aborts and poll results.

    It stops after `steps` steps, if given, and is live from there. `changes` replace recorded settings.
    """
    trace = trace if isinstance(trace, Trace) else load(trace)
    config = next((event for event in trace if isinstance(event, events.Config)), None)
    if config is None or config.source != "kvscope":
        raise ValueError("only a trace of kvscope's own engine can be run again")
    if config.key is not None:
        raise ValueError("this trace holds labels in place of its prompts, so it cannot be run again")
    if any(event.rank for event in trace):
        raise ValueError("this trace joins several processes, and only one engine's run can be repeated")
    recipe = {**config.settings, **changes}
    if recipe.get("storage") and "storage" not in changes:
        # A stranger's trace must not choose where this process writes, or what it connects to.
        raise ValueError(f"the run used the store {recipe['storage']!r}: pass storage=... to name one")
    if "parts" not in changes:
        recipe["parts"] = [_find_part(name) for name in recipe.get("parts", ())]
    engine = Engine(**recipe)
    engine.parts.streams.script = {(e.step, e.event) for e in trace if isinstance(e, events.Sync) and e.poll}
    replay.follow(engine, trace)
    failed = {event.step for event in trace if isinstance(event, events.Error)}
    for event in trace:
        if isinstance(event, events.Request):
            engine.submit(event.tokens, name=event.request, identity=event.identity, **event.options)
        elif isinstance(event, events.Step):
            if engine.steps == steps:
                break
            try:
                engine.step()
            except Exception:
                if event.step not in failed:
                    raise
                break  # as the recorded run did: its error is in the new trace too
        elif isinstance(event, events.Finish) and event.reason == "abort":
            engine.abort(event.request)
        elif isinstance(event, events.Note):
            replay.redo(engine, event)
        elif isinstance(event, events.End):
            engine.close()
    engine.parts.streams.script = None
    replay.follow(engine, None)
    return engine


def _find_part(name: str) -> type:
    # Only classes that exist already: a stranger's trace must not choose what gets imported.
    found = [part for part in _subclasses(*PARTS) if f"{part.__module__}.{part.__qualname__}" == name]
    if not found:
        raise LookupError(
            f"the run replaced an engine part with {name}: import or define it, or pass parts=[...]"
        )
    return found[-1]


def _subclasses(*bases: type) -> Iterator[type]:
    for base in bases:
        yield from base.__subclasses__()
        yield from _subclasses(*base.__subclasses__())

"""`kvscope.export`: a trace made fit to share, as a page, a report, a Perfetto trace or a smaller trace."""

import os
from collections.abc import Callable
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from kvscope.analysis.answers import moment
from kvscope.analysis.checks import Finding
from kvscope.log.events import Request
from kvscope.log.files import REPORT_FORMATS, StrPath, check_target, replacing
from kvscope.log.store import EventLog
from kvscope.trace import Trace, load
from kvscope.trace.cutting import cut, span
from kvscope.trace.merge import merge
from kvscope.trace.private import Key
from kvscope.trace.sharing import Sharer

SUFFIXES = {**REPORT_FORMATS, ".kvtrace": "trace", ".jsonl": "trace"}
FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))
_WRITERS = {"html": "widgets.document", "markdown": "triage.markdown", "perfetto": "triage.perfetto"}

Steps = tuple[int | None, int | None] | slice | None
Selection = dict[str, Any] | Finding | None


class Shown(NamedTuple):
    """A trace, and the place in it that a reader should see first."""

    trace: Trace
    cursor: int | None  # None leaves the choice to the page
    selection: dict[str, Any]


def export(
    source: Any,
    path: StrPath,
    *,
    format: str | None = None,
    steps: Steps = None,
    cursor: int | None = None,
    selection: Selection = None,
    prompts: bool = False,
    names: bool = False,
    key: Key = None,
    force: bool = False,
) -> Path:
    """Write a view, an engine, a recording, a trace, a file or a list of ranks to `path`, and return that.

    The name gives the format: .html, .md, .pftrace, or .kvtrace and .jsonl. `steps=(first, last)` keeps only
    those. A page opens at a view's cursor and selection, or else at the first finding. Tokens become keyed
    labels, and names get aliases. `names` keeps the names, and `prompts` keeps everything.
    """
    format = format or SUFFIXES.get(Path(path).suffix.lower())
    if format not in FORMATS:
        raise ValueError(
            f"cannot tell how to write {os.fspath(path)}: end its name in .html, .md, .pftrace or .kvtrace, "
            f"or give a format ({', '.join(FORMATS)})"
        )
    check_target(path, force)
    if isinstance(source, list | tuple):
        source = merge(source)
    elif isinstance(source, str | os.PathLike):
        source = load(source)
    whole = getattr(source, "trace", source)
    if not isinstance(whole, Trace):
        raise TypeError(f"export takes a view, an engine, a trace or a path, not {type(source).__name__}")
    if not len(whole):
        raise ValueError("nothing has been recorded yet, so there is nothing to export")

    shown = _place(source, whole, cursor, selection)
    if steps is not None:
        shown = _cut(shown, steps)
    if not prompts:
        shown = _shared(shown, Sharer(key, names))
    if format == "trace":
        shown.trace.save(path, force=force)
    else:
        render: Callable[..., bytes] = import_module(f"kvscope.{_WRITERS[format]}").render
        data = render(*shown) if format == "html" else render(shown.trace)
        with replacing(path, force) as file:
            file.write(data)
    return Path(path)


def _place(source: Any, whole: Trace, cursor: int | None, selection: Selection) -> Shown:
    if selection is None:
        selection = getattr(source, "selection", None)
    if not isinstance(selection, dict | Finding | None):
        raise TypeError(f"a selection is a finding, or a dict such as {{'request': NAME}}, not {selection!r}")
    if isinstance(selection, dict) and selection.get("finding") is not None:
        number, found = selection["finding"], whole.findings
        if not 0 <= number < len(found):
            raise ValueError(f"there is no such finding: this trace has {len(found)}")
        selection = found[number] if len(selection) == 1 else selection
    if cursor is None:
        cursor = selection.index if isinstance(selection, Finding) else getattr(source, "cursor", None)
    if cursor is not None and not -len(whole) <= cursor < len(whole):
        raise ValueError(f"event {cursor} is outside this trace of {len(whole)} events")
    if cursor is None and not selection:
        return Shown(whole, None, {})

    from kvscope.widgets.selection import Selections

    selections = Selections(whole.log)
    if isinstance(selection, Finding):
        selection = selections.of_finding(selection, whole.findings)
    return Shown(whole, moment(whole.log, cursor), selections.check(selection or {}))


def _shared(shown: Shown, sharer: Sharer) -> Shown:
    trace = sharer.copy(shown.trace)
    aliases: dict[str, Callable[[Any], Any]] = {
        "request": sharer.names.request,
        "pool": sharer.names.name,
        "node": sharer.labeller.node_name,
    }
    selection = {k: aliases[k](v) if k in aliases else v for k, v in shown.selection.items()}
    return Shown(trace, shown.cursor, selection)


def _cut(shown: Shown, steps: Steps) -> Shown:
    whole, cursor, selection = shown.trace, shown.cursor, dict(shown.selection)
    start, stop = span(whole.log, *_ends(steps))
    trace = Trace(EventLog())
    shift = cut(whole.log, start, stop, trace.log)
    trace.ignore(*whole.ignored)
    if cursor is not None:
        cursor = min(max(cursor, start), stop - 1) + shift
    if "events" in selection:
        selection["events"] = [index + shift for index in selection["events"] if start <= index < stop]
    if not any(isinstance(event, Request) and event.request == selection.get("request") for event in trace):
        selection = {name: value for name, value in selection.items() if name not in ("request", "position")}
    return Shown(trace, cursor, selection)


def _ends(steps: object) -> tuple[Any, Any]:
    match (steps.start, steps.stop) if isinstance(steps, slice) else steps:
        case tuple(ends) | list(ends) if len(ends) == 2 and all(isinstance(n, Integral | None) for n in ends):
            return ends[0], ends[1]
    raise TypeError(f"steps are a first and a last, such as (10, 20) or (10, None), not {steps!r}")

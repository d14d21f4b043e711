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
from kvscope.log.files import StrPath, replacing
from kvscope.log.store import EventLog
from kvscope.trace import Trace, load
from kvscope.trace.cutting import cut, span
from kvscope.trace.private import Key, Labeller, private, secret

SUFFIXES = {
    **dict.fromkeys((".html", ".htm"), "html"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".pftrace", ".perfetto", ".perfetto-trace"), "perfetto"),
    **dict.fromkeys((".kvtrace", ".jsonl"), "trace"),
}
FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))
_WRITERS = {"html": "widgets.document", "markdown": "triage.markdown", "perfetto": "triage.perfetto"}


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
    steps: tuple[int | None, int | None] | slice | None = None,
    cursor: int | None = None,
    selection: dict[str, Any] | Finding | None = None,
    prompts: bool = False,
    key: Key = None,
    force: bool = False,
) -> Path:
    """Write a view, an engine, a recording, a trace or a trace file to `path`, and return that.

    The name gives the format: .html, .md, .pftrace, or .kvtrace and .jsonl. `steps=(first, last)` keeps only
    those. A page opens at a view's cursor and selection, or else at the first finding. Tokens become keyed
    labels unless `prompts` is true.
    """
    format = format or SUFFIXES.get(Path(path).suffix.lower())
    if format not in FORMATS:
        raise ValueError(
            f"cannot tell how to write {os.fspath(path)}: end its name in .html, .md, .pftrace or .kvtrace, "
            f"or give a format ({', '.join(FORMATS)})"
        )
    if isinstance(source, str | os.PathLike):
        if os.path.exists(path) and os.path.samefile(source, path):
            raise ValueError(f"an export must not replace its own source, {os.fspath(source)}")
        source = load(source)
    shown = _prepare(source, steps, cursor, selection, None if prompts else secret(key))
    if format == "trace":
        shown.trace.save(path, force=force)
    else:
        render: Callable[..., bytes] = import_module(f"kvscope.{_WRITERS[format]}").render
        data = render(*shown) if format == "html" else render(shown.trace)
        with replacing(path, force) as file:
            file.write(data)
    return Path(path)


def _prepare(
    source: Any,
    steps: tuple[int | None, int | None] | slice | None,
    cursor: int | None,
    selection: dict[str, Any] | Finding | None,
    key: bytes | None,
) -> Shown:
    whole = getattr(source, "trace", source)
    if not isinstance(whole, Trace):
        raise TypeError(f"export takes a view, an engine, a trace or a path, not {type(source).__name__}")
    if not len(whole):
        raise ValueError("nothing has been recorded yet, so there is nothing to export")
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

    log = whole.log if key is None else private(whole.log, key)
    start, stop, shift = 0, len(log), 0
    if steps is not None:
        start, stop = span(log, *_ends(steps))
        cut_short = stop < len(log)
        log = cut(log, start, stop, EventLog())
        shift = len(log) - cut_short - stop
    trace = whole if log is whole.log else Trace(log)
    if trace is not whole:
        trace.ignore(*whole.ignored)

    if cursor is None and not selection:
        return Shown(trace, None, {})
    cursor = min(max(moment(whole.log, cursor), start), stop - 1) + shift
    given = dict(_of_finding(whole, selection) if isinstance(selection, Finding) else selection or {})
    if given.get("finding") is not None:
        revealed = whole.findings[given.pop("finding")].index + shift
        given["finding"] = next((n for n, one in enumerate(trace.findings) if one.index == revealed), None)
    if "events" in given:
        given["events"] = [index + shift for index in given["events"] if start <= index < stop]
    if key is not None and given.get("node") is not None:
        given["node"] = Labeller(key).node_name(given["node"])
    request = given.get("request")
    if (
        steps is not None
        and request is not None
        and not _declares(log, request)
        and _declares(whole.log, request)
    ):
        given["request"] = given["position"] = None
    return Shown(trace, cursor, given)


def _ends(steps: object) -> tuple[Any, Any]:
    match (steps.start, steps.stop) if isinstance(steps, slice) else steps:
        case tuple(ends) | list(ends) if len(ends) == 2 and all(isinstance(n, Integral | None) for n in ends):
            return ends[0], ends[1]
    raise TypeError(f"steps are a first and a last, such as (10, 20) or (10, None), not {steps!r}")


def _declares(log: EventLog, request: str) -> bool:
    return any(isinstance(event, Request) and event.request == request for event in log)


def _of_finding(trace: Trace, finding: Finding) -> dict[str, Any]:
    from kvscope.widgets.selection import Selections

    return Selections(trace.log).of_finding(finding, trace.findings)

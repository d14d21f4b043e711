"""A view of a trace as HTML that steps with no kernel and no network."""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from kvscope.analysis.answers import moment
from kvscope.analysis.checks import Finding
from kvscope.analysis.garbage import uncollected
from kvscope.analysis.history import History
from kvscope.trace import Trace
from kvscope.widgets.feed import ROWS, WINDOW, Feed
from kvscope.widgets.page import check_panes, data_html, view_html
from kvscope.widgets.selection import Selections, for_browser
from kvscope.widgets.status import verdict

Selection = dict[str, Any] | Finding | None


def snapshot(
    trace: Trace, cursor: int = -1, selection: Selection = None, *, events: int = WINDOW
) -> dict[str, Any]:
    """All that a view shows, for `page.data_html`: up to `events` events around the cursor."""
    cursor = moment(trace.log, cursor) if len(trace) else -1
    history = History(trace.log)
    feed, selections = Feed(history, events, max(events, ROWS)), Selections(trace.log, history)
    if isinstance(selection, Finding):
        selection = selections.of_finding(selection, trace.findings)
    selection = selections.check(selection or {})
    with uncollected():
        feed.cover(cursor, len(trace), selection, widely=True)
    return {
        "_window": feed.window,
        "_tail": feed.tail,
        "_status": {"total": len(trace), **feed.preface, **verdict(trace, selections)},
        "cursor": cursor,
        "selection": for_browser(selection),
    }


def trace_html(
    trace: Trace,
    cursor: int = -1,
    selection: Selection = None,
    *,
    events: int = WINDOW,
    panes: Iterable[str] | None = None,
) -> str:
    """A fragment for any page, which may hold several. It is dark inside an element with theme="dark"."""
    key = uuid4().hex
    data = snapshot(trace, cursor, selection, events=events)
    return data_html(key, data) + view_html(key, "This kvscope view needs JavaScript.", check_panes(panes))

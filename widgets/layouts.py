"""Two layouts for the browser to draw side by side: from `compare`, or from a `layout-mismatch` finding."""

from functools import lru_cache
from typing import Any

import msgspec

from kvscope.analysis.checks import Finding
from kvscope.layouts import Layout
from kvscope.layouts.comparison import Comparison, compare
from kvscope.log import events as ev
from kvscope.trace import Trace
from kvscope.widgets.page import figure_html


def comparison_html(comparison: Comparison) -> str:
    return figure_html("pair", _row(comparison), str(comparison))


def mismatch_row(trace: Trace, finding: Finding) -> dict[str, Any] | None:
    """The pool's layout and the one that the access took it for, if the log gives both in full."""
    if finding.kind != "layout-mismatch" or not finding.sites:
        return None
    site = finding.sites[0]
    event = trace.log[site.index]
    field = (
        {"read": "src_layout", "write": "dst_layout"}[site.role] if isinstance(event, ev.Copy) else "layout"
    )
    assumed, own = getattr(event, field, None), None  # a finding may outlive its access
    for _, pool in trace.events("pool"):
        if isinstance(pool, ev.Pool) and pool.pool == finding.pool:
            own = pool.layout
            break
    if not (isinstance(own, Layout) and isinstance(assumed, Layout) and own.axes and assumed.axes):
        return None
    try:
        return _row(compare(own, assumed))
    except ValueError:  # a log may name axes that `compare` does not know; the finding's text still has them
        return None


@lru_cache(maxsize=32)  # the debugger asks again at each refresh
def _row(comparison: Comparison) -> dict[str, Any]:
    writer = comparison.writer
    return {
        "writer": msgspec.to_builtins(writer),
        "reader": msgspec.to_builtins(comparison.reader),
        "verdicts": comparison.verdicts,
        # Token 0 starts at the same byte in most layouts, so token 1 shows more.
        "start": {"block": 0, "token": min(1, writer.size("token") - 1)},
    }

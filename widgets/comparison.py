"""Two traces side by side, with linked cursors, as HTML that needs no kernel."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from kvscope.trace import Trace
from kvscope.widgets.feed import WINDOW
from kvscope.widgets.page import check_panes, data_html, figure_html, view_html
from kvscope.widgets.snapshot import snapshot


def side_by_side(
    traces: tuple[Trace, Trace],
    summary: dict[str, Any],
    links: Mapping[str, Iterable[tuple[int, int]]],
    panes: list[str],
    text: str,
) -> str:
    """`links` has, for each way to link the cursors, pairs of events that correspond."""
    opened = next((row["places"] for row in summary["rows"] if row["what"] == summary["open"]), None)
    places = opened or [{"index": len(trace) - 1, "selection": None} for trace in traces]
    keys, sides = [uuid4().hex, uuid4().hex], []
    for key, trace, place in zip(keys, traces, places, strict=True):
        data = data_html(key, snapshot(trace, place["index"], place["selection"]))
        sides.append(f"<div>{data}{view_html(key, 'This view needs JavaScript.', check_panes(panes))}</div>")
    a, b = (place["index"] for place in places)
    # Each view holds only the events around its cursor.
    near = {
        way: [(i, j) for i, j in pairs if abs(i - a) <= WINDOW or abs(j - b) <= WINDOW]
        for way, pairs in links.items()
    }
    head = figure_html("comparison", summary | {"keys": keys, "links": near}, text)
    style = (Path(__file__).parent / "static" / "comparison.css").read_text("utf-8")
    body = f'{head}<div class="kv-runs">{"".join(sides)}</div>'
    return f'<style>{style}</style><div class="kv-comparison tex2jax_ignore mathjax_ignore">{body}</div>'

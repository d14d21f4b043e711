"""What the browser can ask of the kernel. Stepping through recorded events needs none of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvscope.widgets.search import search

if TYPE_CHECKING:
    from kvscope.widgets.debugger import Debugger


def perform(view: Debugger, message: dict[str, Any]) -> dict[str, Any] | None:
    """Do one thing. A reply may hold a `notice` to show, the `lines` of an answer, or `hits`."""
    match message:
        case {"do": "select", "selection": dict(selection)}:
            view.select_from_browser(selection)
        case {"do": "step"} if view.steppable:
            if hit := view.step_engine():
                view.cursor = hit.index
                return {"notice": str(hit)}
        case {"do": "submit", "prompt": str(prompt), "maxTokens": max_tokens}:
            view.engine.submit(prompt, max_tokens=max_tokens)
            view.cursor = -1
        case {"do": "forward" | "reverse" as direction}:
            hit = view.forward() if direction == "forward" else view.reverse()
            return None if hit else {"notice": "No breakpoint is hit that way."}
        case {"do": "watch", "on": dict(conditions)}:
            view.breakpoints.add(**conditions)
        case {"do": "unwatch", "number": int(number)}:
            for point in list(view.breakpoints):
                if point.number == number:
                    view.breakpoints.remove(point)
        case {"do": "why" | "why_miss" | "holders" as question, "about": dict(about), "at": at}:
            try:
                return {"lines": getattr(view.trace, question)(**about, at=at).lines}
            except ValueError as error:  # such as a request that has not arrived yet, which is an answer too
                return {"lines": [(str(error), None)]}
        case {"do": "search", "query": str(query)}:
            return {"hits": search(view.trace.log, query)}
        case {"do": "label", "pool": str(pool), "first": int(first), "count": int(count)}:
            view.feed.labelled[pool] = range(first, first + count)
        case {"do": "overview"}:
            pools, buffers = view.feed.overview()
            return {"pools": pools, "events": view.total, "buffers": buffers}
        case {"do": "prepare"}:
            with view.lock:
                return {"more": view.feed.prepare(view.cursor, view.total)}
        case {"do": "save"}:
            view.widen()
            view.save()
    return None

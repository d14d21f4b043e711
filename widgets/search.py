"""Looking for text through a whole trace. The browser searches only the events that it holds."""

from typing import Any

from kvscope.analysis.state import State
from kvscope.log import events as ev
from kvscope.log.store import EventLog
from kvscope.widgets.selection import node_key

MOST, CONTEXT = 50, 30


def search(log: EventLog, query: str) -> list[dict[str, Any]]:
    """The first requests whose name, prompt or reply holds `query`, and nodes of no request that do."""
    words, query = State(), query.lower()
    running: dict[str, tuple[int, list[int]]] = {}
    hits: list[dict[str, Any]] = []

    def consider(kind: str, name: ev.Name, index: int, tokens: list[int]) -> None:
        text = words.text(tokens)
        at = text.lower().find(query)
        if at >= 0 or query in str(name).lower():
            excerpt = text[max(0, at - CONTEXT) : max(at, 0) + len(query) + CONTEXT].strip()
            selection = {kind: node_key(name)}
            hits.append({"kind": kind, "text": f"{name}: {excerpt}", "index": index, "selection": selection})

    for index, event in enumerate(log):
        if isinstance(event, ev.Vocab):
            words.apply(event)
        elif isinstance(event, ev.Request):
            running[event.request] = index, list(event.tokens)
        elif isinstance(event, ev.Append) and event.request in running:
            running[event.request][1].extend(event.tokens)
        elif isinstance(event, ev.Finish) and event.request in running:
            consider("request", event.request, *running.pop(event.request))
        elif isinstance(event, ev.Store) and event.request is None and event.tokens:
            consider("node", event.node, index, event.tokens)
        if len(hits) == MOST:
            break
    for name, (index, tokens) in running.items():
        consider("request", name, index, tokens)
    return sorted(hits, key=lambda hit: hit["index"])[:MOST]

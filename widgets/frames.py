"""Events as frames for the browser: a sentence, what to highlight, and patches to the rows that panes draw.

The browser applies and undoes these patches. It never works out what an event means.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from kvscope.analysis.history import History
from kvscope.analysis.narration import SILENT, copy_kind, narrate
from kvscope.analysis.ranks import difference
from kvscope.analysis.state import Change, State
from kvscope.analysis.steps import StepSummary
from kvscope.log import events as ev
from kvscope.widgets.selection import node_key

Row = dict[str, Any]
Patch = tuple[str, Any, Row | None]
"""A table, a key, and the fields that changed; None deletes the row."""

SHOWN_TOKENS = 64
FEW_BLOCKS = 8192
"""Past this many blocks in use, each shows only its first tokens: all of them would be tens of megabytes."""


class Reel:
    """Frames from event `first` on. `base` gives the rows as they stand before it."""

    def __init__(self, history: History, first: int) -> None:
        self._history = history
        self._state = state = history.seek(first)
        self._rows: dict[tuple[str, Any], Row] = {}
        self._summaries: dict[tuple[int, int], StepSummary] = defaultdict(StepSummary)  # by step and rank
        self.first = first
        self.frames: list[Row] = []
        self._most = SHOWN_TOKENS if sum(map(len, state.blocks.values())) <= FEW_BLOCKS else 3
        blocks = [(pool, list(blocks)) for pool, blocks in state.blocks.items()]
        self.base = self._patches(state.pools, blocks, state.requests, state.nodes)

    @property
    def stop(self) -> int:
        return self._state.count

    def extend(self, stop: int) -> None:
        for event, change in self._history.advance(self._state, stop):
            self.frames.append(self._frame(event, change))
            if event.step is not None:
                self._summaries[event.step, event.rank].add(event, change, self._state)

    def part(self, start: int) -> Row:
        """The frames from event `start` on, with a sentence for each step that the reel holds whole."""
        frames, log = self.frames[start - self.first :], self._history.log
        steps = {(frame["step"], frame["rank"]) for frame in frames if "step" in frame}
        cut = {log[index].step for index in (self.first - 1, self.stop) if 0 <= index < len(log)}
        summaries = [
            (step, rank, str(self._summaries[step, rank])) for step, rank in steps if step not in cut
        ]
        return {"first": start, "frames": frames, "summaries": sorted(summaries)}

    def _frame(self, event: ev.Event, change: Change) -> Row:
        state = self._state
        frame: Row = {"op": event.op, "step": event.step, "t": event.t, "at": event.at, "rank": event.rank}
        frame["say"] = narrate(event, change, state)
        if isinstance(event, SILENT):
            frame["silent"] = True
            if isinstance(event, ev.Timing):
                frame["timing"] = (event.launch, event.start, event.end)
        else:
            frame |= {name: getattr(event, name, None) for name in ("event", "launch")}
            frame["node"] = node_key(getattr(event, "node", None))
            frame["inferred"] = getattr(event, "inferred", False) or None
            frame["pool"] = event.pool if isinstance(event, ev.Store | ev.Evict) else None
            frame["stream"] = None if isinstance(event, ev.Sync) else getattr(event, "stream", None)
            frame["request"] = getattr(event, "request", None) or getattr(event, "holder", None)
            frame["follows"] = change.follows
            frame["label"] = _label(event, state)
            frame["touch"] = [(pool, _runs(blocks)) for pool, blocks in change.touched] or None
            frame["landed"] = [flight.index for flight in change.landed] or None
            frame["patches"] = self._patches(
                [event.pool] if isinstance(event, ev.Pool) else (),
                () if isinstance(event, ev.Read) else change.touched,
                change.requests,
                _nodes_changed(event, change, state),
            )
        return {name: value for name, value in frame.items() if value is not None}

    def _patches(
        self,
        pools: Iterable[str],
        blocks: Iterable[tuple[str, list[int]]],
        requests: Iterable[str],
        nodes: Iterable[ev.Name],
    ) -> list[Patch]:
        state = self._state
        rows: list[Patch] = [("pools", name, _pool_row(state.pools[name])) for name in pools]
        rows += [(f"blocks/{p}", n, _block_row(state, p, n, self._most)) for p, some in blocks for n in some]
        rows += [("requests", name, _request_row(state, name)) for name in requests]
        rows += [("nodes", node_key(name), _node_row(state, name, self._most)) for name in nodes]
        if nodes:
            rows += [("resident", pool, {"count": count}) for pool, count in state.resident.items()]
        patches: list[Patch] = []
        for table, key, row in rows:
            old = self._rows.get((table, key))
            if row is None:
                if self._rows.pop((table, key), None):
                    patches.append((table, key, None))
            elif row != old:
                self._rows[table, key] = row
                patches.append((table, key, {k: v for k, v in row.items() if v != old[k]} if old else row))
        return patches


def _nodes_changed(event: ev.Event, change: Change, state: State) -> Iterable[ev.Name]:
    if isinstance(event, ev.Store | ev.Evict) and change.node:
        return [event.node, *state.twins.get(change.node.prefix, ())]
    return state.nodes if isinstance(event, ev.Pool) and event.numbered else ()  # a new rank lacks them all


def _label(event: ev.Event, state: State) -> str | None:
    if isinstance(event, ev.Copy):
        return copy_kind(event, state)
    if isinstance(event, ev.Access) and event.request is None and not event.anonymous:
        return "pad"
    return "poll" if isinstance(event, ev.Sync) and event.poll else None


def _runs(blocks: list[int]) -> list[list[int]]:
    """As [first, last] pairs: a long context is mostly a few runs."""
    runs: list[list[int]] = []
    for block in sorted(blocks):
        if runs and block <= runs[-1][1] + 1:
            runs[-1][1] = block
        else:
            runs.append([block, block])
    return runs


def _pool_row(pool: ev.Pool) -> Row:
    return {
        "blocks": pool.blocks,
        "blockSize": pool.block_size,
        "tier": pool.tier,
        "rank": pool.rank,
        "numbered": pool.numbered,
        "layout": pool.layout,
    }


def _block_row(state: State, pool: str, number: int, most: int) -> Row | None:
    block = state.blocks[pool].get(number)
    if block is None:
        return None
    return {
        "status": block.status,
        "refs": len(block.holders),
        "locks": block.locks,
        "holders": block.holders[:8],
        "pieces": state.pieces(block.tokens[:most]),
        "filled": len(block.tokens),
        "request": block.request,
        "start": block.start,
        "flight": "in" if block.inbound else "out" if block.outbound else None,
    }


def _request_row(state: State, name: str) -> Row | None:
    request = state.requests.get(name)
    if request is None:
        return None
    lookups = request.lookups.values()
    return {
        "order": request.arrived,
        "status": request.status,
        "finished": request.finished,
        "length": len(request.tokens),
        "prompt": state.text(request.tokens[max(0, request.prompt - 48) : request.prompt]),
        "reply": state.text(request.tokens[max(request.prompt, len(request.tokens) - 16) :]),
        "identity": json.dumps(request.identity) if request.identity else None,
        "tables": [(pool, list(table)) for pool, table in request.tables.items()],
        "hits": [hit for lookup in lookups for hit in lookup.hits.items()] if lookups else None,
        "paths": [list(map(node_key, lookup.nodes)) for lookup in lookups],
        "partials": [(node_key(one.partial), one.partial_tokens) for one in lookups if one.partial_tokens],
    }


def _node_row(state: State, name: ev.Name, most: int) -> Row | None:
    node = state.nodes.get(name)
    if node is None:
        return None
    return {
        "parent": node_key(node.parent),
        "rank": node.rank,
        "differs": None if state.tree_only else difference(state, node),
        "pieces": state.pieces(node.tokens[:most]),
        "length": len(node.tokens),
        "identity": json.dumps(node.identity, sort_keys=True) if node.identity else None,
        "copies": list(node.blocks.items()),
        "repeats": list(node.repeats.items()),
    }

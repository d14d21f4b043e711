"""Events as frames for the browser: a sentence, what to highlight, and patches to the rows that panes draw.

The browser applies and undoes these patches. It never works out what an event means.
"""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvscope.analysis.history import History, fork
from kvscope.analysis.narration import SILENT, copy_kind, narrate
from kvscope.analysis.parts import Change
from kvscope.analysis.state import State
from kvscope.analysis.steps import StepSummary
from kvscope.log import events as ev
from kvscope.widgets.rows import Row, block_row, changes, node_row, pool_row, request_row
from kvscope.widgets.selection import node_key

Patch = tuple[str, Any, Row | None]
"""A table, a key, and the fields that changed; None deletes the row."""

_LEAVE_BLOCKS = (ev.Read, ev.Table, ev.Store, ev.Evict)


class Reel:
    """Frames from event `first` on. `base` gives the rows as they stand before it.

    If more than `most` blocks and nodes are in use, `base` is partial: it gains each one as a frame first
    touches it or `know` asks for it, and `codes` gives the status of all the rest.
    """

    def __init__(self, history: History, first: int, most: int) -> None:
        self._history = history
        self._state = state = history.seek(first)
        self._rows: dict[tuple[str, Any], Row] = {}
        self._known: set[tuple[str | None, ev.Name]] = set()  # blocks by pool, and nodes under None
        self._summaries: dict[tuple[int, int], StepSummary] = defaultdict(StepSummary)  # by step and rank
        self._origin: State | None = None
        self.first = first
        self.frames: list[Row] = []
        self.partial: Row | None = None
        if len(state.nodes) + sum(map(len, state.blocks.values())) <= most:
            blocks = [(pool, list(blocks)) for pool, blocks in state.blocks.items()]
            self.base = self._patches(state.pools, blocks, state.requests, list(state.nodes))
        else:
            self.base = self._patches(state.pools, (), state.requests, ())
            self._origin, self._state = state, fork(state)
            codes = [(pool, _packed(history.statuses[pool].at(first))) for pool in state.pools]
            self.partial = {"codes": codes, "nodes": len(state.nodes), "latest": node_key(state.latest)}
            self.know(nodes=[state.latest])

    @property
    def stop(self) -> int:
        return self._state.count

    def extend(self, stop: int) -> None:
        for event, change in self._history.advance(self._state, stop):
            self.frames.append(self._frame(event, change))
            if event.step is not None:
                self._summaries[event.step, event.rank].add(event, change, self._state)

    def know(
        self, blocks: Iterable[tuple[str, Iterable[int]]] = (), nodes: Iterable[ev.Name | None] = ()
    ) -> None:
        """Put these in `base`, with each node's blocks and ancestors. No frame has touched a new one."""
        origin, known = self._origin, self._known
        if origin is None:
            return
        blocks, rows = list(blocks), []
        for name in nodes:
            while name is not None and (None, name) not in known:
                known.add((None, name))
                if node := origin.nodes.get(name):
                    rows.append(("nodes", node_key(name), node_row(origin, name)))
                    blocks += [(pool, [block]) for pool, block in node.blocks.items() if block is not None]
                    name = node.parent
        for pool, numbers in blocks:
            for number in numbers:
                if (pool, number) not in known and pool in origin.pools:
                    known.add((pool, number))
                    rows.append((f"blocks/{pool}", number, block_row(origin, pool, number)))
        self.base += self._differences(rows)

    def know_selection(self, selection: dict[str, Any]) -> None:
        if (origin := self._origin) is None:
            return
        places = [(selection["pool"], selection["block"])] if "block" in selection else []
        nodes = [selection.get("node")]
        if request := origin.requests.get(selection.get("request", "")):
            nodes += [name for lookup in request.lookups.values() for name in (*lookup.nodes, lookup.partial)]
            for pool, table in request.tables.items() if "position" in selection else ():
                entry = selection["position"] // origin.pools[pool].block_size
                places += [(pool, block) for block in table[entry : entry + 1]]
        nodes += [block.node for pool, n in places if (block := origin.blocks.get(pool, {}).get(n))]
        self.know([(pool, [block]) for pool, block in places], nodes)

    def part(self, start: int, rows: int) -> Row:
        """The frames from event `start` on, the base from `rows` on, and each whole step's sentence."""
        frames, log = self.frames[start - self.first :], self._history.log
        steps = {(frame["step"], frame["rank"]) for frame in frames if "step" in frame}
        cut = {log[index].step for index in (self.first - 1, self.stop) if 0 <= index < len(log)}
        summaries = [
            (step, rank, str(self._summaries[step, rank])) for step, rank in steps if step not in cut
        ]
        return {"first": start, "base": self.base[rows:], "frames": frames, "summaries": sorted(summaries)}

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
            nodes = _nodes_changed(event, change, state, self._origin is None)
            blocks = () if isinstance(event, _LEAVE_BLOCKS) else change.touched
            if isinstance(event, ev.Lookup):
                self.know(nodes=[*event.nodes, event.partial])
            elif not isinstance(event, ev.Read | ev.Table):
                self.know(change.touched, [*nodes, change.node.parent if change.node else None])
            pools = [event.pool] if isinstance(event, ev.Pool) else ()
            frame["patches"] = self._patches(pools, blocks, change.requests, nodes) or None
        return {name: value for name, value in frame.items() if value is not None}

    def _patches(
        self,
        pools: Iterable[str],
        blocks: Iterable[tuple[str, list[int]]],
        requests: Iterable[str],
        nodes: Iterable[ev.Name],
    ) -> list[Patch]:
        state = self._state
        rows: list[Patch] = [("pools", name, pool_row(state.pools[name])) for name in pools]
        rows += [(f"blocks/{pool}", n, block_row(state, pool, n)) for pool, some in blocks for n in some]
        rows += [("requests", name, request_row(state, name)) for name in requests]
        rows += [("nodes", node_key(name), node_row(state, name)) for name in nodes]
        if nodes or pools:
            counts = state.resident.items()
            rows += [("resident", pool, {"count": n}) for pool, n in counts if not state.pools[pool].numbered]
        return self._differences(rows)

    def _differences(self, rows: list[Patch]) -> list[Patch]:
        patches: list[Patch] = []
        for table, key, row in rows:
            old = self._rows.get((table, key))
            if row is None:
                if self._rows.pop((table, key), None):
                    patches.append((table, key, None))
            elif row != old:
                self._rows[table, key] = row
                patches.append((table, key, changes(old, row) if old else row))
        return patches


def _nodes_changed(event: ev.Event, change: Change, state: State, complete: bool) -> list[ev.Name]:
    if isinstance(event, ev.Store | ev.Evict) and change.node:
        return [event.node, *(state.twins.get(change.node.prefix, ()) if state.ranked else ())]
    # A new rank lacks them all.
    return list(state.nodes) if isinstance(event, ev.Pool) and state.ranked and complete else []


def _packed(codes: np.ndarray) -> str:
    """Four blocks to a byte, the first in its lowest bits."""
    fours = np.append(codes, np.zeros(-len(codes) % 4, np.uint8)).view("<u4")
    return b64encode((fours | fours >> 6 | fours >> 12 | fours >> 18).astype(np.uint8).tobytes()).decode()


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

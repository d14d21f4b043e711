"""A trace as labelled arrays. docs/traces.md lists the variables."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import numpy as np
import xarray as xr

from kvscope.analysis.state import State
from kvscope.analysis.totals import FREE, SINK, STATES, Steps, Totals, find_steps
from kvscope.log.events import Lookup, Request
from kvscope.log.store import EventLog

MAX_BYTES = 1 << 30
NONE = -1


def to_xarray(log: EventLog, steps: slice | None = None) -> xr.Dataset:
    found = find_steps(log)
    rows = _choose(found, steps)
    stop = rows[-1] + 1
    found = Steps(found.labels[:stop], found.ends[:stop], found.real)
    requests, width, totals = _measure(log, found, rows)
    pools = [blocks.pool for blocks in totals.pools.values()]
    depth = max((pool.blocks for pool in pools if pool.numbered), default=0)
    each = len(pools) * (5 * depth + 8 * len(requests) * width + 40) + 32 * len(totals.slots)
    fixed = 8 * depth + len(pools) * (5 * depth + 8 * len(requests))
    if (size := fixed + each * len(rows)) > MAX_BYTES:
        first = found.labels[rows[0]]
        advice = (
            f"ask for fewer steps, as in steps=slice({first}, {first + 9}) or steps=slice(None, None, 100)"
            if len(rows) > 1
            else "its pools or block tables are too large for even one step"
        )
        raise ValueError(
            f"this dataset would take {size / 2**30:,.1f} GiB, over the limit of {MAX_BYTES >> 30} GiB: "
            f"{advice}. trace.plot has no such limit"
        )
    state, references, tables = _sample(totals, rows, depth, requests, width)

    hits = np.zeros((len(requests), len(pools)), np.int64)
    looked_up = np.zeros(len(requests), np.int64)
    for hit in totals.hits:
        if hit.row in rows:
            hits[requests[hit.request]] += [hit.tokens.get(pool.pool, 0) for pool in pools]
            looked_up[requests[hit.request]] += hit.length
    routes = list(totals.slots)
    shape = (len(rows), len(routes))
    slots = np.array([[totals.slots[route][row] for route in routes] for row in rows], np.int64)
    moved = np.array([[totals.bytes[route].get(row, 0) for route in routes] for row in rows], float)
    occupancy = np.array([[counts[row] for counts in totals.occupancy.values()] for row in rows], np.int64)
    meanings = " ".join(name.replace(" ", "_") for name in STATES)
    flags = {"flag_values": list(range(len(STATES))), "flag_meanings": meanings}
    return xr.Dataset(
        {
            "block_state": (("step", "pool", "block"), state, flags),
            "references": (("step", "pool", "block"), references),
            "occupancy": (("step", "pool", "state"), occupancy.reshape(len(rows), len(pools), len(STATES))),
            "block_table": (("step", "pool", "request", "logical_block"), tables),
            "hit_tokens": (("request", "pool"), hits),
            "lookup_tokens": ("request", looked_up),
            "transfer_slots": (("step", "route"), slots.reshape(shape)),
            "transfer_bytes": (("step", "route"), moved.reshape(shape)),
        },
        coords={
            "step": [found.labels[row] for row in rows],
            "event": ("step", [found.ends[row] for row in rows]),
            "pool": _names([pool.pool for pool in pools]),
            "tier": ("pool", _names([pool.tier for pool in pools])),
            "capacity": ("pool", [pool.blocks for pool in pools]),
            "block_size": ("pool", [pool.block_size for pool in pools]),
            "block": np.arange(depth),
            "state": list(STATES),
            "request": _names(list(requests)),
            "logical_block": np.arange(width),
            "route": _names(routes),
        },
        attrs={"step_unit": "engine step" if found.real else "event"},
    )


def _names(names: list[str]) -> np.ndarray:
    return np.array(names, object)  # a fixed-width array would pad every name to the longest


def _choose(found: Steps, steps: slice | None) -> range:
    """The rows of a slice of step labels. As in xarray's `sel`, both ends count."""
    steps = slice(None) if steps is None else steps
    if not isinstance(steps, slice) or (steps.step is not None and steps.step < 1):
        raise ValueError(f"steps must be a rising slice, such as slice(10, 20), not {steps!r}")
    start = 0 if steps.start is None else bisect_left(found.labels, steps.start)
    stop = len(found.labels) if steps.stop is None else bisect_right(found.labels, steps.stop)
    if start >= stop:
        has = f"steps {found.labels[0]} to {found.labels[-1]}" if found.labels else "no events"
        raise ValueError(f"no step lies in {steps}: this trace has {has}")
    return range(start, stop, steps.step or 1)


def _tables(state: State) -> Iterator[tuple[str, str, list[int]]]:
    for name, request in state.requests.items():
        if request.held or not request.finished:
            yield from ((name, pool, table) for pool, table in request.tables.items() if table)


def _measure(log: EventLog, steps: Steps, rows: range) -> tuple[dict[str, int], int, Totals]:
    """The requests that appear in the chosen steps, and their longest table, before any array is made."""
    totals, width = Totals(log, steps), 0
    appears: dict[str, bool] = {}
    for row, event, _ in totals.walk():
        if isinstance(event, Request):
            appears[event.request] = row in rows
        elif isinstance(event, Lookup) and row in rows:
            appears[event.request] = True
        elif event is None and row in rows:
            for name, _pool, table in _tables(totals.state):
                appears[name], width = True, max(width, len(table))
    return {name: number for number, name in enumerate(filter(appears.get, appears))}, width, totals


def _sample(
    measured: Totals, rows: range, depth: int, requests: dict[str, int], width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    pools = {name: number for number, name in enumerate(measured.pools)}
    state = np.empty((len(rows), len(pools), depth), np.int8)
    references = np.empty(state.shape, np.int32)
    tables = np.full((len(rows), len(pools), len(requests), width), NONE, np.int64)
    state_now, references_now = np.zeros(state.shape[1:], np.int8), np.zeros(state.shape[1:], np.int32)
    for number, blocks in enumerate(measured.pools.values()):
        if not blocks.pool.numbered:
            state_now[number] = NONE
            continue
        state_now[number, blocks.pool.blocks :] = NONE
        state_now[number, [block for block, code in blocks.states.items() if code == SINK]] = SINK

    totals = Totals(measured.log, measured.steps)
    touched: dict[str, set[int]] = {name: set() for name in pools}
    for row, event, change in totals.walk():
        for pool, numbers in change.touched:
            touched[pool].update(numbers)
        if event is not None or row not in rows:
            continue
        for pool, blocks in totals.pools.items():
            held = totals.state.blocks[pool]
            numbers = [number for number in touched[pool] if 0 <= number < min(blocks.pool.blocks, depth)]
            state_now[pools[pool], numbers] = [blocks.states.get(number, FREE) for number in numbers]
            references_now[pools[pool], numbers] = [len(held[n].holders) if n in held else 0 for n in numbers]
            touched[pool].clear()
        place = rows.index(row)
        state[place], references[place] = state_now, references_now
        for request, pool, table in _tables(totals.state):
            tables[place, pools[pool], requests[request], : len(table)] = table
    return state, references, tables

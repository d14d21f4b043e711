"""What the panes have selected, as a plain dict."""

import re
from operator import index
from typing import Any

from kvscope.analysis.checks import Finding
from kvscope.analysis.history import History
from kvscope.log import events as ev
from kvscope.log.store import EventLog

_NUMBERS = ("position", "block", "offset", "finding")
_KEYS = ("request", "pool", "node", "events", *_NUMBERS)


def node_key(name: ev.Name | None) -> ev.Name | None:
    """JavaScript would round a 64-bit hash, so it travels as text, spelled as a BigInt is."""
    return f"{name}n" if isinstance(name, int) and abs(name) >= 1 << 53 else name


def for_browser(selection: dict[str, Any]) -> dict[str, Any]:
    return selection | {"node": node_key(selection["node"])} if "node" in selection else selection


def from_browser(selection: dict[str, Any]) -> dict[str, Any]:
    key = selection.get("node")
    hashed = isinstance(key, str) and re.fullmatch(r"(-?\d{16,20})n", key)
    return selection | {"node": int(hashed[1])} if hashed else selection


class Selections:
    """Checks selections against the pools and requests of a log."""

    def __init__(self, log: EventLog, history: History | None = None) -> None:
        self._history = history or History(log)

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        selection = {key: value for key, value in given.items() if value is not None}
        for key, value in selection.items():
            if key not in _KEYS:
                raise ValueError(f"a selection has no {key!r}; it takes {', '.join(_KEYS)}")
            if key in _NUMBERS:
                if not hasattr(value, "__index__") or value < 0:
                    raise ValueError(f"a selection's {key} is a number from 0 up, got {value!r}")
                selection[key] = index(value)
        if "events" in selection:
            selection["events"] = [index(event) for event in selection["events"]]
        if not isinstance(selection.get("node", 0), int | str):
            raise ValueError(f"a selection's node is a name or a number, got {selection['node']!r}")
        if not selection:
            return selection
        pools, requests = self._declared()
        if "request" in selection:
            name = selection["request"] = getattr(selection["request"], "name", selection["request"])
            if name not in requests:
                raise ValueError(f"this trace has no request {name!r}")
        elif "position" in selection:
            raise ValueError("a position needs a request")
        if "block" in selection:
            selection.setdefault("pool", next(iter(pools), None))
        if "pool" in selection:
            pool = pools.get(selection["pool"])
            if pool is None:
                raise ValueError(f"this trace has no pool {selection['pool']!r}; it has {', '.join(pools)}")
            for key, size in (("block", pool.blocks), ("offset", pool.block_size)):
                if key in selection and selection[key] >= size:
                    raise ValueError(f"the {pool.pool} pool has {key}s 0-{size - 1}, not {selection[key]}")
        return selection

    def of_finding(self, finding: Finding, among: list[Finding]) -> dict[str, Any]:
        pools, requests = self._declared()
        selection: dict[str, Any] = {"events": [site.index for site in finding.sites]}
        if finding.request in requests:
            selection |= {"request": finding.request, "position": finding.position}
        pool = pools.get(finding.pool or "")
        if pool and finding.block is not None and 0 <= finding.block < pool.blocks:
            offset = None if finding.slot is None else finding.slot % pool.block_size
            selection |= {"pool": pool.pool, "block": finding.block, "offset": offset}
        for number, other in enumerate(among):
            if (other.kind, other.sites) == (finding.kind, finding.sites):
                selection["finding"] = number
        return {key: value for key, value in selection.items() if value is not None}

    def _declared(self) -> tuple[dict[str, ev.Pool], set[str]]:
        self._history.read(len(self._history.log))
        return self._history.pools, self._history.requests

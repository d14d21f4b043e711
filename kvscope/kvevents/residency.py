"""Which blocks one publisher's cache holds, and the kvscope events that say so."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from kvscope.kvevents.changes import DEVICE, UNPLACED, Change, Cleared, Created, Moved, Removed, Stored
from kvscope.log.chunks import TraceError
from kvscope.log.events import MAX_BLOCK_SIZE, Event, Evict, Pool, Store

TIERS = {DEVICE: "device", "CPU": "host", "CPU_PINNED": "host"}
"""Every other medium is storage."""

MAX_POOLS, MAX_MEDIUM = 256, 128
"""Of one publisher. Each removal looks into every pool, and each event that a hash becomes names its own."""

MAX_WAITING = 1 << 12
"""How many events may wait for the first stored block, which tells the size of a pool's blocks."""

NO_TOKENS = "Some blocks came without tokens of their own, so their place in the tree is not known."
RESET = "A reset is shown as emptying every tier, but vLLM may keep what it has offloaded."


class Residency:
    def __init__(self, rank: int, unobserved: Callable[[str], None], lost: Callable[[str], None]) -> None:
        self.rank = rank
        self.whole = False
        """Whether every block in the cache was heard of."""
        self.repeated = False
        """Whether a block was ever announced while it was cached."""
        self.stored = self.removed = 0
        self._unobserved, self._lost = unobserved, lost
        self._block_size = 0  # of the first block that came with tokens
        self._declared: dict[str, Pool] = {}
        self._pools: dict[str, dict[str, int]] = {}  # copies by node, oldest first
        self._placed: set[str] = set()  # the nodes in the tree whose parent and tokens have been given
        self._events: list[Event] = []

    @property
    def resident(self) -> dict[str, int]:
        return {pool: sum(copies.values()) for pool, copies in self._pools.items()}

    def apply(self, changes: list[Change], origin: str) -> list[Event]:
        """The events for one batch. A pool is declared once, so they wait until its block size is known."""
        waiting = len(self._events)
        for change in changes:
            match change:
                case Stored():
                    self._stored(change)
                case Removed():
                    self._removed(change)
                case Moved():
                    node = change.hash + self._suffix(change.group)
                    source = self._pool(change.source, change.group)
                    known = any(self._holders(node))
                    self._store(node, self._pool(change.target, change.group), None if known else UNPLACED)
                    self._evict(node, source, "moved")
                case Created():
                    for medium, blocks in change.capacities.items():
                        self._pool(medium, change.group, blocks=blocks)
                case Cleared():
                    self._clear()
        for event in self._events[waiting:]:
            event.at = origin
        if self._block_size or self.stored or len(self._events) > MAX_WAITING:
            return self.release()
        return []

    def release(self) -> list[Event]:
        """All events that have not been handed out."""
        events, self._events = self._events, []
        for event in events:
            if isinstance(event, Pool):
                event.block_size = min(event.block_size or self._block_size or 1, MAX_BLOCK_SIZE)
        return events

    def _stored(self, change: Stored) -> None:
        suffix, tokens = self._suffix(change.group), change.tokens
        size = len(tokens[0]) if tokens else 0
        pool = self._pool(change.medium, change.group, size)
        self._block_size = self._block_size or size
        if 0 < (declared := self._declared[pool].block_size) < size:
            self._unobserved(
                f"Blocks in {json.dumps(pool)} hold more tokens than the {declared} that it was declared "
                "with: no whole block had been stored by then."
            )
        parent = None if change.parent is None else change.parent + suffix
        identity = {} if parent in self._placed else change.identity
        for number, name in enumerate(change.hashes):
            node = name + suffix
            if node in self._placed:
                self._store(node, pool)
            elif tokens is None:
                self._unobserved(NO_TOKENS)
                self._store(node, pool, UNPLACED)
            else:
                self._placed.add(node)
                self._store(node, pool, parent, tokens[number], identity)
            parent, identity = node, {}

    def _removed(self, change: Removed) -> None:
        suffix, pool = self._suffix(change.group), self._pool(change.medium or DEVICE, change.group)
        for name in change.hashes:
            node = name + suffix
            self._evict(node, pool if change.medium else next(self._holders(node), pool), "removed")

    def _store(
        self,
        node: str,
        pool: str,
        parent: str | None = None,
        tokens: list[int] | None = None,
        identity: dict[str, Any] | None = None,
    ) -> None:
        held = self._pools[pool]
        copies = held[node] = held.get(node, 0) + 1
        self.stored += 1
        self.repeated = self.repeated or copies > 1
        self._events.append(
            Store(
                node, pool, None, parent, tokens or [], identity=identity or {}, copies=copies, rank=self.rank
            )
        )

    def _evict(self, node: str, pool: str, reason: str) -> None:
        held = self._pools[pool]
        copies = held.get(node, 0)
        if copies > 1:
            held[node] -= 1
        elif copies:
            del held[node]
            if not any(self._holders(node)):
                self._placed.discard(node)
        elif self.whole:
            self._lost(f"Blocks left {json.dumps(pool)} that were never announced there.")
        else:
            self._unobserved(
                f"Some blocks that left {json.dumps(pool)} predate the stream, a gap in it or a reset."
            )
        self.removed += 1
        self._events.append(Evict(node, pool, reason, copies=max(copies - 1, 0), rank=self.rank))

    def _clear(self) -> None:
        for pool, held in self._pools.items():
            if held and self._declared[pool].tier != "device":
                self._unobserved(RESET)
            self._events += [Evict(node, pool, "cleared", rank=self.rank) for node in reversed(held)]
            held.clear()
        self._placed.clear()
        # vLLM sends this for its device pool, and may keep what it has offloaded.
        self.whole = len(self._pools) < 2 and self.whole

    def _holders(self, node: str) -> Iterator[str]:
        return (pool for pool, held in self._pools.items() if node in held)

    def _suffix(self, group: int) -> str:
        return (f"/{group}" if group else "") + (f"@{self.rank}" if self.rank else "")

    def _pool(self, medium: str, group: int, block_size: int = 0, blocks: int = 0) -> str:
        name = medium.replace("@", " ") + self._suffix(group)  # only a rank follows an @
        if name not in self._pools:
            if len(medium) > MAX_MEDIUM:
                raise TraceError(f"the name of a medium is longer than {MAX_MEDIUM} characters")
            if len(self._pools) >= MAX_POOLS:
                raise TraceError(f"rank {self.rank} has more than {MAX_POOLS} pairs of medium and group")
            self._pools[name] = {}
            tier = TIERS.get(medium, "storage")
            self._declared[name] = Pool(name, blocks, block_size, tier, numbered=False, rank=self.rank)
            self._events.append(self._declared[name])
        return name

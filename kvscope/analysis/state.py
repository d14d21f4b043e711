"""The cache as it stands after some events: blocks, block tables, the reuse tree and copies in flight.

This describes; it does not judge. It takes any valid log, however wrong the engine that wrote it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from kvscope.analysis.ordering import Ordering, lane_of
from kvscope.analysis.tables import Tables, splice
from kvscope.analysis.words import mend
from kvscope.log import events as ev
from kvscope.log.events import CACHE, Name

KEEP_FINISHED = 6
"""How many finished requests stay listed after they have let go of their blocks."""

LABELS = 1 << 48
"""Tokens from here up are the keyed labels of a private trace."""


class Block(Struct, array_like=True):
    holders: list[str] = []  # one entry a reference
    tokens: list[int | None] = []  # by slot; None is unwritten, or not known
    request: str | None = None  # whose KV was last put here
    start: int = 0  # the position that its first slot stands for
    inbound: int = 0  # copies in flight
    outbound: int = 0

    @property
    def locks(self) -> int:
        return len(self.holders) - self.holders.count(CACHE)

    @property
    def status(self) -> str:
        """Exactly one of four, so that their totals add up to the pool."""
        if self.inbound or self.outbound:
            return "in flight"
        return "held" if self.locks else "cached" if self.holders else "free"


class Request(Struct, array_like=True):
    tokens: list[int]
    prompt: int
    identity: dict[str, Any]
    arrived: int  # the index of its first event
    status: str = "waiting"  # then "running", "preempted", or why it finished
    finished: bool = False
    held: int = 0
    computed: int = 0
    tables: dict[str, list[int]] = {}  # by pool; -1 where there is no block
    lookups: dict[int, ev.Lookup] = {}  # the latest, by rank


class Node(Struct, array_like=True):
    parent: Name | None
    tokens: list[int]
    identity: dict[str, Any]
    rank: int
    prefix: int  # a hash of its identity and all tokens up to its last, the same on every rank
    blocks: dict[str, int | None] = {}
    repeats: dict[str, int] = {}  # the number of copies, in each pool that has several

    def copies(self, pool: str) -> int:
        return self.repeats.get(pool, int(pool in self.blocks))


class Flight(Struct, array_like=True):
    """A copy that its host has issued and not yet seen done."""

    index: int
    rank: int
    src: str
    sources: list[int]
    dst: str
    targets: list[int]


@dataclass(slots=True)
class Change:
    """What one event did."""

    touched: list[tuple[str, list[int]]] = field(default_factory=list)  # blocks, by pool
    requests: list[str] = field(default_factory=list)  # whose state changed
    node: Node | None = None  # as it was stored or evicted
    landed: list[Flight] = field(default_factory=list)
    follows: int | None = None  # the record that a wait or sync is for


def _unspelled(token: int) -> str:
    return f" {token}" if token < LABELS else f" ·{token & 0xFFF:03x}"


class State(Struct):
    count: int = 0
    """How many events have been applied."""
    pools: dict[str, ev.Pool] = {}
    blocks: dict[str, dict[int, Block]] = {}  # free blocks are absent, unless a copy is in flight
    requests: dict[str, Request] = {}
    retired: list[str] = []
    nodes: dict[Name, Node] = {}
    twins: dict[int, list[Name]] = {}  # nodes by prefix
    resident: dict[str, int] = {}  # copies of nodes, by pool
    vocab: dict[int, str] = {}
    flights: dict[str, list[Flight]] = {}  # by lane, oldest first
    tables: Tables = msgspec.field(default_factory=Tables)
    ordering: Ordering = msgspec.field(default_factory=Ordering)
    explicit_tables: bool = False

    @property
    def tree_only(self) -> bool:
        """Whether no pool numbers its blocks, as in an engine's stream of KV events."""
        return not self.requests and not any(pool.numbered for pool in self.pools.values())

    def pieces(self, tokens: Sequence[int | None]) -> list[str]:
        vocab = self.vocab
        return mend(["" if t is None else vocab[t] if t in vocab else _unspelled(t) for t in tokens])

    def text(self, tokens: Sequence[int | None]) -> str:
        return "".join(self.pieces(tokens))

    def apply(self, event: ev.Event) -> Change:
        change = Change()
        match event:
            case ev.Access():
                self._access(event, change)
            case ev.Append() | ev.Rollback() | ev.Preempt() | ev.Finish() | ev.Lookup():
                self._progress(event, change)
            case ev.Ownership():
                self._ownership(event, change)
            case ev.Record() | ev.Wait() | ev.Sync():
                self._order(event, change)
            case ev.Copy():
                self._copy(event, change)
            case ev.Table():
                self.explicit_tables = True
                self.tables.apply(event)
                change.touched.append((event.pool, event.blocks))
                self._map(event.request, event.pool, event.start, event.blocks, change)
            case ev.Store() | ev.Evict():
                self._tree(event, change)
            case ev.Request():
                self.requests[event.request] = Request(
                    list(event.tokens), len(event.tokens), event.identity, self.count
                )
                change.requests.append(event.request)
            case ev.Vocab():
                self.vocab.update(zip(event.tokens, event.texts, strict=True))
            case ev.Pool():
                self.pools[event.pool], self.blocks[event.pool], self.resident[event.pool] = event, {}, 0
            case ev.End():
                for flights in self.flights.values():
                    self._land(flights, len(flights), change)
        self.count += 1
        return change

    def _progress(
        self, event: ev.Append | ev.Rollback | ev.Preempt | ev.Finish | ev.Lookup, change: Change
    ) -> None:
        request = self.requests.get(event.request)
        if request is None:
            return
        change.requests.append(event.request)
        match event:
            case ev.Append():
                request.tokens += event.tokens
                self._name_early_writes(event.request, len(event.tokens), change)
            case ev.Rollback():
                del request.tokens[event.length :]
                request.computed = min(request.computed, event.length)
            case ev.Preempt():
                request.status, request.computed = "preempted", 0
            case ev.Finish():
                request.status, request.finished = event.reason or "finished", True
                self._retire(event.request, change)
            case ev.Lookup():
                request.status, request.computed = "running", sum(event.hits.values())
                request.lookups[event.rank] = event

    def _name_early_writes(self, name: str, appended: int, change: Change) -> None:
        """A position may be written before its token is known."""
        request = self.requests[name]
        for position in range(len(request.tokens) - appended, min(len(request.tokens), request.computed)):
            for pool, table in request.tables.items():
                index, offset = divmod(position, size := self.pools[pool].block_size)
                if index < len(table):
                    self._fill(pool, table[index] * size + offset, request.tokens[position], name, position)
                    change.touched.append((pool, self._blocks_of(pool, [table[index] * size])))

    def _ownership(self, event: ev.Ownership, change: Change) -> None:
        blocks = self.blocks[event.pool]
        inside = [number for number in event.blocks if 0 <= number < self.pools[event.pool].blocks]
        change.touched.append((event.pool, inside))
        gained, lost = 0, set()
        for number in inside:
            block = blocks.setdefault(number, Block())
            if not isinstance(event, ev.Release):
                gained += 1
                block.holders.append(event.holder)
                if not isinstance(event, ev.Hold):
                    block.tokens, block.request = [], None
            elif event.holder in block.holders:
                gained -= 1
                block.holders.remove(event.holder)
                if event.holder not in block.holders:
                    lost.add(number)
            self._forget_if_free(event.pool, number)
        if request := self.requests.get(event.holder):
            request.held += gained
            if lost and event.pool in request.tables:
                table = request.tables[event.pool] = [
                    -1 if b in lost else b for b in request.tables[event.pool]
                ]
                while table and table[-1] == -1:
                    table.pop()
                change.requests.append(event.holder)
            self._retire(event.holder, change)

    def _access(self, event: ev.Access, change: Change) -> None:
        pool, request = self.pools[event.pool], self.requests.get(event.request or "")
        size = pool.block_size
        self.ordering.issue(self.count, event.stream, event.rank)
        if event.slots is None:
            table = self.tables.blocks(event, size)
        else:
            table = [
                slot // size for i, slot in enumerate(event.slots) if not i or not (event.start + i) % size
            ]
        used = table if event.slots is None else [slot // size for slot in event.slots]
        change.touched.append((event.pool, [b for b in dict.fromkeys(used) if 0 <= b < pool.blocks]))
        if event.anonymous and isinstance(event, ev.Write):
            for slot in self.tables.slots(event, size):
                self._fill(event.pool, slot, None, None, 0)
        if request is None or event.request is None:
            return
        if not self.explicit_tables:
            self._map(event.request, event.pool, event.start // size, table, change)
        if isinstance(event, ev.Write):
            slots = self.tables.slots(event, size)
            for position, slot in enumerate(slots, event.start):
                token = request.tokens[position] if position < len(request.tokens) else None
                self._fill(event.pool, slot, token, event.request, position)
            request.computed = max(request.computed, event.start + len(slots))
            request.status = request.status if request.finished else "running"
            change.requests.append(event.request)

    def _copy(self, event: ev.Copy, change: Change) -> None:
        self.ordering.issue(self.count, event.stream, event.rank)
        size = self.pools[event.src].block_size
        carried = []
        for slot in event.src_slots:
            number, offset = divmod(slot, size)
            source = self.blocks[event.src].get(number) or Block()
            token = source.tokens[offset] if offset < len(source.tokens) else None
            carried.append((token, source.request, source.start + offset))
        for slot, content in zip(event.dst_slots, carried, strict=False):
            self._fill(event.dst, slot, *content)
        sources, targets = (
            self._blocks_of(event.src, event.src_slots),
            self._blocks_of(event.dst, event.dst_slots),
        )
        change.touched += [(event.src, sources), (event.dst, targets)]
        if event.stream is not None:
            flight = Flight(self.count, event.rank, event.src, sources, event.dst, targets)
            self.flights.setdefault(lane_of(event.stream, event.rank), []).append(flight)
            self._count_flight(flight, 1)

    def _order(self, event: ev.Record | ev.Wait | ev.Sync, change: Change) -> None:
        if not isinstance(event, ev.Record) and event.event in self.ordering.marks:
            change.follows = self.ordering.marks[event.event].index
        self.ordering.apply(self.count, event)
        if isinstance(event, ev.Sync):
            host = self.ordering.host(event.rank)
            for lane, flights in self.flights.items():
                self._land(flights, sum(flight.index <= host.get(lane, -1) for flight in flights), change)

    def _tree(self, event: ev.Store | ev.Evict, change: Change) -> None:
        node, stores = self.nodes.get(event.node), isinstance(event, ev.Store)
        if isinstance(event, ev.Store) and (node is None or (event.tokens and not node.tokens)):
            node = self._place(event, node)
        if node is None:
            return
        change.node, before = node, node.copies(event.pool)
        if isinstance(event, ev.Store):
            node.blocks[event.pool] = event.block
        block = node.blocks.get(event.pool)
        copies = max(event.copies, 1) if stores else min(event.copies, before)
        self.resident[event.pool] += copies - before
        node.repeats.pop(event.pool, None)
        if copies > 1:
            node.repeats[event.pool] = copies
        elif not copies:
            node.blocks.pop(event.pool, None)
        if not node.blocks:
            self._remove(event.node)
        if block is not None:
            change.touched.append((event.pool, [block]))

    def _place(self, event: ev.Store, old: Node | None) -> Node:
        """`old` is the node as it stood, if it came without tokens."""
        owner = self.requests.get(event.request or "")
        identity = owner.identity if owner and event.parent is None else event.identity
        parent = None if event.parent is None else self.nodes.get(event.parent)
        stem = parent.prefix if parent else crc32(json.dumps(identity, sort_keys=True).encode())
        node = Node(event.parent, event.tokens, identity, event.rank, hash((stem, *event.tokens)))
        if not event.tokens and not self.pools[event.pool].numbered:  # nothing says whose twin it is
            node.prefix = crc32(str(event.node).encode())
        if old:
            node.blocks, node.repeats = old.blocks, old.repeats
            self._remove(event.node)
        self.nodes[event.node] = node
        self.twins.setdefault(node.prefix, []).append(event.node)
        return node

    def _remove(self, name: Name) -> None:
        prefix = self.nodes.pop(name).prefix
        self.twins[prefix].remove(name)
        if not self.twins[prefix]:
            del self.twins[prefix]

    def _map(self, name: str, pool: str, start: int, blocks: list[int], change: Change) -> None:
        request = self.requests.get(name)
        if request and request.tables.get(pool, [])[start : start + len(blocks)] != blocks:
            splice(request.tables.setdefault(pool, []), start, blocks)
            change.requests.append(name)

    def _fill(self, pool: str, slot: int, token: int | None, request: str | None, position: int) -> None:
        number, offset = divmod(slot, self.pools[pool].block_size)
        if block := self.blocks[pool].get(number):
            block.tokens += [None] * (offset + 1 - len(block.tokens))
            block.tokens[offset] = token
            if request is not None:
                block.request, block.start = request, position - offset

    def _blocks_of(self, pool: str, slots: list[int]) -> list[int]:
        size, total = self.pools[pool].block_size, self.pools[pool].blocks
        return [block for block in dict.fromkeys(slot // size for slot in slots) if 0 <= block < total]

    def _land(self, flights: list[Flight], count: int, change: Change) -> None:
        for flight in flights[:count]:
            self._count_flight(flight, -1)
            change.landed.append(flight)
            change.touched += [(flight.src, flight.sources), (flight.dst, flight.targets)]
        del flights[:count]

    def _count_flight(self, flight: Flight, sign: int) -> None:
        for number in flight.sources:
            self.blocks[flight.src].setdefault(number, Block()).outbound += sign
            self._forget_if_free(flight.src, number)
        for number in flight.targets:
            self.blocks[flight.dst].setdefault(number, Block()).inbound += sign
            self._forget_if_free(flight.dst, number)

    def _forget_if_free(self, pool: str, number: int) -> None:
        if self.blocks[pool][number].status == "free":
            del self.blocks[pool][number]

    def _retire(self, name: str, change: Change) -> None:
        request = self.requests[name]
        if request.finished and request.held <= 0 and name not in self.retired:
            self.retired.append(name)
            if len(self.retired) > KEEP_FINISHED:
                change.requests.append(self.retired.pop(0))
                del self.requests[change.requests[-1]]

"""The cache as it stands after some events: blocks, block tables, the reuse tree and copies in flight.

This describes; it does not judge. It takes any valid log, however wrong the engine that wrote it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import field

from kvscope.analysis.parts import Block, Change, Request
from kvscope.analysis.slots import Slots, spans
from kvscope.analysis.tables import Tables, splice, table_key
from kvscope.analysis.words import mend
from kvscope.log import events as ev

KEEP_FINISHED, KEEP_TABLES = 6, 64
"""How many finished requests that hold no block stay listed, and how many keep a table for late reads."""

LABELS = 1 << 48
"""Tokens from here up are the keyed labels of a private trace."""


def _unspelled(token: int) -> str:
    return f" {token}" if token < LABELS else f" ·{token & 0xFFF:03x}"


class State(Slots):
    requests: dict[str, Request] = field(default_factory=dict)
    retired: list[str] = field(default_factory=list)
    vocab: dict[int, str] = field(default_factory=dict)
    tables: Tables = field(default_factory=Tables)
    explicit_tables: bool = False

    @property
    def tree_only(self) -> bool:
        """Whether no pool numbers its blocks, as in an engine's stream of KV events."""
        return not self.requests and not any(pool.numbered for pool in self.pools.values())

    def pieces(self, tokens: Sequence[int | None]) -> list[str]:
        vocab = self.vocab
        pieces = ["" if t is None else vocab[t] if t in vocab else _unspelled(t) for t in tokens]
        return mend(pieces) if "\\x" in "".join(pieces) else pieces

    def text(self, tokens: Sequence[int | None]) -> str:
        return "".join(self.pieces(tokens))

    def apply(self, event: ev.Event) -> Change:
        change = Change()
        if rule := _RULES.get(type(event)):
            rule(self, event, change)
        self.count += 1
        return change

    def _pool(self, event: ev.Pool, change: Change) -> None:
        self._declare(event, change)
        self.blocks[event.pool] = {}

    def _vocab(self, event: ev.Vocab, change: Change) -> None:
        self.vocab.update(zip(event.tokens, event.texts, strict=True))

    def _arrive(self, event: ev.Request, change: Change) -> None:
        tokens = list(event.tokens)
        self.requests[event.request] = Request(tokens, len(tokens), event.identity, self.count)
        change.requests.append(event.request)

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
                if request.computed > len(request.tokens) - len(event.tokens):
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
                    self._fill(pool, table[index] * size + offset, [request.tokens[position]], name, position)
                    change.touched.append((pool, self._blocks_of(pool, [table[index] * size])))

    def _gain(self, event: ev.Ownership, change: Change) -> None:
        blocks, holder, wipes = self.blocks[event.pool], event.holder, not isinstance(event, ev.Hold)
        inside = self._inside(event.pool, event.blocks)
        change.touched.append((event.pool, inside))
        for number in inside:
            if (block := blocks.get(number)) is None:
                blocks[number] = Block([holder])
            else:
                block.holders.append(holder)
                if wipes:
                    block.tokens, block.request = [], None
        if request := self.requests.get(holder):
            request.held += len(inside)
            self._retire(holder, change)

    def _release(self, event: ev.Release, change: Change) -> None:
        blocks, holder = self.blocks[event.pool], event.holder
        inside = self._inside(event.pool, event.blocks)
        change.touched.append((event.pool, inside))
        dropped, lost = 0, set()
        for number in inside:
            if (block := blocks.get(number)) and holder in block.holders:
                dropped += 1
                block.holders.remove(holder)
                if holder not in block.holders:
                    lost.add(number)
                if not (block.holders or block.inbound or block.outbound):
                    del blocks[number]
        if request := self.requests.get(holder):
            request.held -= dropped
            if lost and event.pool in request.tables:
                table = [-1 if block in lost else block for block in request.tables[event.pool]]
                while table and table[-1] == -1:
                    table.pop()
                request.tables[event.pool] = table
                change.requests.append(holder)
            self._retire(holder, change)

    def _table(self, event: ev.Table, change: Change) -> None:
        self.explicit_tables = True
        self.tables.apply(event)
        change.touched.append((event.pool, event.blocks))
        self._map(event.request, event.pool, event.start, event.blocks, change)

    def _access(self, event: ev.Access, change: Change) -> None:
        pool, name, start = event.pool, event.request, event.start
        size, request = self.pools[pool].block_size, self.requests.get(name or "")
        if event.slots is None:
            table = self.tables.blocks(event, size)
            change.touched.append((pool, self._inside(pool, list(dict.fromkeys(table)))))
        else:
            change.touched.append((pool, self._blocks_of(pool, event.slots)))
        if request and name is not None and not self.explicit_tables:
            if event.slots is not None:
                table = [
                    slot // size for i, slot in enumerate(event.slots) if not i or not (start + i) % size
                ]
            self._map(name, pool, start // size, table, change)
        if not isinstance(event, ev.Write) or not (request or event.anonymous):
            return
        written = 0
        for at, slot, length in (
            _pages(table, start, event.size, size) if event.slots is None else spans(event.slots, size)
        ):
            tokens: list[Any] = request.tokens[start + at : start + at + length] if request else []
            if len(tokens) < length:
                tokens += [None] * (length - len(tokens))
            self._fill(pool, slot, tokens, name, start + at)
            written = at + length
        if request and name is not None:
            request.computed = max(request.computed, start + written)
            request.status = request.status if request.finished else "running"
            change.requests.append(name)

    def _cache(self, event: ev.Store, change: Change) -> None:
        owner = self.requests.get(event.request or "") if event.parent is None else None
        self._store(event, owner.identity if owner else event.identity, change)
        if event.block is not None and (block := self.blocks[event.pool].get(event.block)):
            block.node = event.node

    def _map(self, name: str, pool: str, start: int, blocks: list[int], change: Change) -> None:
        request = self.requests.get(name)
        if request and request.tables.get(pool, [])[start : start + len(blocks)] != blocks:
            splice(request.tables.setdefault(pool, []), start, blocks)
            change.requests.append(name)

    def _retire(self, name: str, change: Change) -> None:
        request = self.requests[name]
        if request.finished and request.held <= 0 and name not in self.retired:
            self.retired.append(name)
            if len(self.retired) > KEEP_FINISHED:
                change.requests.append(self.retired[-KEEP_FINISHED - 1])
                del self.requests[change.requests[-1]]
            if len(self.retired) > KEEP_TABLES:
                oldest = self.retired.pop(0)
                for pool in self.pools:
                    self.tables.rows.pop(table_key(ev.Table(pool, oldest, 0, [])), None)


def _pages(table: list[int], start: int, length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """As `spans`, for `length` positions from `start` in the blocks of a table."""
    at, offset = 0, start % size
    for block in table:
        count = min(size - offset, length - at)
        yield at, block * size + offset, count
        at, offset = at + count, 0


_RULES: dict[type[ev.Event], Callable[[State, Any, Change], None]] = {
    **dict.fromkeys((ev.Append, ev.Rollback, ev.Preempt, ev.Finish, ev.Lookup), State._progress),
    **dict.fromkeys((ev.Alloc, ev.Adopt, ev.Hold), State._gain),
    **dict.fromkeys((ev.Write, ev.Read), State._access),
    **dict.fromkeys((ev.Wait, ev.Sync), State._wait),
    ev.Release: State._release,
    ev.Record: State._record,
    ev.Copy: State._copy,
    ev.Table: State._table,
    ev.Store: State._cache,
    ev.Evict: State._evict,
    ev.Request: State._arrive,
    ev.Vocab: State._vocab,
    ev.Pool: State._pool,
    ev.End: State._end,
}

"""One rank's lines, in the names and block numbers of a merged trace."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from kvscope.log import events
from kvscope.log.chunks import TraceError
from kvscope.log.events import CACHE, Event
from kvscope.log.findings import Finding, reindexed, rewritten
from kvscope.trace.survey import Survey, clashing_requests, shared_stores

_PRIVATE = {"stream", "launch", "id", "of", "node", "parent", "partial"}
_POOLS = {"pool", "src", "dst"}
_REQUESTS = {"request", "by"}
_SLOTS = {"slots": "pool", "src_slots": "src", "dst_slots": "dst"}
_RENAMED = {*_PRIVATE, *_POOLS, *_REQUESTS, *_SLOTS, "holder", "event", "nodes", "hits", "block", "blocks"}
_NAMING = {kind: sorted(_RENAMED.intersection(kind.__struct_fields__)) for kind in events.OPS.values()}

Block = tuple[str, int]


class Shared:
    """What all ranks' renamers have in common."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.senders: dict[str, list[Survey]] = {}  # by the message's name
        for survey in surveys:
            for name in survey.sent.keys() - survey.on_streams:
                self.senders.setdefault(name, []).append(survey)
        self.stores = shared_stores(surveys)
        self.clashes = clashing_requests(surveys)
        self.puts: dict[str, list[Block]] = {}  # by the put's event


class Renamer:
    def __init__(self, rank: int, survey: Survey, shared: Shared) -> None:
        self.rank = rank
        self.survey = survey
        self.shared = shared
        self._shares = {name: share for (log, name), share in shared.stores.items() if log is survey}
        self._stores = {share.pool.pool: share.pool for share in self._shares.values()}  # by merged name
        self._sent: Counter[str] = Counter()
        self._received: Counter[str] = Counter()
        self._unpublished: dict[Block, None] = {}
        self._offered: list[Block] = []
        self._adopted: dict[Block, int] = {}
        self.indexes: dict[int, int] = {}
        """Where the events that saved findings name have gone."""

    def awaited(self, event: Event) -> str | None:
        """The message from another rank that `event` must follow, by its merged name."""
        if not isinstance(event, events.Sync | events.Wait) or event.event is None:
            return None
        name = event.event
        senders = self._senders(name)
        if not senders or name in self.survey.sent or name in self.survey.on_streams:
            return None
        if len(senders) > 1:
            raise TraceError(
                f"rank {self.rank} waits for event {name!r}, which {len(senders)} other ranks record; "
                "give each sender's message a name of its own"
            )
        return _numbered(name, self._received[name] + 1, senders[0].sent[name])

    def rename(self, event: Event) -> list[Event]:
        """Call it once for each line, in order."""
        if isinstance(event, events.Pool) and event.pool in self._shares:
            return [replace(self._shares[event.pool].pool, rank=self.rank)]
        if isinstance(event, events.Checked):
            return [self._checked(event)]
        if isinstance(event, events.Adopt):
            offered, self._offered = self._offered, []
            if [pool for pool, _ in offered] == [self._pool(event.pool)] * len(event.blocks):
                for own, (_, theirs) in zip(event.blocks, offered, strict=True):
                    self._adopted[event.pool, own] = theirs
                event = events.Hold(**{field: getattr(event, field) for field in event.__struct_fields__})
        fields: dict[str, Any] = {
            field: self._field(event, field, value)
            for field in _NAMING[type(event)]
            if (value := getattr(event, field)) is not None
        }
        line = replace(event, rank=self.rank, **fields)
        return [line, *self._follow_puts(event, line)] if self._stores else [line]

    def _checked(self, event: events.Checked) -> events.Checked:
        def rename(finding: Finding) -> Finding:
            request = finding.request and self._field(event, "request", finding.request)
            return replace(finding, pool=finding.pool and self._pool(finding.pool), request=request)

        # The checker takes an index past the line itself for that line.
        moved = reindexed(event.findings, lambda index: self.indexes.get(index, 1 << 62))
        ordered = event.ordered and [self._private(stream) for stream in event.ordered]
        ranks = [self.rank] if event.ranks else []
        return replace(event, rank=self.rank, ranks=ranks, findings=rewritten(moved, rename), ordered=ordered)

    def _follow_puts(self, event: Event, line: Event) -> list[Event]:
        stores = self._stores
        if isinstance(line, events.Copy | events.Write):
            pool, slots = (
                (line.dst, line.dst_slots) if isinstance(line, events.Copy) else (line.pool, line.slots)
            )
            if pool in stores:
                blocks = [slot // stores[pool].block_size for slot in slots or () if slot >= 0]
                blocks += getattr(line, "blocks", None) or ()
                self._unpublished.update(dict.fromkeys((pool, block) for block in blocks))
        elif isinstance(line, events.Sync):
            self._offered = self.shared.puts.get(line.event or "", [])
        elif isinstance(line, events.Record) and line.stream is None and self._unpublished:
            put = self.shared.puts[line.event] = list(self._unpublished)
            self._unpublished.clear()
            # The writer may let go at any time, and nothing orders that against another rank's get.
            stamp: dict[str, Any] = {"rank": self.rank, "t": event.t, "step": event.step, "at": event.at}
            return [events.Hold(pool, [block], CACHE, **stamp) for pool, block in put]
        return []

    def _field(self, event: Any, field: str, value: Any) -> Any:
        if field in _PRIVATE:
            return self._private(value)
        if field in _POOLS:
            return self._pool(value)
        if field in _REQUESTS or field == "holder":
            public = value == CACHE or (value in self.survey.tokens and value not in self.shared.clashes)
            return value if public else self._private(value)
        if field == "event":
            return self._event(event)
        if field == "nodes":
            return [self._private(node) for node in value]
        if field == "hits":
            return {self._pool(pool): tokens for pool, tokens in value.items()}
        if field in ("block", "blocks", *_SLOTS):
            pool = getattr(event, _SLOTS.get(field, "pool"))
            if pool in self._shares:
                size = self._shares[pool].pool.block_size if field in _SLOTS else 1
                if field == "block":
                    return self._block(pool, value)
                return [self._block(pool, number // size) * size + number % size for number in value]
        return value

    def _event(self, event: Any) -> str:
        name: str = event.event
        if message := self.awaited(event):
            self._received[name] += 1
            return message
        if name in self.survey.on_streams or self._senders(name) != [self.survey]:
            return self._private(name)
        self._sent[name] += isinstance(event, events.Record)
        return _numbered(name, self._sent[name], self.survey.sent[name])

    def _senders(self, name: str) -> list[Survey]:
        return self.shared.senders.get(name, [])

    def _block(self, pool: str, block: int) -> int:
        if (pool, block) in self._adopted:
            return self._adopted[pool, block]
        if block >= self.survey.stores[pool].blocks:  # out of bounds, and must stay so
            return block - self.survey.stores[pool].blocks + self._shares[pool].pool.blocks
        return block if block < 0 else block + self._shares[pool].offset

    def _pool(self, name: str) -> str:
        return self._shares[name].pool.pool if name in self._shares else self._private(name)

    def _private(self, name: events.Name) -> str:
        return f"{name}@{self.rank}"


def _numbered(name: str, number: int, total: int) -> str:
    """A name that is sent again gets a number, or a sync could be taken to follow a later record."""
    return name if total == 1 else f"{name}#{min(number, total)}"

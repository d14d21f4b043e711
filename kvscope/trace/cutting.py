"""A stretch of a log that stands alone: an opening rebuilds the cache as it was where the stretch begins.

The opening writes each slot again, for the request whose KV it held, so a wrong hit on it still shows.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

from msgspec.structs import replace

from kvscope.analysis.checks.labels import UNWRITTEN, Chain, Pending, settle
from kvscope.analysis.checks.shadows import Block, PoolShadow
from kvscope.analysis.checks.state import State
from kvscope.analysis.tables import table_key
from kvscope.log import events as ev
from kvscope.log.store import EventLog

OPENING = "before the cut"
"""The source line of an opening's events, and the holder of its blocks while it fills them."""

LATE_MENTIONS = 64
"""This many of the last requests to finish stay declared, since a live log may yet name them."""


class Content(NamedTuple):
    request: str
    position: int
    slot: int
    digest: ev.Name | None


def span(log: EventLog, first: int | None, last: int | None) -> tuple[int, int]:
    """The indexes that steps `first` to `last` start and stop at. None leaves that side as it is."""
    start, stop, steps = None, 0, set()
    for index, event in enumerate(log):
        if event.step is not None:
            steps.add(event.step)
            if (first is None or first <= event.step) and (last is None or event.step <= last):
                start, stop = index if start is None else start, index + 1
    if start is None:
        known = f"its steps are {min(steps)} to {max(steps)}" if steps else "it has no steps"
        raise ValueError(f"no step of this trace is in that range: {known}")
    return (
        0 if first is None or first <= min(steps) else start,
        len(log) if last is None or last >= max(steps) else stop,
    )


def cut(log: EventLog, start: int, stop: int, into: EventLog, *, growing: bool = False) -> EventLog:
    """Add an opening to `into`, then the events from `start` up to `stop`. If `growing`, more will come."""
    if start:
        named = {name for event in log.between(start, stop) for name in _requests_in(event)}
        ranks = sorted({event.rank for event in log.between(0, stop)})
        for event in chain(_opening(log, start, named), _barrier(ranks)):
            into.append(replace(event, t=None, step=None, at=event.at or OPENING))
    for event in log.between(start, stop):
        into.append(event)
    if stop < len(log) and not growing:
        sentence = f"The {len(log) - stop:,} events that followed these were cut."
        into.append(ev.Note(ev.UNOBSERVED, sentence, True, step=log[stop - 1].step))
    else:
        into.notes += log.notes
    into.flush()
    return into


def _barrier(ranks: list[int]) -> Iterator[ev.Event]:
    """Every rank sees the whole opening done."""
    if len(ranks) > 1:
        first, *others = ranks
        yield from (ev.Record(f"{OPENING}@{rank}", rank=rank) for rank in others)
        yield from (ev.Sync(f"{OPENING}@{rank}", rank=first) for rank in others)
        yield ev.Record(f"{OPENING}@{first}", rank=first)
        yield from (ev.Sync(f"{OPENING}@{first}", rank=rank) for rank in others)


def _requests_in(event: ev.Event) -> list[str]:
    return [name for field in ("request", "holder", "by") if (name := getattr(event, field, None))]


def _opening(log: EventLog, start: int, named: set[str]) -> Iterator[ev.Event]:
    state = State(log)
    state.advance(start)
    head = _Head(log, start)
    yield from head.standing
    kinds = sorted({*state.cut_findings, *(finding.kind for finding in state.ledger.findings())})
    decided: dict[int, dict[str, int]] = defaultdict(dict)
    for group, votes in state.decisions.groups.items():
        for rank, taken in votes.taken.items():
            decided[rank][group] = taken
    for rank in sorted(decided) or [head.standing[0].rank if head.standing else 0]:
        yield ev.Cut(kinds, decided[rank], rank=rank)

    blocks = [event for pool in state.pools.values() for event in _blocks(pool)]
    tables = [
        replace(last, start=0, blocks=state.accesses.tables.rows[key])
        for key, last in head.tables.items()
        if last.row is not None or last.request not in head.finished or last.request in named
    ]
    stores = [
        replace(first, pool=pool, block=block, copies=number)
        for first, copies in head.nodes.values()
        for pool, (block, number) in copies.items()
    ]
    kept = named | {name for event in (*blocks, *tables, *stores) for name in _requests_in(event)}
    kept |= state.chains.keys() - list(head.finished)[:-LATE_MENTIONS]
    yield from _requests(log, start, kept)
    yield from (*blocks, *tables, *stores)
    yield from (finish for name, finish in head.finished.items() if name in kept)


class _Head:
    """What the events before a cut leave standing, besides that which the checks keep."""

    def __init__(self, log: EventLog, stop: int) -> None:
        self.standing: list[ev.Event] = []
        self.finished: dict[str, ev.Finish] = {}
        self.tables: dict[str, ev.Table] = {}
        self.nodes: dict[ev.Name, tuple[ev.Store, dict[str, tuple[int | None, int]]]] = {}
        """The line that describes each node, and its block and number of copies by pool."""
        for event in log.between(0, stop):
            match event:
                case ev.Table():
                    self.tables[table_key(event)] = event
                case ev.Store():
                    self._store(event)
                case ev.Evict():
                    self._evict(event)
                case ev.Finish():
                    self.finished[event.request] = event
                case (
                    ev.Config()
                    | ev.Pool()
                    | ev.Vocab()
                    | ev.Group()
                    | ev.Note(what=ev.UNOBSERVED | ev.INCOMPLETE)
                ):
                    self.standing.append(event)

    def _store(self, event: ev.Store) -> None:
        first, copies = self.nodes.get(event.node) or (event, {})
        copies[event.pool] = event.block, event.copies
        self.nodes[event.node] = first if first.tokens or not event.tokens else event, copies

    def _evict(self, event: ev.Evict) -> None:
        copies = self.nodes[event.node][1] if event.node in self.nodes else {}
        if (gone := copies.pop(event.pool, None)) and event.copies:
            copies[event.pool] = gone[0], event.copies
        if not copies:
            self.nodes.pop(event.node, None)


def _requests(log: EventLog, stop: int, names: set[str]) -> Iterator[ev.Event]:
    requests: dict[str, tuple[ev.Request, list[int]]] = {}
    for event in log.between(0, stop):
        match event:
            case ev.Request() if event.request in names:
                requests[event.request] = event, list(event.tokens)
            case ev.Append() if event.request in requests:
                requests[event.request][1].extend(event.tokens)
            case ev.Rollback() if event.request in requests:
                del requests[event.request][1][event.length :]
    for name, (request, tokens) in requests.items():
        yield replace(request, tokens=tokens[: len(request.tokens)])
        if reply := tokens[len(request.tokens) :]:
            yield ev.Append(name, reply, rank=request.rank)


def _blocks(pool: PoolShadow) -> Iterator[ev.Event]:
    known: list[int] = []
    unknown: list[int] = []
    holds: dict[str, list[int]] = defaultdict(list)
    contents: list[Content] = []
    for number, block in pool.blocks.items():  # free ones too: a use after free finds their content
        whole = _read(block, contents)
        if not block.unclaimed:
            (known if whole else unknown).append(number)
        for holder, references in block.holders.items():
            holds[holder] += [number] * len(references)

    def own(op: type[ev.Ownership], blocks: list[int], holder: str) -> list[ev.Event]:
        return [op(pool.name, blocks, holder, rank=pool.event.rank)] if blocks else []

    yield from own(ev.Alloc, known, OPENING) + own(ev.Adopt, unknown, OPENING)
    contents.sort(key=lambda content: content[:3])
    for request, group in groupby(contents, lambda content: content.request):
        written = list(group)
        numbers = sorted({content.slot // pool.size for content in written})
        blocks = [number for number in numbers if not pool.blocks[number].unclaimed]
        yield from own(ev.Hold, blocks, request)
        yield from _writes(pool, written)
        yield from own(ev.Release, blocks, request)
    for holder, blocks in holds.items():
        yield from own(ev.Hold, blocks, holder)
    yield from own(ev.Release, known + unknown, OPENING)


def _read(block: Block, contents: list[Content]) -> bool:
    """Add what writes can bring back. Returns whether the other slots are all unwritten."""
    pool, whole = block.pool, True
    for offset in range(pool.size):
        label, *others = (settle(shadow.labels[offset]) for shadow in block.shadows)
        fact, alike = block.shadows[0].facts[offset], all(other == label for other in others)
        if (
            alike
            and fact
            and (writer := fact.origin.chain)
            and _is_current(label, writer, offset + fact.shift)
        ):
            origin, position, digest = fact.origin, offset + fact.shift, None
            facts = [shadow.facts[offset] for shadow in block.shadows]
            if (
                origin.digests
                and (origin.part, origin.pool.dtype, origin.pool.event.digest)
                == (pool.whole, pool.dtype, pool.event.digest)
                and all(other and other.origin is origin for other in facts)
            ):
                digest = origin.digests[position - origin.start]
            contents.append(Content(writer.name, position, block.number * pool.size + offset, digest))
        elif not alike or label is not UNWRITTEN:
            whole = False
    return whole


def _is_current(label: object, writer: Chain, position: int) -> bool:
    """Whether writing that position again would give this label. After a rollback it may not."""
    if isinstance(label, Pending):
        return label.future is writer.future
    return position + 1 < len(writer.labels) and writer.labels[position + 1] == label


def _writes(pool: PoolShadow, contents: list[Content]) -> Iterator[ev.Write]:
    runs: list[list[Content]] = []
    open_at: dict[tuple[int, bool], list[list[Content]]] = defaultdict(list)  # by the position that is next
    for content in contents:
        waiting = open_at[content.position, content.digest is None]
        run = waiting.pop(0) if waiting else []
        if not run:
            runs.append(run)
        run.append(content)
        open_at[content.position + 1, content.digest is None].append(run)
    for run in runs:
        digests = [content.digest for content in run if content.digest is not None]
        slots = [content.slot for content in run]
        yield ev.Write(
            pool.name, run[0].request, run[0].position, slots, digests=digests or None, rank=pool.event.rank
        )

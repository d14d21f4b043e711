"""Writes and reads: each is cut into pieces, and each piece goes through the checks."""

from kvscope.analysis.checks import pieces
from kvscope.analysis.checks.causes import Cause, Ledger
from kvscope.analysis.checks.checksums import Checksums, Sighting
from kvscope.analysis.checks.contents import Contents
from kvscope.analysis.checks.labels import PADDING, UNKNOWN, Chain
from kvscope.analysis.checks.ownership import Owners
from kvscope.analysis.checks.pieces import Piece
from kvscope.analysis.checks.races import Races
from kvscope.analysis.checks.rereads import Run, disturb
from kvscope.analysis.checks.shadows import Block, Fact, Facts, Origin, Part, PoolShadow, suspect
from kvscope.analysis.checks.shapes import Layouts, outside, uneven
from kvscope.analysis.tables import Tables
from kvscope.analysis.words import count
from kvscope.log.events import Access, Read, Write

_PENDING_BYTES, _LOST_BYTES, _RUN_BYTES = 96, 256, 16
_TICK_PIECES = 1024


class Accesses:
    def __init__(self, ledger: Ledger, owners: Owners) -> None:
        self.ledger = ledger
        self.owners = owners
        self.pools = owners.pools
        self.chains = owners.chains
        self.budget = ledger.budget
        self.tables = Tables()
        self.races = Races(ledger)
        self.contents = Contents(ledger)
        self.checksums = Checksums(ledger)
        self.layouts = Layouts(ledger)
        self.anonymous = 0
        self.reads = self.writes = self.slots = self.inferred = 0
        self._runs: dict[str, dict[tuple[PoolShadow, str, Part, int], Run]] = {}  # by request

    def forget(self, request: str, length: int = 0) -> None:
        """A request's positions from `length` on must be judged afresh."""
        for run in self._runs.get(request, {}).values():
            run.cut(length)
        if not length:
            self._runs.pop(request, None)

    def write(self, index: int, event: Write) -> None:
        pool, request, start = self.pools[event.pool], event.request, event.start
        chain = None if request is None else self.chains[request]
        self.writes += 1
        keys, stop, part, fault = self._begin(index, event, pool, chain)
        origin = Origin(index, chain, start, stop - start, pool, part, event.id is not None)
        size, races, blank = pool.size, self.races, UNKNOWN if event.anonymous else PADDING
        cut = pieces.of_blocks if event.slots is None else pieces.of_slots
        if chain and stop >= len(chain.labels):
            ahead = stop - max(start, len(chain.labels) - 1)
            self.budget.keep(_PENDING_BYTES * ahead, "positions written ahead of their tokens")
        for position, slot, length in cut(keys, start, stop, start, size):
            if slot == -1:
                continue
            number, low = divmod(slot, size)
            high, block = low + length, pool.blocks.get(number)
            if block is None or request not in block.holders:
                block = (
                    self.admit("write", index, pool, slot, None)[0]
                    if event.anonymous
                    else self._trespass(origin, (position, slot, length))
                )
                if block is None:
                    continue
            elif chain and chain.lost:
                for mended in range(position, position + length):
                    chain.lost.pop(mended, None)
            if block.runs:
                disturb(block)
            labels = chain.between(position, position + length) if chain else [blank] * length
            fact = Fact(origin, number, position - low)
            facts = [None if event.anonymous else fact] * length
            shared = len(block.holders) > 1 and self._shared(block, request)
            for shadow in block.select(part):
                if shared and chain:
                    self.contents.shared_write(fact, chain, block, shadow, low, labels)
                if cause := races.write(index, block, shadow, low, high) or fault:
                    suspect(facts, low, "corrupt-bytes", cause)
                shadow.put(low, high, labels, facts)
        if event.id is not None:
            self.checksums.expect(event.id, origin)
        if event.digests is not None:
            self.checksums.wrote(origin, event.digests, 0)

    def read(self, index: int, event: Read) -> None:
        pool, request, start = self.pools[event.pool], event.request, event.start
        chain = None if request is None else self.chains[request]
        self.reads += 1
        keys, stop, part, fault = self._begin(index, event, pool, chain)
        size = pool.size
        cut, unit = (pieces.of_blocks, size) if event.slots is None else (pieces.of_slots, 1)
        if chain is None:
            self._read(index, None, pool, part, cut(keys, start, stop, start, size), None)
            if event.id is not None:
                self.checksums.expect(event.id, None)
            return
        key = (pool, self.races.lane, part, unit)
        try:
            run = self._runs[chain.name][key]
        except KeyError:
            run = self._runs.setdefault(chain.name, {})[key] = Run(self.races.lane, part, size, unit)
        run.resume(index, event.at, keys, start, stop)
        low, high = run.low, run.high
        head = (
            self._read(index, chain, pool, part, cut(keys, start, min(low, stop), start, size), None)
            if start < low
            else ()
        )
        if run.misreads:
            self.contents.again(index, run.misreads)
        tail = self._read(index, chain, pool, part, cut(keys, high, stop, start, size), run)
        if len(tail) > size:
            kept = len(run.facts) + (len(tail) - (run.high - high)) * (event.id is not None)
            self.budget.keep(_RUN_BYTES * max(kept - run.paid, 0), "the slots that reads stand for")
            run.paid = max(run.paid, len(run.facts))
        if event.id is not None or event.digests is not None:
            seen = Sighting(
                index, chain, pool, part, start, head, run.facts, run.base, low, high, tail, fault
            )
            if event.id is not None:
                self.checksums.expect(event.id, seen)
            if event.digests is not None:
                self.checksums.read(seen, event.digests, 0)

    def admit(
        self,
        role: str,
        index: int,
        pool: PoolShadow,
        slot: int,
        request: str | None,
        under: Cause | None = None,
    ) -> tuple[Block | None, Cause | None]:
        """A slot's block (None in the sink or outside the pool), and what is wrong with naming it."""
        number = slot // pool.size
        block = pool.blocks.get(number) or pool.block(number)
        if block is None and not pool.contains(number):
            return None, outside(self.ledger, (role, index), pool, number, slot, request, under)
        if block is None or block.holders or block.unclaimed:
            return block, None
        return block, self.owners.freed(role, index, block, slot, request, under)

    def _begin(
        self, index: int, event: Access, pool: PoolShadow, chain: Chain | None
    ) -> tuple[list[int], int, Part, Cause | None]:
        """An access's slots or blocks, where its positions stop, its layers, and any fault in its form."""
        self.races.issue(index, event)
        self.inferred += event.inferred
        start, fault = event.start, None
        if event.slots is not None:
            keys = event.slots
            length = len(keys)
            stop = start + length
        else:
            keys, length = self.tables.blocks(event, pool.size), event.length or 0
            stop = start + length
            if len(keys) > _TICK_PIECES:
                self.budget.tick()
            room = len(keys) * pool.size - start % pool.size
            if room < length and length:
                stop = start + max(room, 0)
                message = f"a {event.op} of {count(length, 'position')} has blocks for only {stop - start:,}"
                under = chain.lost.get(stop) if chain and isinstance(event, Read) else None
                fault = uneven(self.ledger, (event.op, index), pool, event.request, "blocks", message, under)
                if chain and isinstance(event, Write):
                    self.budget.keep(_LOST_BYTES * pool.size, "writes that go astray")
                    chain.lost.update(
                        dict.fromkeys(range(stop, min(start + length, stop + pool.size)), fault)
                    )
        if event.count is not None and event.count != length:
            message = f"a {event.op} has {count(event.count, 'row')} for {count(length, 'slot')}"
            fault = uneven(self.ledger, (event.op, index), pool, event.request, "rows", message)
        if event.layout is not None or event.ndim is not None:
            fault = (
                self.layouts.check((event.op, index), pool, event.request, event.layout, event.ndim) or fault
            )
        self.slots += stop - start
        self.anonymous += event.anonymous
        return keys, stop, pool.part(event.layers, event.heads, event.dims), fault

    def _shared(self, block: Block, request: str | None) -> bool:
        return request in block.holders and any(
            name != request and name in self.chains for name in block.holders
        )

    def _trespass(self, origin: Origin, piece: Piece) -> Block | None:
        """A piece of a write goes to a block that its request does not hold. None if it lands nowhere."""
        (position, slot, length), pool, chain = piece, origin.pool, origin.chain
        request = chain.name if chain else None
        block, stray = pool.block(slot // pool.size), None
        if block is not None and not block.unclaimed and (block.holders or chain is None):
            stray = self.owners.stray(origin.index, block, slot, request, position)
        block, fault = self.admit("write", origin.index, pool, slot, request, stray)
        if cause := stray or fault:
            self.budget.keep(_LOST_BYTES * length, "writes that go astray")
            for spoiled in range(position, position + length):
                origin.suspect(spoiled, "foreign-read", cause)
                if chain:
                    chain.lost[spoiled] = cause
        return block

    def _read(
        self, index: int, chain: Chain | None, pool: PoolShadow, part: Part, cut: list[Piece], run: Run | None
    ) -> list[Fact | None]:
        """Check pieces of a read. Returns what each slot descends from, where its content is right."""
        seen: list[Fact | None] = []
        size, contents = pool.size, self.contents
        misreads = contents.latest
        for position, slot, length in cut:
            number, low = divmod(slot, size)
            high, block, fault = low + length, pool.blocks.get(number), None
            if block is None or not block.holders:
                if slot != -1:
                    under = chain.lost.get(position) if chain and not pool.contains(number) else None
                    block, fault = self.admit("read", index, pool, slot, chain.name if chain else None, under)
                if block is None:
                    if chain and fault is None:
                        self.contents.nowhere(index, chain, pool, slot, position, length)
                    seen += [None] * length
                    continue
            shadows = block.select(part)
            wanted = chain.between(position, position + length) if chain else ()
            facts = shadows[0].facts[low:high] if shadows else [None] * length
            settled = fault is None  # whether reading it again would show just the same
            misreads.clear()
            for shadow in shadows:
                if race := self.races.read(index, block, shadow, low, high):
                    self.checksums.early[index, number] = race
                    settled = False
                if chain and shadow.labels[low:high] != wanted:
                    undecided = len(contents.undecided)
                    for offset in contents.read(index, chain, block, shadow, low, position, wanted):
                        facts[offset - low] = None
                    settled = settled and undecided == len(contents.undecided)
                    self.budget.tick()
                if shadow is not shadows[0]:
                    facts = _common(facts, shadow.facts[low:high])
            if fault:
                suspect(facts, low, "corrupt-bytes", fault)
            if length == size and settled and run and position == run.high:
                run.extend(block, facts, misreads)
            seen += facts
        return seen


def _common(ours: Facts, theirs: Facts) -> list[Fact | None]:
    """One digest covers all of a read's layers and heads, so one write must have made them all."""
    pairs = zip(ours, theirs, strict=True)
    return [one if one and other and one.origin is other.origin else None for one, other in pairs]

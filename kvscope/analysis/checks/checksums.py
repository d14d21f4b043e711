"""`corrupt-bytes`: a read's digests against those of the writes that its slots descend from."""

from collections import deque
from functools import partial

from msgspec import Struct

from kvscope.analysis.checks.causes import Cause, Ledger
from kvscope.analysis.checks.contents import lineage
from kvscope.analysis.checks.labels import Chain
from kvscope.analysis.checks.phrases import content
from kvscope.analysis.checks.shadows import Fact, Facts, Origin, Part, PoolShadow
from kvscope.analysis.checks.sites import who
from kvscope.analysis.words import numbered
from kvscope.log import digests as bits
from kvscope.log.events import Digest, Name
from kvscope.log.findings import Finding

REMEMBERED_ACCESSES = 1 << 19
"""A `digest` line can name any of at least this many latest accesses that have an `id`."""
REMEMBERED_DIGESTS = 1 << 21
"""Wrong bytes are looked for among this many of the latest written slots."""


class Sighting(Struct):
    """What a read's slots descended from when it was issued: None where the content was not right.

    Positions `low` up to `high` are in `middle`, a run's list that begins at position `base`.
    """

    index: int
    chain: Chain
    pool: PoolShadow
    part: Part
    start: int
    head: Facts
    middle: Facts
    base: int
    low: int
    high: int
    tail: Facts
    cause: Cause | None  # what would explain wrong bytes in this read alone
    digested: bool = False

    def facts(self, offset: int, length: int) -> Facts:
        start, stop = self.start + offset, self.start + offset + length
        low, high = max(start, self.low), min(stop, self.high)
        return [
            *self.head[offset : offset + length],
            *(self.middle[low - self.base : high - self.base] if low < high else ()),
            *self.tail[max(start - self.high, 0) : max(stop - self.high, 0)],
        ]


class Checksums:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.reads = 0
        """How many came with digests."""
        self.compared = self.incomparable = self.unmatched = self.orphans = 0
        self.early: dict[tuple[int, int], Cause] = {}
        """The races that reads may have lost, by read and block. Each explains that read's bytes alone."""
        self._named: dict[Name, Origin | Sighting | None] = {}
        self._older: dict[Name, Origin | Sighting | None] = {}
        self._written: deque[Origin] = deque()
        self._written_slots = 0
        self._wrong: dict[tuple[int, int, Name], Cause] = {}

    @property
    def unpaired(self) -> int:
        """Digests that lack the access or the other digest that they belong with."""
        return self.unmatched + self.orphans

    def expect(self, name: Name, access: Origin | Sighting | None) -> None:
        if len(self._named) >= REMEMBERED_ACCESSES:
            self._older, self._named = self._named, {}
        self._named[name] = access

    def late(self, index: int, event: Digest) -> None:
        named = self._named if event.of in self._named else self._older
        access = named.get(event.of)
        if isinstance(access, Origin):
            self.wrote(access, event.digests, event.offset)
        elif access is not None:
            self.read(access, event.digests, event.offset)
        elif event.of not in named:
            self.orphans += 1

    def wrote(self, origin: Origin, digests: list[Name], offset: int) -> None:
        if origin.digests is None:
            origin.digests = [None] * origin.length
            self._written.append(origin)
            self._written_slots += origin.length
            while self._written_slots > REMEMBERED_DIGESTS:
                self._written_slots -= self._written.popleft().length
        if offset < origin.length:
            origin.digests[offset : offset + len(digests)] = digests[: origin.length - offset]
        if origin.waiting:
            waiting, origin.waiting = origin.waiting, None
            self.unmatched -= len(waiting)
            for retry in waiting:
                retry()

    def read(self, read: Sighting, digests: list[Name], offset: int) -> None:
        self.reads += not read.digested
        read.digested = True
        origin, comparable = None, False
        facts = read.facts(offset, len(digests))
        for position, (fact, digest) in enumerate(zip(facts, digests, strict=False), read.start + offset):
            if fact is not None and fact.origin is not origin:
                origin = fact.origin
                comparable = origin.part == read.part and _same_form(origin.pool, read.pool)
            if fact is not None and comparable:
                self._compare(read, fact, position, digest)
            else:
                self.incomparable += 1

    def _compare(self, read: Sighting, fact: Fact, position: int, digest: Name) -> None:
        origin = fact.origin
        written = origin.digests[position - origin.start] if origin.digests else None
        if written is None:
            self.unmatched += 1
            if origin.named:
                origin.waiting = origin.waiting or []
                origin.waiting.append(partial(self._compare, read, fact, position, digest))
            return
        self.compared += 1
        if digest != written:
            *earlier, last = lineage(fact)
            same = (origin.index, position, digest)  # wrong bytes travel, and get read from other lines
            shared = origin.blamed(position, "corrupt-bytes") or read.cause or self._wrong.get(same)
            race = None if shared else self.early.get((read.index, fact.block))
            cause = self.ledger.file(
                "corrupt-bytes",
                [last, ("read", read.index)],
                partial(self._word, read, fact, position, digest, written),
                context=earlier,
                under=shared or race,
            )
            if race is None:
                self._wrong[same] = cause

    def _word(self, read: Sighting, fact: Fact, position: int, digest: Name, written: Name) -> Finding:
        pool = read.pool
        return Finding(
            message=f"{who(read.chain.name)} reads position {position} from {pool.name} block {fact.block}, "
            "whose bytes are not those that were written",
            pool=pool.name,
            block=fact.block,
            slot=fact.block * pool.size + position - fact.shift,
            request=read.chain.name,
            position=position,
            details=[self._whose(read, fact.origin, position, digest, written)],
        )

    def _whose(self, read: Sighting, origin: Origin, position: int, digest: Name, written: Name) -> str:
        if read.pool.event.digest == bits.SCHEME and isinstance(digest, int) and isinstance(written, int):
            if digest == bits.BLANK:
                return "The bytes are all zero: the slot was never written."
            if digest & bits.NAN_BIT and not written & bits.NAN_BIT:
                return "The slot holds NaN."
            if digest >> bits.UNORDERED_SHIFT == written >> bits.UNORDERED_SHIFT:
                return "The values are right, but the heads are permuted."
        for other in (origin, *reversed(self._written)):
            if other.digests and digest in other.digests:
                found = other.start + other.digests.index(digest)
                owner = content(other.chain, [found])
                if other.chain is not origin.chain and other.chain is not read.chain:
                    return (
                        f"The bytes are {'another request' if other.chain else 'a padding row'}'s: {owner}."
                    )
                if other.part != origin.part:
                    layers, heads = map(numbered, ("layer", "head"), map(sorted, other.part))
                    return f"The bytes are another head's or layer's: {layers}, {heads}, {owner}."
                if found != position:
                    return f"The bytes are of a shifted position ({found - position:+}): {owner}."
                return f"The bytes are those of another write of that position, at event {other.index}."
        if read.pool.event.key:
            return "The digests of a private trace cannot tell whose bytes they are."
        return "The bytes match no write that is known: they were scrambled, or only partly moved."


def _same_form(one: PoolShadow, other: PoolShadow) -> bool:
    """Whether two pools' digests can be compared. A dtype that is not declared is taken to agree."""
    forms = ((one.dtype, other.dtype), (one.event.digest, other.event.digest))
    return one is other or all(None in pair or pair[0] == pair[1] for pair in forms)

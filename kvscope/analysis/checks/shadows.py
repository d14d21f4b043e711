"""Shadow memory: what each slot holds and who touched it last, kept for touched blocks only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from kvscope.analysis.checks.causes import Cause
from kvscope.analysis.checks.labels import UNKNOWN, UNWRITTEN, Blank, Chain, Label
from kvscope.analysis.tables import joined
from kvscope.layouts import Layout
from kvscope.log.budget import Budget
from kvscope.log.events import Name, Pool

if TYPE_CHECKING:
    from kvscope.analysis.checks.rereads import Run

MISREADS = ("foreign-read", "unwritten-read")

_BLOCK_BYTES, _SHADOW_BYTES, _SLOT_BYTES, _MEMBER_BYTES = 384, 640, 32, 64
_PARTS = "so many ways to cut layers, heads and `dims`"


class UndeclaredError(Exception):
    """An event names a pool, request, layer or head that no line declared. Readers refuse such logs."""


class Part(NamedTuple):
    """Some elements of some heads of some layers."""

    layers: frozenset[int]
    heads: frozenset[int]
    dims: frozenset[int]

    @property
    def bytes(self) -> int:
        return _MEMBER_BYTES * (len(self.layers) + len(self.heads) + len(self.dims))


class Origin(Struct):
    """A write. Copies of its slots still point to it."""

    index: int
    chain: Chain | None  # None for padding
    start: int
    length: int
    pool: PoolShadow
    part: Part
    named: bool  # whether a `digest` line can name it
    digests: list[Name | None] | None = None
    waiting: list[Callable[[], object]] | None = None  # comparisons that need a digest still to come
    suspects: dict[tuple[int, str], Cause] | None = None  # what would explain a finding, by position and kind

    def suspect(self, position: int, kind: str, cause: Cause) -> None:
        if self.suspects is None:
            self.suspects = {}
        self.suspects.setdefault((position, kind), cause)

    def blamed(self, position: int, kind: str) -> Cause | None:
        return self.suspects.get((position, kind)) if self.suspects else None


class Fact(Struct):
    """How neighbouring slots of a block got their content. Offset n holds position n + `shift`."""

    origin: Origin
    block: int
    shift: int
    copies: tuple[int, ...] = ()  # the latest few, oldest first


Facts = Sequence[Fact | None]
Stamps = dict[str, list[int]]
"""For each lane, its latest access to each offset, and then the latest of those."""


class Shadow(Struct):
    """One block, in layers and heads that have so far been treated alike."""

    labels: list[Label]
    facts: list[Fact | None]
    writes: Stamps
    reads: Stamps
    former: Facts | None = None  # what `alloc` found here, until a slot is written twice

    def clone(self) -> Shadow:
        writes, reads = ({lane: row[:] for lane, row in old.items()} for old in (self.writes, self.reads))
        return Shadow(self.labels[:], self.facts[:], writes, reads, self.former)

    def put(self, low: int, high: int, labels: Sequence[Label], facts: Facts) -> None:
        if self.facts[low] is not None or self.facts[high - 1] is not None:
            self.former = None
        self.labels[low:high] = labels
        self.facts[low:high] = facts


def suspect(facts: Facts, low: int, kind: str, cause: Cause) -> None:
    """Let `cause` explain findings about these contents, from offset `low`, wherever they are copied."""
    for offset, fact in enumerate(facts, low):
        if fact is not None:
            fact.origin.suspect(offset + fact.shift, kind, cause)


class Partition:
    """A way to cut a pool's layers and heads. Blocks share these, so each cut is worked out once."""

    def __init__(self, parts: list[Part], budget: Budget) -> None:
        self.parts = parts
        self._budget = budget
        self._cuts: dict[Part, tuple[Partition, list[int], list[int]]] = {}

    def cut(self, by: Part) -> tuple[Partition, list[int], list[int]]:
        """The finer partition, the old part that each added one came from, and the parts inside `by`."""
        if by not in self._cuts:
            parts, parents, inside = list(self.parts), [], []
            for number, part in enumerate(self.parts):
                if any(map(frozenset.isdisjoint, part, by)):
                    continue
                inside.append(number)
                self._budget.tick()
                for axis, wanted in zip(Part._fields, by, strict=True):
                    if not (own := getattr(part, axis)) <= wanted:
                        self._budget.keep(_MEMBER_BYTES * (8 + len(own)), _PARTS)
                        parts.append(part._replace(**{axis: own - wanted}))
                        parents.append(number)
                        parts[number] = part = part._replace(**{axis: own & wanted})
            self._budget.keep(8 * len(parts) * bool(parents) + 32 * len(inside), _PARTS)
            self._cuts[by] = (Partition(parts, self._budget) if parents else self, parents, inside)
        return self._cuts[by]


class Blame(NamedTuple):
    """A cause that would explain findings of these kinds at these offsets of a block."""

    cause: Cause
    kinds: tuple[str, ...]
    low: int
    high: int


class Block:
    __slots__ = ("blames", "freed", "holders", "number", "partition", "pool", "runs", "shadows", "taken")

    def __init__(self, pool: PoolShadow, number: int) -> None:
        pool.budget.keep(_BLOCK_BYTES + pool.shadow_bytes, "the blocks in use")
        self.pool = pool
        self.number = number
        self.holders: dict[str, list[int]] = {}  # the event behind each of a holder's references
        self.taken = self.freed = -1  # the latest alloc or adopt, and the latest release that left it free
        self.partition = pool.partition
        self.shadows = [Shadow([pool.blank] * pool.size, [None] * pool.size, {}, {})]
        self.runs: dict[Run, None] = {}  # whose reads of it are not stamped yet
        self.blames: tuple[Blame, ...] = ()

    def __str__(self) -> str:
        return f"{self.pool.name} block {self.number}"

    @property
    def unclaimed(self) -> bool:
        """Whether the log has yet to say who holds it, in a pool that was filled beforehand."""
        return self.taken < 0 and self.pool.event.filled

    def select(self, part: Part) -> list[Shadow]:
        """The shadows of exactly these layers and heads."""
        pool = self.pool
        if len(self.shadows) > 8:  # one line may name any number of these
            pool.budget.tick()
        if part is pool.whole:
            return self.shadows
        self.partition, parents, inside = self.partition.cut(part)
        if parents:
            rows = max(len(self.shadows[n].writes) + len(self.shadows[n].reads) for n in parents)
            each = pool.shadow_bytes * max(1, rows // 4)
            pool.budget.keep(len(parents) * each, "blocks that are used a layer or a head at a time")
            self.shadows = self.shadows + [self.shadows[parent].clone() for parent in parents]
        return [self.shadows[number] for number in inside]

    def parts(self, part: Part) -> list[tuple[Part, Shadow]]:
        """As `select`, each with its own layers and heads."""
        shadows = self.select(part)
        if part is self.pool.whole:
            return list(zip(self.partition.parts, shadows, strict=True))
        parts = [self.partition.parts[number] for number in self.partition.cut(part)[2]]
        return list(zip(parts, shadows, strict=False))

    def reset(self, index: int, content: Blank) -> None:
        self.taken = index
        for shadow in self.select(self.pool.whole):
            shadow.labels = [content] * self.pool.size
            if any(shadow.facts):
                shadow.former, shadow.facts = shadow.facts, [None] * self.pool.size

    def blame(self, cause: Cause, kinds: tuple[str, ...], low: int = 0, high: int | None = None) -> None:
        blame = Blame(cause, kinds, low, self.pool.size if high is None else high)
        if blame not in self.blames:
            self.blames += (blame,)

    def blamed(self, kind: str, offset: int = 0) -> Cause | None:
        for cause, kinds, low, high in self.blames:
            if kind in kinds and low <= offset < high:
                return cause
        return None

    def context(self) -> list[tuple[str, int]]:
        """The event that began the block's present life, as a finding's site."""
        return [("alloc", self.taken)] if self.taken >= 0 else []


class PoolShadow:
    def __init__(self, event: Pool, budget: Budget) -> None:
        self.event = event
        self.budget = budget
        self.shadow_bytes = _SHADOW_BYTES + _SLOT_BYTES * event.block_size
        self.name = event.pool
        self.size = event.block_size
        self.sink = frozenset(event.sink)
        self.dtype = event.layout.dtype if isinstance(event.layout, Layout) else None
        self.whole = Part(frozenset(event.layers), frozenset(event.heads), frozenset(range(event.width)))
        budget.keep(self.whole.bytes, "so many pools of this `width`")
        self.blank = UNKNOWN if event.filled else UNWRITTEN
        self.partition = Partition([self.whole], budget)
        self.blocks: dict[int, Block] = {}  # never the sink's
        self._parts: dict[tuple[object, ...], Part] = {}

    def contains(self, number: int) -> bool:
        return 0 <= number < self.event.blocks

    def block(self, number: int) -> Block | None:
        """None for the sink, and outside the pool."""
        block = self.blocks.get(number)
        if block is None and 0 <= number < self.event.blocks and number not in self.sink:
            block = self.blocks[number] = Block(self, number)
        return block

    def part(
        self,
        layers: list[int] | None,
        heads: list[int] | None = None,
        dims: list[tuple[int, int]] | None = None,
    ) -> Part:
        """None stands for all."""
        if layers is None and heads is None and dims is None:
            return self.whole
        key = (None if layers is None else tuple(layers), tuple(heads or ()), tuple(dims or ()))
        if key not in self._parts:
            spans = dims and joined(dims)
            part = Part(
                self.whole.layers if layers is None else frozenset(layers),
                frozenset(heads) if heads else self.whole.heads,
                frozenset().union(*spans) if spans else self.whole.dims,
            )
            if not all(map(frozenset.issubset, part, self.whole)):
                raise UndeclaredError
            self.budget.keep(part.bytes if dims else _MEMBER_BYTES * 16, _PARTS)
            self._parts[key] = self.whole if part == self.whole else part
        return self._parts[key]

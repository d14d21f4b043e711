"""Following one slot's content back through the copies, to the write that made it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from kvscope.analysis.whereabouts import Place, Whereabouts
from kvscope.log.events import Adopt, Alloc, Copy, Event, Hold, Ownership, Pool, Write
from kvscope.log.store import EventLog


class Stage(NamedTuple):
    number: int  # the event's index
    event: Event
    place: Place
    source: Place | None  # of a copy
    before: Trail | None  # what the slot held until then


@dataclass
class Trail:
    place: Place
    """As far back as it has been followed."""
    stages: list[Stage] = field(default_factory=list)
    write: tuple[int, Write, int] | None = None  # its index, the event, and which of its slots
    ended: bool = False

    def meet(self, index: int, event: Write | Copy | Ownership, where: Whereabouts) -> bool:
        """Go back past an event, and say if it touched this slot."""
        pool, slot, layer, head, dim = self.place
        if pool != (event.dst if isinstance(event, Copy) else event.pool):
            return False
        if isinstance(event, Ownership):
            touched = slot // where.pools[pool].block_size in event.blocks
            self.ended = touched and not isinstance(event, Hold)
            return touched
        if event.layers is not None and layer not in event.layers:
            return False
        if event.dims is not None and not any(start <= dim < stop for start, stop in event.dims):
            return False
        if isinstance(event, Write):
            row = None if event.heads and head not in event.heads else where.row(index, event, slot)
            if row is not None:
                self.write, self.ended = (index, event, row), True
            return row is not None
        if slot not in event.dst_slots:
            return False
        source = _source(event, self.place, where.pools)
        self.place = source or self.place
        return source is not None


def follow(log: EventLog, where: Whereabouts, place: Place, last: int) -> Trail:
    """The trail of `place` as of event `last`. Each slot on it starts a side trail, to its previous owner."""
    main = Trail(place, ended=place.slot == -1)
    sides: list[Trail] = []
    joins: list[tuple[Trail, Trail]] = []
    for index, event in log.timed(log.backwards(last)):
        if not isinstance(event, (Write, Copy, Alloc, Adopt, Hold)):
            continue
        if main.ended and not sides:
            break
        # Side trails go on past an alloc, since it leaves the old bytes where they are.
        if not isinstance(event, (Alloc, Hold)):
            sides = [side for side in sides if not (side.meet(index, event, where) and side.ended)]
            sides = _join(sides, joins)
        if main.ended or (isinstance(event, Hold) and event.holder != where.request):
            continue
        place = main.place
        if main.meet(index, event, where):
            before = None if isinstance(event, Adopt | Hold) else Trail(place)
            source = main.place if isinstance(event, Copy) else None
            main.stages.append(Stage(index, event, place, source, before))
            sides += filter(None, [before])
    for side, leader in reversed(joins):
        side.write = leader.write
    return main


def _join(sides: list[Trail], joins: list[tuple[Trail, Trail]]) -> list[Trail]:
    """Trails that meet end alike, so one goes on for all. Else KV that moves often costs quadratic time."""
    leaders: dict[Place, Trail] = {}
    for side in sides:
        if leaders.setdefault(side.place, side) is not side:
            joins.append((side, leaders[side.place]))
    return list(leaders.values())


def _source(copy: Copy, place: Place, pools: dict[str, Pool]) -> Place | None:
    """Where a copy takes `place` from. Padding, and what a length mismatch leaves over, move nothing."""
    src_heads = pools[copy.src].heads if copy.src_heads is None else copy.src_heads
    dst_heads = pools[copy.dst].heads if copy.dst_heads is None else copy.dst_heads
    heads = dict(zip(dst_heads, src_heads, strict=False))
    slots = {dst: src for dst, src in zip(copy.dst_slots, copy.src_slots, strict=False) if src != -1}
    if place.head not in heads or place.slot not in slots:
        return None
    return Place(copy.src, slots[place.slot], place.layer, heads[place.head], place.dim)

"""What the pools' blocks hold after some events, and the copies in flight between them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import field

from kvscope.analysis.ordering import Ordering, lane_of
from kvscope.analysis.parts import Block, Change, Flight
from kvscope.analysis.reuse import Tree
from kvscope.log import events as ev

_UNUSED = Block()


def spans(slots: list[int], size: int) -> Iterator[tuple[int, int, int]]:
    """Neighbours within one block: where in the list they begin, their first slot, and how many."""
    at, total = 0, len(slots)
    while at < total:
        slot = slots[at]
        stop, last = at + 1, min(total, at + size - slot % size)
        while stop < last and slots[stop] == slot + stop - at:
            stop += 1
        yield at, slot, stop - at
        at = stop


class Slots(Tree):
    count: int = 0
    """How many events have been applied."""
    blocks: dict[str, dict[int, Block]] = field(default_factory=dict)
    """Free blocks are absent, unless a copy is in flight."""
    flights: dict[str, list[Flight]] = field(default_factory=dict)  # by lane, oldest first
    ordering: Ordering = field(default_factory=Ordering)

    def _fill(
        self, pool: str, slot: int, tokens: Sequence[int | None], request: str | None, position: int
    ) -> None:
        """Put `tokens` in one block, from `slot` on."""
        number, offset = divmod(slot, self.pools[pool].block_size)
        if block := self.blocks[pool].get(number):
            if offset > len(block.tokens):
                block.tokens += [None] * (offset - len(block.tokens))
            block.tokens[offset : offset + len(tokens)] = tokens
            if request is not None:
                block.request, block.start = request, position - offset

    def _copy(self, event: ev.Copy, change: Change) -> None:
        size = self.pools[event.src].block_size
        tokens: list[int | None] = []
        owners: list[tuple[str | None, int]] = []  # for each slot: whose, and its position less its place
        for at, slot, length in spans(event.src_slots, size):
            source, offset = self.blocks[event.src].get(slot // size, _UNUSED), slot % size
            tokens += (source.tokens[offset : offset + length] + [None] * length)[:length]
            owners += [(source.request, source.start + offset - at)] * length
        for at, slot, length in spans(event.dst_slots[: len(tokens)], self.pools[event.dst].block_size):
            request, shift = owners[at + length - 1]
            self._fill(event.dst, slot, tokens[at : at + length], request, shift + at)
        sources, targets = (
            self._blocks_of(event.src, event.src_slots),
            self._blocks_of(event.dst, event.dst_slots),
        )
        change.touched += [(event.src, sources), (event.dst, targets)]
        if event.stream is not None:
            self.ordering.issue(self.count, event.stream, event.rank)
            flight = Flight(self.count, event.rank, event.src, sources, event.dst, targets)
            self.flights.setdefault(lane_of(event.stream, event.rank), []).append(flight)
            self._count_flight(flight, 1)

    def _record(self, event: ev.Record, change: Change) -> None:
        self.ordering.apply(self.count, event)

    def _wait(self, event: ev.Wait | ev.Sync, change: Change) -> None:
        if event.event in self.ordering.marks:
            change.follows = self.ordering.marks[event.event].index
        if not any(self.flights.values()):
            return  # order matters here only to land copies, and this can tell nothing of a later one
        self.ordering.apply(self.count, event)
        if isinstance(event, ev.Sync):
            host = self.ordering.host(event.rank)
            for lane, flights in self.flights.items():
                self._land(
                    flights, bisect_right(flights, host.get(lane, -1), key=attrgetter("index")), change
                )

    def _end(self, event: ev.End, change: Change) -> None:
        for flights in self.flights.values():
            self._land(flights, len(flights), change)

    def _inside(self, pool: str, blocks: list[int]) -> list[int]:
        total = self.pools[pool].blocks
        return [block for block in blocks if 0 <= block < total]

    def _blocks_of(self, pool: str, slots: list[int]) -> list[int]:
        size = self.pools[pool].block_size
        if len(slots) == 1:  # as in every decode
            return self._inside(pool, [slots[0] // size])
        return self._inside(pool, list(dict.fromkeys([slot // size for slot in slots])))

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
        if not self.blocks[pool][number].code:
            del self.blocks[pool][number]

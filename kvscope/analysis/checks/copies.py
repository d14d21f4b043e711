"""Copies: contents move slot by slot and head by head, and keep the write that they descend from."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvscope.analysis.checks.accesses import Accesses
from kvscope.analysis.checks.causes import Cause
from kvscope.analysis.checks.labels import UNKNOWN, UNWRITTEN, Label, move
from kvscope.analysis.checks.pieces import of_slots
from kvscope.analysis.checks.rereads import disturb
from kvscope.analysis.checks.shadows import (
    MISREADS,
    Block,
    Fact,
    Facts,
    Part,
    PoolShadow,
    UndeclaredError,
    suspect,
)
from kvscope.analysis.checks.shapes import uneven
from kvscope.analysis.words import count
from kvscope.log.events import Copy

KEPT_COPIES = 3
"""How many of a content's latest copies a finding shows."""

_FREE_CARGO, _CARGO_BYTES = 1 << 17, 512  # it is let go when it lands, so only a vast one is paid for


class Route(NamedTuple):
    """A part of the source. Its heads stay themselves, unless `heads` pairs its only one with another."""

    part: Part
    heads: tuple[int, int] | None = None

    def target(self, part: Part) -> Part:
        return part if self.heads is None else part._replace(heads=frozenset(self.heads[1:]))


class Cargo(NamedTuple):
    block: Block
    low: int
    part: Part
    labels: Sequence[Label]
    facts: Facts


class Copies:
    def __init__(self, accesses: Accesses) -> None:
        self.accesses = accesses
        self.races = accesses.races
        self.copies = 0

    def copy(self, index: int, event: Copy) -> None:
        source, target = self.accesses.pools[event.src], self.accesses.pools[event.dst]
        self.copies += 1
        self.accesses.inferred += event.inferred
        self.races.issue(index, event)
        fault = self._check_form(index, event, source, target)
        routes = self._routes(event, source, target)
        budget = self.accesses.budget
        # All is read before anything lands, since the two sides may overlap.
        cargo: list[Cargo] = []
        paid = 0
        for slot, target_slot, length in _pairs(event, source.size, target.size):
            self.accesses.slots += 2 * length
            cargo += self._lift(index, event, source, slot, target, target_slot, length, routes)
            if len(cargo) > _FREE_CARGO:
                budget.keep(_CARGO_BYTES * (len(cargo) - paid), "a copy of so many slots and heads")
            paid = len(cargo)
        for block, low, part, labels, facts in cargo:
            if block.runs:
                disturb(block)
            high = low + len(labels)
            for shadow in block.select(part):
                if cause := self.races.write(index, block, shadow, low, high) or fault:
                    suspect(facts, low, "corrupt-bytes", cause)
                shadow.put(low, high, labels, facts)

    def _check_form(self, index: int, event: Copy, source: PoolShadow, target: PoolShadow) -> Cause | None:
        fault = None
        heads = [len(side) for side in _heads(event, source, target)]
        for noun, (given, wanted) in ("slot", (len(event.src_slots), len(event.dst_slots))), ("head", heads):
            if given != wanted:
                message = f"a copy takes {count(given, noun)} of {source.name} to {wanted:,} of {target.name}"
                fault = uneven(self.accesses.ledger, ("copy", index), target, event.request, noun, message)
                missed = event.dst_slots[given:] if noun == "slot" else event.dst_slots
                for _, slot, length in of_slots(missed, 0, len(missed), 0, target.size):
                    if block := target.blocks.get(slot // target.size):
                        block.blame(fault, MISREADS, slot % target.size, slot % target.size + length)
        for role, pool, layout in ("read", source, event.src_layout), ("write", target, event.dst_layout):
            if layout is not None:
                fault = self.accesses.layouts.check((role, index), pool, event.request, layout, None) or fault
        return fault

    def _routes(self, event: Copy, source: PoolShadow, target: PoolShadow) -> list[Route]:
        alike = source.event.heads == target.event.heads and source.whole == target.whole
        if alike and event.src_heads is None and event.dst_heads is None:
            return [Route(source.part(event.layers, None, event.dims))]
        named = sorted(target.whole.layers) if event.layers is None else event.layers
        layers, _, dims = source.part(named, None, event.dims)
        ours, theirs = _heads(event, source, target)
        if not (source.whole.heads.issuperset(ours) and target.whole.heads.issuperset(theirs)):
            raise UndeclaredError
        senders = dict(zip(theirs, ours, strict=False))
        same = frozenset(head for head, sender in senders.items() if head == sender)
        moved = [(sender, head) for head, sender in senders.items() if head != sender]
        return [
            Route(Part(layers, same, dims)),
            *(Route(Part(layers, frozenset(pair[:1]), dims), pair) for pair in moved),
        ]

    def _lift(
        self,
        index: int,
        event: Copy,
        source: PoolShadow,
        slot: int,
        target: PoolShadow,
        target_slot: int,
        length: int,
        routes: list[Route],
    ) -> Iterator[Cargo]:
        """Read one piece of the source, and say what will land."""
        block, source_fault = self.accesses.admit("read", index, source, slot, event.request)
        landing, _ = self.accesses.admit("write", index, target, target_slot, event.request)
        low, target_low = slot % source.size, target_slot % target.size
        if block is None:
            if landing is not None:  # the sink holds nothing, and what lies outside a pool is anyone's guess
                blank = [UNKNOWN if source_fault else UNWRITTEN] * length
                for route in routes:
                    yield Cargo(landing, target_low, route.target(route.part), blank, [None] * length)
            return
        if landing is not None:
            for cause, kinds, first, last in block.blames:
                if MISREADS[0] in kinds and max(first, low) < min(last, low + length):
                    shift = target_low - low
                    landing.blame(cause, MISREADS, max(first, low) + shift, min(last, low + length) + shift)
        for route in routes:
            for part, shadow in block.parts(route.part):
                if not event.staged:
                    self.races.read(index, block, shadow, low, low + length)
                if landing is None:
                    continue
                labels = shadow.labels[low : low + length]
                if route.heads is not None:
                    labels = [move(label, *route.heads) for label in labels]
                facts = _carry(shadow.facts[low : low + length], index, landing.number, low - target_low)
                if source_fault:
                    suspect(facts, target_low, "corrupt-bytes", source_fault)
                yield Cargo(landing, target_low, route.target(part), labels, facts)


def _heads(event: Copy, source: PoolShadow, target: PoolShadow) -> tuple[list[int], list[int]]:
    return (
        source.event.heads if event.src_heads is None else event.src_heads,
        target.event.heads if event.dst_heads is None else event.dst_heads,
    )


def _pairs(event: Copy, source_size: int, target_size: int) -> Iterator[tuple[int, int, int]]:
    """First slots and lengths of the stretches that stay inside one block on both sides."""
    if source_size == 1:
        pairs = zip(event.src_slots, event.dst_slots, strict=False)
        yield from [(slot, target_slot, 1) for slot, target_slot in pairs if slot != -1 != target_slot]
        return
    paired = min(len(event.src_slots), len(event.dst_slots))
    for row, slot, length in of_slots(event.src_slots, 0, paired, 0, source_size):
        if slot != -1:
            for inner, target_slot, part in of_slots(event.dst_slots, row, row + length, 0, target_size):
                if target_slot != -1:
                    yield slot + inner - row, target_slot, part


def _carry(facts: Facts, index: int, block: int, shift: int) -> Facts:
    carried: list[Fact | None] = []
    old = new = None
    for fact in facts:
        if fact is not old:
            old = fact
            new = fact and Fact(
                fact.origin, block, fact.shift + shift, (*fact.copies[1 - KEPT_COPIES :], index)
            )
        carried.append(new)
    return carried

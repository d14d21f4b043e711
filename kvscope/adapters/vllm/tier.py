"""One tier's blocks and tree nodes, as the log has them. Its groups' pools share one set of block numbers."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.groups import Group
from kvscope.log import events as ev
from kvscope.trace.source import caller

__kvscope_plumbing__ = True

IN_FLIGHT = "in flight"
"""Holds what vLLM keeps for no request, until a step, a copy or a transfer is over."""


def node(block_hash: bytes, group: Group) -> str:
    """vLLM's hash names a node of the tree, and nothing else. Groups of one block size share nodes."""
    return f"{block_hash[:8].hex()}/{group.size}"


def node_at(request: Any, group: Group, stop: int) -> str | None:
    """The node that ends at a request's token number `stop`."""
    index = stop // group.manager.block_pool.hash_block_size - 1
    return node(request.block_hashes[index], group) if 0 <= index < len(request.block_hashes) else None


class Tier:
    def __init__(self, name: str, recording: Recording, lingers: bool = False) -> None:
        """If it `lingers`, a block freed between steps stays in flight, as the next may store from it."""
        self.name, self.recording, self._lingers = name, recording, lingers
        self.homes: dict[int, Group] = {}  # the group that had each block last
        self.references: Counter[int] = Counter()
        self.in_flight = 0
        self.nodes: dict[tuple[Group, str], list[int]] = {}  # vLLM may cache one prefix in several blocks
        self.unknown: set[int] = set()  # adopted, and not yet credited to a request
        self._lingering: dict[Group, list[int]] = {}
        self._held_back: list[ev.Event] | None = None
        self._before: dict[int, int] = {}  # references when that began, of blocks that have changed since

    def emit(self, *events: ev.Event) -> None:
        if self._held_back is None:
            self.recording.emit(*events)
            return
        at = caller()
        for event in events:
            event.at = at
        self._held_back += events

    def hold_back(self) -> None:
        """Events wait until `flush`, so that copies out of the blocks as they are now can go first."""
        self._held_back = []
        self.release_lingering()

    def flush(self) -> None:
        events, self._held_back = self._held_back, None
        self._before.clear()
        if events:
            self.recording.emit(*events)

    def was_held(self, block: int) -> bool:
        """Whether it has a holder in the log, without the events that are held back."""
        return self._before.get(block, self.references[block]) > 0

    def release_lingering(self) -> None:
        for group, blocks in self._lingering.items():
            self._apply(ev.Release, group, blocks, IN_FLIGHT)
        self._lingering.clear()

    def alloc(self, group: Group | None, blocks: list[int], holder: str, filled: bool = False) -> None:
        """Without a group, the blocks go to something that is not recorded. `filled` ones are adopted."""
        for block in blocks:
            home = self.homes.get(block)
            if home and self.references[block] > 0 and (home is not group or filled):
                # The checks must see this in the pool where the block is still held.
                self.change(ev.Alloc, home, [block], holder)
                self.change(ev.Release, home, [block], holder)
        if group is None:
            for block in blocks:
                self.homes.pop(block, None)
            self.unknown.difference_update(blocks)
        else:
            self.change(ev.Adopt if filled else ev.Alloc, group, blocks, holder)

    def change(
        self, kind: type[ev.Ownership], group: Group, blocks: list[int], holder: str, *then: ev.Event
    ) -> None:
        """`then` are events to follow, since one `emit` costs more than an event does."""
        if self._lingers and kind is ev.Release and self._held_back is None:
            last = [block for block in blocks if self.references[block] == 1]
            self._lingering.setdefault(group, []).extend(last)
            self._apply(ev.Hold, group, last, IN_FLIGHT)
        self._apply(kind, group, blocks, holder, *then)

    def _apply(
        self, kind: type[ev.Ownership], group: Group, blocks: list[int], holder: str, *then: ev.Event
    ) -> None:
        if blocks:
            step, references = -1 if kind is ev.Release else 1, self.references
            if self._held_back is not None:
                for block in blocks:
                    self._before.setdefault(block, references[block])
            for block in blocks:
                references[block] = references.get(block, 0) + step
            if holder == IN_FLIGHT:
                self.in_flight += step * len(blocks)
            if kind is ev.Alloc or kind is ev.Adopt:
                for block in blocks:
                    self.homes[block] = group
                (self.unknown.update if kind is ev.Adopt else self.unknown.difference_update)(blocks)
            self.emit(kind(self.name + group.suffix, blocks, holder), *then)
        elif then:
            self.emit(*then)

    def change_at_home(self, kind: type[ev.Ownership], blocks: Iterable[int], holder: str) -> None:
        """The same, for a caller that is of no group."""
        by_group: dict[Group, list[int]] = {}
        for block in blocks:
            if home := self.homes.get(block):
                by_group.setdefault(home, []).append(block)
        for group, own in by_group.items():
            self.change(kind, group, own, holder)

    def store(
        self, group: Group, block: int, name: str, request: Any, owner: str, stop: int
    ) -> list[ev.Event]:
        """`block` holds node `name`, which ends at the request's token number `stop`."""
        blocks = self.nodes.setdefault((group, name), [])
        blocks.append(block)
        if len(blocks) > 1:
            return []
        start = (stop - 1) // group.size * group.size
        tokens = request._all_token_ids[start:stop]
        return [ev.Store(name, group.name(self.name), block, node_at(request, group, start), tokens, owner)]

    def evict(self, group: Group, block: int, name: str, reason: str, by: str | None) -> list[ev.Event]:
        blocks = self.nodes[group, name]
        shown = blocks[0] == block
        blocks.remove(block)
        if blocks:
            return [ev.Store(name, group.name(self.name), blocks[0])] if shown else []
        del self.nodes[group, name]
        return [ev.Evict(name, group.name(self.name), reason, by)]

"""Old events, looked up only when something is wrong: where they came from, and how to name them."""

from collections.abc import Hashable

from kvscope.analysis.words import numbered, positions, quoted
from kvscope.log.events import Access, Copy, Decide, Event, Evict, Note, Ownership, Read
from kvscope.log.findings import Site
from kvscope.log.store import CHUNK_EVENTS, EventLog


def who(request: str | None) -> str:
    return "padding" if request is None else f"request {quoted(request)}"


def actor(stream: str | None, rank: int, among_ranks: bool = False) -> str:
    if stream is not None:
        return stream
    return f"the host of rank {rank}" if rank or among_ranks else "the host"


class Sites:
    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.block_sizes: dict[str, int] = {}
        self._pages: dict[int, list[Hashable]] = {}
        self._sources: dict[Hashable, Hashable] = {}

    def source(self, index: int) -> Hashable:
        """What tells the code behind one event from other code, with or without an `at`."""
        # By the page, since each repeat of a finding asks, and an old event costs a chunk's decoding.
        number, offset = divmod(index, CHUNK_EVENTS)
        page = self._pages.setdefault(number, [])
        if offset >= len(page):
            first = number * CHUNK_EVENTS
            sources = map(_source, self.log.between(first + len(page), first + CHUNK_EVENTS))
            page += [self._sources.setdefault(source, source) for source in sources]
        return page[offset]

    def site(self, role: str, index: int) -> Site:
        event = self.log[index]
        at = event.at or self.log.line(index)
        public = event.public if isinstance(event, Decide | Note) else True
        return Site(index, role, getattr(event, "stream", None), event.step, self._text(event), at, public)

    def _text(self, event: Event) -> str:
        if isinstance(event, Access) and event.anonymous:
            named = ("layer", event.layers), ("head", event.heads)
            parts = [numbered(noun, ids) for noun, ids in named if ids]
            return ", ".join([self._side(event.pool, event.slots) if event.slots else event.pool, *parts])
        if isinstance(event, Access):
            length = event.size
            rows = "padding rows"
            if event.request is not None:
                rows = f"{who(event.request)}, {positions(event.start, length)}"
            layers = "" if event.layers is None else f", {numbered('layer', event.layers)}"
            return f"{'attention' if isinstance(event, Read) else 'new KV'}, {rows}{layers}"
        if isinstance(event, Copy):
            sides = f"{self._side(event.src, event.src_slots)} -> {self._side(event.dst, event.dst_slots)}"
            layers = "" if event.layers is None else f", {numbered('layer', event.layers)}"
            return f"copy {sides}{layers}{'' if event.request is None else f', for {who(event.request)}'}"
        if isinstance(event, Ownership):
            return f"{event.pool} {numbered('block', event.blocks)}, by {quoted(event.holder)}"
        if isinstance(event, Evict):
            return f"node {quoted(event.node)} leaves {event.pool}"
        if isinstance(event, Decide | Note):
            return f"rank {event.rank}: {event.what} = {quoted(event.value)}"
        return event.op

    def _side(self, pool: str, slots: list[int]) -> str:
        return f"{pool} {numbered('block', (slot // self.block_sizes[pool] for slot in slots if slot != -1))}"


def _source(event: Event) -> Hashable:
    if isinstance(event, Access):
        return type(event), event.at, event.stream, event.pool
    if isinstance(event, Copy):
        # One line may copy from any tier. The pools only stand in for a line that is not given.
        return Copy, event.at or (event.src, event.dst), event.stream, event.reason
    return type(event), event.at, getattr(event, "pool", None)

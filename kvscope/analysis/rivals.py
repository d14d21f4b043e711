"""What a request could have reused when it was admitted: other requests' prefixes, and tree nodes."""

from dataclasses import dataclass, field

from kvscope.analysis.identities import differing_fields
from kvscope.analysis.prefixes import Split, common_length, identity_split
from kvscope.log.events import (
    Append,
    Event,
    Evict,
    Finish,
    Lookup,
    Name,
    Pool,
    Request,
    Rollback,
    Store,
    Write,
)


@dataclass(slots=True)
class Rival:
    """Another request, or this one before a preemption. Only how it compares is kept, not its tokens."""

    name: str
    declared: int
    split: Split | None
    earlier: bool  # it was submitted or admitted first
    length: int = 0
    common: int = 0
    token: int | None = None  # its first that differs
    computed: int = 0
    finished: bool = False
    ranks: set[int] = field(default_factory=set)  # those that computed any of it

    @property
    def shared(self) -> int:
        """How many positions of its KV would have served."""
        return min(self.common, self.split.position) if self.split else self.common


@dataclass(slots=True)
class Node:
    """A tree node whose first token lies on the request's path."""

    start: int
    matched: int  # where it stops matching
    end: int
    request: str | None
    pools: dict[str, int] = field(default_factory=dict)  # its copies, with the event that stored each
    evictions: dict[str, int] = field(default_factory=dict)  # the latest from each pool


class Rivals:
    """Compares every request in a log, and the tree of one `rank`, with one request's `tokens`."""

    def __init__(self, request: Request, tokens: list[int], rank: int) -> None:
        self.request, self.tokens, self.rank = request, tokens, rank
        # The last token's logits are needed, unless the request samples nothing.
        self.reusable = len(tokens) - (request.options.get("max_tokens") != 0)
        self.layers: dict[str, set[int]] = {}  # by pool
        self.requests: dict[str | None, Rival] = {}
        self.nodes: dict[Name | None, Node] = {}

    def apply(self, index: int, event: Event) -> None:
        if isinstance(event, Write):
            if rival := self.requests.get(event.request):
                rival.computed = max(rival.computed, event.start + event.size)
                rival.earlier = True
                rival.ranks.add(event.rank)
        elif isinstance(event, Append):
            self._extend(self.requests[event.request], event.tokens)
        elif isinstance(event, Store):
            if event.rank == self.rank:
                self._store(index, event)
        elif isinstance(event, Pool):
            self.layers[event.pool] = set(event.layers)
        elif isinstance(event, Evict):
            node = self.nodes.get(event.node)
            if node and not event.copies and node.pools.pop(event.pool, None) is not None:
                node.evictions[event.pool] = index
        elif isinstance(event, Request):
            earlier = self.request.request not in self.requests and event.request != self.request.request
            rival = Rival(event.request, index, identity_split(self.request, event), earlier)
            self.requests[event.request] = rival
            self._extend(rival, event.tokens)
        elif isinstance(event, Lookup):
            self.requests[event.request].earlier = True
        elif isinstance(event, Finish):
            self.requests[event.request].finished = True
        elif isinstance(event, Rollback):
            rival = self.requests[event.request]
            rival.length, rival.computed = min(rival.length, event.length), min(rival.computed, event.length)
            if rival.length <= rival.common:
                rival.common, rival.token = rival.length, None

    def covering(self, position: int) -> list[Node]:
        """The nodes, in the tree or gone, that hold the right KV for `position`."""
        return [node for node in self.nodes.values() if node.start <= position < node.matched]

    def lost_layers(self, node: Node) -> set[int]:
        """The layers that a node had a copy of, and no longer has in any pool."""
        had, has = (
            {n for pool in pools for n in self.layers[pool]} for pools in (node.evictions, node.pools)
        )
        return had - has

    def _extend(self, rival: Rival, tokens: list[int]) -> None:
        if rival.common == rival.length:
            same = common_length(self.tokens[rival.common : rival.common + len(tokens)], tokens)
            rival.common += same
            rival.token = tokens[same] if same < len(tokens) else None
        rival.length += len(tokens)

    def _store(self, index: int, event: Store) -> None:
        node = self.nodes.get(event.node)
        if event.tokens and not (node and node.pools):
            # A name may come back for another node once the old one has left the tree.
            if node:
                self.nodes[f"\0{index}"] = self.nodes.pop(event.node)
            node = self._place(event)
        if node:
            self.nodes[event.node] = node
            node.pools[event.pool] = index
            node.evictions.pop(event.pool, None)

    def _place(self, event: Store) -> Node | None:
        start, parent = 0, self.nodes.get(event.parent)
        if event.parent is not None:
            if parent is None or parent.matched < parent.end:
                return None
            start = parent.end
        elif not event.request and event.identity and differing_fields(self.request.identity, event.identity):
            return None
        end = start + len(event.tokens)
        matched = start + common_length(self.tokens[start:end], event.tokens)
        if (owner := self.requests.get(event.request)) and owner.split:
            matched = min(matched, owner.split.position)
        return Node(start, matched, end, event.request) if matched > start else None

"""What the state at a cursor is made of."""

from typing import Any

from msgspec import Struct

from kvscope.log import events as ev
from kvscope.log.events import CACHE, Name

STATUSES = ("free", "held", "cached", "in flight")


class Block(Struct, array_like=True, gc=False):
    holders: list[str] = []  # one entry a reference
    tokens: list[int | None] = []  # by slot; None is unwritten, or not known
    request: str | None = None  # whose KV was last put here
    start: int = 0  # the position that its first slot stands for
    inbound: int = 0  # copies in flight
    outbound: int = 0
    node: Name | None = None  # the one last stored here

    @property
    def locks(self) -> int:
        return len(self.holders) - self.holders.count(CACHE)

    @property
    def code(self) -> int:
        """Its place in `STATUSES`: exactly one, so that their totals add up to the pool."""
        if self.inbound or self.outbound:
            return 3
        return 0 if not self.holders else 2 if self.holders.count(CACHE) == len(self.holders) else 1

    @property
    def status(self) -> str:
        return STATUSES[self.code]


class Request(Struct, array_like=True):
    tokens: list[int]
    prompt: int
    identity: dict[str, Any]
    arrived: int  # the index of its first event
    status: str = "waiting"  # then "running", "preempted", or why it finished
    finished: bool = False
    held: int = 0
    computed: int = 0
    tables: dict[str, list[int]] = {}  # by pool; -1 where there is no block
    lookups: dict[int, ev.Lookup] = {}  # the latest, by rank


class Node(Struct, array_like=True, gc=False):
    parent: Name | None
    tokens: list[int]
    identity: dict[str, Any]
    rank: int
    prefix: int  # a hash of its identity and all tokens up to its last, the same on every rank
    blocks: dict[str, int | None] = {}
    repeats: dict[str, int] = {}  # the number of copies, in each pool that has several

    def copies(self, pool: str) -> int:
        return self.repeats.get(pool, int(pool in self.blocks))


class Flight(Struct, array_like=True):
    """A copy that its host has issued and not yet seen done."""

    index: int
    rank: int
    src: str
    sources: list[int]
    dst: str
    targets: list[int]


class Change(Struct, gc=False):
    """What one event did."""

    touched: list[tuple[str, list[int]]] = []  # blocks, by pool
    requests: list[str] = []  # whose state changed
    node: Node | None = None  # as it was stored or evicted
    regrouped: tuple[int, ...] = ()  # prefixes whose twins changed
    landed: list[Flight] = []
    follows: int | None = None  # the record that a wait or sync is for

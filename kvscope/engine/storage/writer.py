"""Writing host blocks through to the store."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

from kvscope.engine.blocks import HOST
from kvscope.engine.request import Request
from kvscope.engine.storage.access import Access
from kvscope.engine.storage.entries import Entry, write_entry
from kvscope.engine.storage.journal import STORAGE
from kvscope.engine.storage.link import Job
from kvscope.engine.tree import Node


@dataclass(frozen=True)
class Write:
    key: str
    block: int
    tokens: int
    request: str


class Writer:
    """A write holds its host block until it is consumed, which bounds what a slow store piles up."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.host = access.tiers.host
        self.queued: deque[Write] = deque()  # their offloads may still be in flight
        self.started: deque[tuple[Write, Job]] = deque()

    def __len__(self) -> int:
        return len(self.started) + len(self.queued)

    def add(self, node: Node, tokens: int, request: Request) -> None:
        """Queue a put of the first `tokens` of a node's host copy."""
        self.host.hold([node.blocks[HOST]], STORAGE)
        self.queued.append(Write(self.access.keys.of(node, tokens), node.blocks[HOST], tokens, request.name))

    def poll(self) -> int:
        """Start the puts whose offloads have landed. Returns how many of the oldest are over."""
        while self.queued and not self.access.hazards(self.queued[0].block, writing=False):
            self._start()
        return len(list(takewhile(self.access.link.done, (job for _, job in self.started))))

    def consume(self, count: int, what: str) -> None:
        """Wait for the oldest writes, and let go of their blocks. A put that failed is not tried again."""
        count = min(count, len(self))
        while len(self.started) < count:
            self._start()
        for _, job in islice(self.started, count):
            self.access.link.wait(job)
        # Only now: an interrupt during the wait must leave them to be released later.
        over = [self.started.popleft() for _ in range(count)]
        if over:
            self.access.journal.note(what, count=count, failed=sum(bool(job.failure) for _, job in over))
            self.host.release([write.block for write, _ in over], STORAGE)

    def discard(self) -> None:
        self.host.release([write.block for write in (*(w for w, _ in self.started), *self.queued)], STORAGE)
        self.started.clear()
        self.queued.clear()

    def _start(self) -> None:
        access, write = self.access, self.queued.popleft()
        access.wait(access.hazards(write.block, writing=False))
        name = access.journal.put(write.block, write.tokens, write.request)
        entry = Entry(name, access.connector.pack(write.block, write.tokens))
        previous = self.started[-1][1] if self.started else None
        job = access.link.submit(partial(write_entry, key=write.key, entry=entry), after=previous)
        self.started.append((write, job))

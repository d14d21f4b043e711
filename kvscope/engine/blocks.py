"""A pool of blocks with named holders. Bookkeeping only: the bytes are in `cache.py`."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from kvscope.log import events
from kvscope.log.events import CACHE
from kvscope.trace import Recorder

__kvscope_plumbing__ = True

DEVICE = "device"
HOST = "host"
WINDOW, WINDOW_HOST = WINDOW_POOLS = ("window", "window-host")  # only if a model mixes kinds of layer


class Move(NamedTuple):
    """The first `tokens` slots of block `src` go to block `dst`."""

    src: int
    dst: int
    tokens: int


class BlockPool:
    def __init__(self, name: str, blocks: int, recorder: Recorder) -> None:
        self.name = name
        self.free = deque(range(blocks))
        self.holders: dict[int, list[str]] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Blocks that only the cache holds, least recently used first."""
        self._recorder = recorder

    def alloc(self, count: int, holder: str) -> list[int]:
        if count > len(self.free):
            raise RuntimeError(
                f"the {self.name} pool has {len(self.free)} free blocks, and {count} are needed"
            )
        blocks = [self.free.popleft() for _ in range(count)]
        self._add(events.Alloc(self.name, blocks[:], holder))
        return blocks

    def hold(self, blocks: Iterable[int], holder: str) -> None:
        self._add(events.Hold(self.name, list(blocks), holder))

    def release(self, blocks: Iterable[int], holder: str) -> None:
        """Blocks that fall idle will be evicted in the order given."""
        event = events.Release(self.name, list(blocks), holder)
        if event.blocks:
            self._recorder.emit(event)
        for block in event.blocks:
            if holder not in self.holders.get(block, ()):
                raise RuntimeError(f"{holder!r} releases {self.name} block {block}, which it does not hold")
            self.holders[block].remove(holder)
            self._file(block)

    def touch(self, blocks: Iterable[int]) -> None:
        """Count blocks as just used."""
        for block in blocks:
            if block in self.idle:
                self.idle.move_to_end(block)

    def _add(self, event: events.Ownership) -> None:
        if event.blocks:
            self._recorder.emit(event)
        for block in event.blocks:
            self.holders.setdefault(block, []).append(event.holder)
            self._file(block)

    def _file(self, block: int) -> None:
        holders = self.holders[block]
        if block in self.idle:
            del self.idle[block]
        if not holders:
            del self.holders[block]
            self.free.append(block)
        elif len(holders) == 1 and holders[0] == CACHE:
            self.idle[block] = None

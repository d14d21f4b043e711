"""`leak` by the cache itself: it still holds a block that no lookup can find any more."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

from kvscope.analysis.checks.causes import Ledger
from kvscope.analysis.checks.shadows import Block, PoolShadow
from kvscope.analysis.words import count, numbered, quoted
from kvscope.log.events import CACHE, Evict, Name, Store
from kvscope.log.findings import Finding


class Evictions:
    """Only `store` and `evict` lines say what a lookup can find. Without them, the cache never leaks."""

    def __init__(self, ledger: Ledger, pools: dict[str, PoolShadow]) -> None:
        self.ledger = ledger
        self.pools = pools
        self.stored = self.removed = 0  # as engines count them: a reset of the whole cache removes none
        self._blocks: dict[tuple[str, Name], Block] = {}  # by pool and node
        self._nodes: Counter[Block] = Counter()
        self._evicted: dict[Block, int] = {}  # the event that took its last node

    def store(self, index: int, event: Store) -> None:
        self.stored += 1
        self._detach(event)
        if event.block is not None and (block := self.pools[event.pool].block(event.block)):
            self._blocks[event.pool, event.node] = block
            self._nodes[block] += 1
            self._evicted.pop(block, None)

    def evict(self, index: int, event: Evict) -> None:
        self.removed += event.reason != "cleared"
        # While copies are left, the line does not say which block went.
        if not event.copies and (block := self._detach(event)) and not self._nodes[block]:
            self._evicted[block] = index

    def lingering(self) -> dict[Block, int]:
        """The evicted blocks that the cache still holds, each with its `evict`."""
        # A reference taken since is for something else.
        return {
            block: evicted
            for block, evicted in self._evicted.items()
            if CACHE in block.holders and block.holders[CACHE][0] < evicted
        }

    def end(self, index: int, drained: Callable[[int], bool]) -> None:
        leaks: dict[Hashable, list[Block]] = {}
        for block, evicted in self.lingering().items():
            if drained(evicted):
                leaks.setdefault(self.ledger.sites.source(evicted), []).append(block)
        for blocks in leaks.values():
            self.ledger.file(
                "leak",
                [("evict", self._evicted[blocks[0]])],
                partial(_word, blocks),
                context=[("hold", blocks[0].holders[CACHE][0])],
                occasion=index,
            )
        self._evicted.clear()

    def _detach(self, event: Store | Evict) -> Block | None:
        if block := self._blocks.pop((event.pool, event.node), None):
            self._nodes[block] -= 1
        return block


def _word(blocks: list[Block]) -> Finding:
    pool = blocks[0].pool.name
    return Finding(
        message=f"{quoted(CACHE)} still holds {count(len(blocks), 'evicted block')} of {pool} at the end",
        pool=pool,
        block=blocks[0].number,
        details=[
            f"Never released: {numbered('block', sorted(block.number for block in blocks))}.",
            "A block whose node has left the pool can be neither found nor evicted again.",
        ],
    )

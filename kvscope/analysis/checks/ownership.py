"""Who holds each block: `bad-refcount`, `use-after-free`, `leak`, and writes by those who hold nothing."""

from collections.abc import Callable
from functools import partial

from kvscope.analysis.checks.causes import Cause, Ledger
from kvscope.analysis.checks.labels import UNKNOWN, UNWRITTEN, Chain
from kvscope.analysis.checks.phrases import holders
from kvscope.analysis.checks.rereads import disturb
from kvscope.analysis.checks.shadows import MISREADS, Block, PoolShadow
from kvscope.analysis.checks.shapes import outside
from kvscope.analysis.checks.sites import who
from kvscope.analysis.words import count, numbered, quoted
from kvscope.log.events import CACHE, Adopt, Alloc, Hold, Ownership, Release
from kvscope.log.findings import Finding


class Owners:
    def __init__(self, ledger: Ledger, pools: dict[str, PoolShadow], chains: dict[str, Chain]) -> None:
        self.ledger = ledger
        self.pools = pools
        self.chains = chains
        self.adopted = 0
        self._ended = -1

    def apply(self, index: int, event: Ownership) -> None:
        pool, holder, op = self.pools[event.pool], event.holder, type(event)
        for number in event.blocks:
            block = pool.blocks.get(number) or pool.block(number)
            if block is None:
                if not pool.contains(number):
                    outside(self.ledger, (event.op, index), pool, number, None, self._request(holder))
            elif op is Release:
                self._release(index, event, block)
            else:
                if block.runs and block.unclaimed:
                    disturb(block)
                if op is Alloc:
                    self._alloc(index, event, block)
                elif not block.holders:
                    self._revive(index, event, block)
                block.holders.setdefault(holder, []).append(index)

    def freed(
        self, role: str, index: int, block: Block, slot: int, request: str | None, under: Cause | None
    ) -> Cause:
        """An access names a free block."""

        def word() -> Finding:
            state = "after its last release" if block.freed >= 0 else "though it was never allocated"
            by = f" for {who(request)}" if request is not None else ""
            message = f"{block} is {'read' if role == 'read' else 'written'}{by} {state}"
            return Finding(
                message=message, pool=block.pool.name, block=block.number, slot=slot, request=request
            )

        roles = [("release", block.freed)] * (block.freed >= 0) + [(role, index)]
        cause = self.ledger.file("use-after-free", roles, word, under=under or block.blamed("use-after-free"))
        block.blame(cause, ("use-after-free", *MISREADS))
        return cause

    def stray(self, index: int, block: Block, slot: int, request: str | None, position: int) -> Cause:
        """Padding, or a request's write, lands in a block that is not its own."""

        def word() -> Finding:
            if request is None:
                message = f"padding lands in {block}, outside the sink"
                advice = ["Padding rows must go to slot -1 or to a sink block."]
            else:
                message, advice = f"{who(request)} writes to {block}, which it does not hold", []
            return Finding(
                message=message,
                pool=block.pool.name,
                block=block.number,
                slot=slot,
                request=request,
                position=None if request is None else position,
                details=[
                    f"The block is {f'held by {holders(block)}' if block.holders else 'free'}.",
                    *advice,
                ],
            )

        return self.ledger.file(
            "stray-write",
            [("write", index)],
            word,
            context=block.context(),
            flavour=request is None,
            under=None if request is None else block.blamed("stray-write"),
        )

    def end(self, index: int, drained: Callable[[int], bool]) -> None:
        leaks: dict[tuple[str, str, object], list[tuple[int, Block]]] = {}
        for pool in self.pools.values():
            for block in pool.blocks.values():
                for holder, references in block.holders.items():
                    if holder != CACHE and references[-1] > self._ended and drained(references[-1]):
                        key = (pool.name, holder, self.ledger.sites.source(references[-1]))
                        leaks.setdefault(key, []).append((references[-1], block))
        self._ended = index
        for (_, holder, _), found in sorted(leaks.items(), key=lambda item: item[1][0][0]):
            word = partial(self._word_leak, holder, [block for _, block in found])
            flavour = holder in self.chains
            self.ledger.file("leak", [("hold", found[0][0])], word, flavour=flavour, occasion=(index, holder))

    def _alloc(self, index: int, event: Ownership, block: Block) -> None:
        if block.holders:
            other = next(iter(block.holders.values()))[-1]
            message = f"{block} is allocated to {quoted(event.holder)} while held by {holders(block)}"
            cause = self._bad(index, event, block, message, [("hold", other)])
            block.blame(cause, ("stray-write", *MISREADS))
            disturb(block)
        else:
            block.blames = ()
        block.reset(index, UNWRITTEN)

    def _revive(self, index: int, event: Ownership, block: Block) -> None:
        if isinstance(event, Adopt) or block.unclaimed:
            self.adopted += 1
            block.blames = ()
            block.reset(index, UNKNOWN)
        elif isinstance(event, Hold):
            message = f"{quoted(event.holder)} takes a reference to {block}, which is free"
            cause = self._bad(index, event, block, message, [("release", block.freed)] * (block.freed >= 0))
            block.blame(cause, MISREADS)

    def _release(self, index: int, event: Ownership, block: Block) -> None:
        references = block.holders.get(event.holder)
        if references is None:
            state = f"held only by {holders(block)}" if block.holders else "already free"
            context = [("release", block.freed)] * (block.freed >= 0 and not block.holders)
            cause = self._bad(
                index, event, block, f"{quoted(event.holder)} releases {block}, which is {state}", context
            )
            # The engine's own count is now too low, so it may hand the block out early.
            block.blame(cause, ("bad-refcount",))
        elif len(references) > 1:
            references.pop()
        else:
            del block.holders[event.holder]
            if not block.holders:
                block.freed = index
                block.blames = ()
                if block.runs:
                    disturb(block)

    def _bad(
        self, index: int, event: Ownership, block: Block, message: str, context: list[tuple[str, int]]
    ) -> Cause:
        request = self._request(event.holder)
        return self.ledger.file(
            "bad-refcount",
            [(event.op, index)],
            partial(Finding, message=message, pool=block.pool.name, block=block.number, request=request),
            context=context,
            under=block.blamed("bad-refcount") if isinstance(event, Alloc) else None,
        )

    def _word_leak(self, holder: str, blocks: list[Block]) -> Finding:
        pool, chain = blocks[0].pool.name, self.chains.get(holder)
        details = [f"Never released: {numbered('block', sorted(block.number for block in blocks))}."]
        if chain is not None:
            details.append(
                f"The request {f'finished at {chain.finished}' if chain.finished else 'never finished'}."
            )
        message = f"{quoted(holder)} still holds {count(len(blocks), 'block')} of {pool} at the end"
        return Finding(
            message=message, pool=pool, block=blocks[0].number, request=self._request(holder), details=details
        )

    def _request(self, holder: str) -> str | None:
        return holder if holder in self.chains else None

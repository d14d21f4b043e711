"""A request's blocks, from lookup to release."""

from typing import TYPE_CHECKING

from kvscope.engine.blocks import DEVICE, HOST, Move
from kvscope.engine.request import Request
from kvscope.engine.settings import Settings
from kvscope.engine.tiers import Tiers
from kvscope.engine.tree import Match, Node
from kvscope.log import events
from kvscope.trace import Recorder

if TYPE_CHECKING:  # it needs torch, which a replay does without
    from kvscope.engine.transfers import Transfers


def source(node: Node, device: str = DEVICE, host: str = HOST) -> tuple[str, int]:
    """The pool and block that a hit on `node` is served from."""
    pool = device if device in node.blocks else host
    return pool, node.blocks[pool]


class CacheManager:
    def __init__(self, settings: Settings, tiers: Tiers, transfers: "Transfers", recorder: Recorder) -> None:
        self.settings = settings
        self.block_size = settings.block_size
        self.tiers = tiers
        self.device, self.host = tiers.device, tiers.host
        self.transfers = transfers
        self.recorder = recorder

    def key(self, request: Request) -> str:
        """What must be equal, besides the tokens, for two requests to share KV."""
        return request.cache_key

    def lookup(self, request: Request) -> Match:
        """The cached prefix that a request could start from. Changes nothing."""
        # The last token is always computed: its logits choose the next one.
        return self.tiers.tree.match(self.key(request), request.sequence[:-1])

    def admit(self, request: Request) -> bool:
        """Give a request blocks for all its tokens, reusing cached ones. If they don't fit, do nothing."""
        match = self.lookup(request)
        shared = [node.blocks[DEVICE] for node in match.nodes if DEVICE in node.blocks]
        needed = self._blocks_for(len(request.sequence)) - len(shared)
        spare = self.tiers.available() - sum(block in self.device.idle for block in shared) - needed
        if spare < 0:
            return False
        # A partial match keeps its source on the device during the copy, which can take one block more.
        crowded = match.partial and not spare and match.partial.blocks.get(DEVICE) in self.device.idle
        if crowded or not self.settings.partial_reuse:
            match = Match(match.nodes)
        self._record_lookup(request, match)
        self._start(request, match)
        return True

    def reach(self, request: Request) -> int:
        """How far this step may take a running request."""
        return len(request.sequence)

    def grow(self, request: Request, length: int) -> bool:
        """Make sure that a running request has slots for `length` positions."""
        needed = self._blocks_for(length) - len(request.blocks)
        if needed > self.tiers.available():
            return False
        if needed > 0:
            request.blocks += self.tiers.take(needed, request)
        return True

    def store(self, request: Request, *, final: bool = False) -> None:
        """Put a request's full blocks in the tree. Its last, partial one follows once it stops writing."""
        size, first = self.block_size, len(request.path)
        partial = final and self.settings.partial_reuse
        stop = self._blocks_for(request.computed) if partial else request.computed // size
        if stop <= first or not self.settings.reuse:
            return
        nodes, blocks = [], []
        for index in range(first, stop):
            tokens = tuple(request.sequence[index * size : min((index + 1) * size, request.computed)])
            node = self.tiers.tree.insert(self.key(request), request.path[-1] if index else None, tokens)
            if len(tokens) < size and node.blocks:
                break  # a stored block already begins with these tokens
            request.path.append(node)
            if DEVICE in node.blocks:
                self._share(request, index, node.blocks[DEVICE])
            else:
                nodes.append(node)
                blocks.append(request.blocks[index])
        self.tiers.publish(nodes, blocks, request)
        if self.settings.write_policy == "write-through":
            self.tiers.offload(nodes, "write-through", request)

    def release(self, request: Request) -> None:
        """Let go of a request's blocks. Those in the tree stay cached, and will be evicted tail first."""
        self.store(request, final=True)
        self.host.touch(node.blocks[HOST] for node in reversed(request.path) if HOST in node.blocks)
        self.device.release(reversed(request.blocks), request.name)
        request.blocks, request.path, request.computed, request.uploaded = [], [], 0, 0

    def _start(self, request: Request, match: Match) -> None:
        request.path = match.nodes
        request.blocks = self._claim(self.tiers, match, self._blocks_for(len(request.sequence)), request)
        request.computed = len(match.nodes) * self.block_size + match.partial_tokens
        if not request.preemptions:
            request.cached_tokens = request.computed

    def _claim(self, tiers: Tiers, match: Match, count: int, request: Request) -> list[int]:
        """`count` device blocks for a request, which begin with the KV of `match`."""
        device, host = tiers.device, tiers.host
        shared = [node.blocks[device.name] for node in match.nodes if device.name in node.blocks]
        on_host = [node for node in match.nodes if device.name not in node.blocks]
        sources = [node.blocks[host.name] for node in on_host]
        # Hold every source first, since making room evicts.
        device.hold(shared, request.name)
        host.hold(sources, request.name)
        if match.partial:
            partial_pool, partial_block = source(match.partial, device.name, host.name)
            tiers.pools[partial_pool].hold([partial_block], request.name)
        fresh = tiers.take(count - len(shared), request)
        targets, own = fresh[: len(on_host)], fresh[len(on_host) :]

        if match.partial:
            move = Move(partial_block, own[0], match.partial_tokens)
            tiers.transfers.copy_on_write(partial_pool, move, request)
            tiers.pools[partial_pool].release([partial_block], request.name)
        moves = [Move(*pair, self.block_size) for pair in zip(sources, targets, strict=True)]
        tiers.transfers.onboard(moves, request)
        tiers.publish(on_host, targets, request)
        host.release(reversed(sources), request.name)
        return [node.blocks[device.name] for node in match.nodes] + own

    def _share(self, request: Request, index: int, block: int) -> None:
        """The tree already has what the request just computed: use that block, and free the duplicate."""
        self.device.hold([block], request.name)
        self.device.release([request.blocks[index]], request.name)
        request.blocks[index] = block
        request.uploaded = min(request.uploaded, index)

    def _record_lookup(self, request: Request, match: Match) -> None:
        event = events.Lookup(request.name, [node.id for node in match.nodes])
        parts = [(node, self.block_size) for node in match.nodes]
        if match.partial:
            event.partial, event.partial_tokens = match.partial.id, match.partial_tokens
            parts.append((match.partial, match.partial_tokens))
        for node, tokens in parts:
            pool = self._hit_pool(request, node)
            event.hits[pool] = event.hits.get(pool, 0) + tokens
        self.recorder.emit(event)

    def _hit_pool(self, request: Request, node: Node) -> str:
        return source(node)[0]

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

"""A request's window blocks: reused with a hit, taken a chunk at a time, and let go behind the window."""

from kvscope.engine.blocks import WINDOW
from kvscope.engine.manager import CacheManager
from kvscope.engine.request import BlockTable, Chunk, Request
from kvscope.engine.scheduler import Scheduler
from kvscope.engine.settings import Settings
from kvscope.engine.tiers import Tiers
from kvscope.engine.transfers import Transfers
from kvscope.engine.tree import Match, Node
from kvscope.engine.windows import split
from kvscope.engine.windows.cache import WindowCache
from kvscope.engine.windows.tiers import WindowTiers
from kvscope.trace import Recorder


class WindowManager(CacheManager):
    def __init__(self, settings: Settings, tiers: Tiers, transfers: Transfers, recorder: Recorder) -> None:
        super().__init__(settings, tiers, transfers, recorder)
        assert isinstance(transfers.cache, WindowCache)
        windows = transfers.cache.windows
        self.window = WindowTiers(tiers, split.window_blocks(settings, windows), settings.host_blocks)
        self._width = split.widest(windows)
        self._span = split.span(windows, self.block_size)

    def lookup(self, request: Request) -> Match:
        """The longest match whose last window is cached too. What lies before that window may be gone."""
        match = super().lookup(request)
        usable = present = 0  # `present` counts the nodes in a row that have window blocks
        for count, node in enumerate(match.nodes, 1):
            present = present + 1 if self.window.has(node) else 0
            if count - present <= self._first_block(count * self.block_size):
                usable = count
        # The source of a partial match can take one block more during its copy.
        roomy = self.window.available() > self._least(request)
        if usable == len(match.nodes) and match.partial and self.window.has(match.partial) and roomy:
            return match
        return Match(match.nodes[:usable])

    def admit(self, request: Request) -> bool:
        return self.window.available() >= self._least(request) and super().admit(request)

    def reach(self, request: Request) -> int:
        """A chunk is cut to the window blocks that can be had. It preempts only if no token fits."""
        room = (len(request.window.blocks) + self.window.available()) * self.block_size
        return min(super().reach(request), max(room, request.computed + 1))

    def grow(self, request: Request, length: int) -> bool:
        needed = self._blocks_for(length) - len(request.window.blocks)
        if needed > self.window.available() or not super().grow(request, length):
            return False
        if needed > 0:
            request.window.blocks += self.window.take(needed, request)
        return True

    def store(self, request: Request, *, final: bool = False) -> None:
        """Give nodes the window blocks that they lack, be they new or have lost theirs."""
        stored = len(request.path)
        super().store(request, final=final)
        if len(request.path) == stored and not final:
            return
        table, path = request.window, self._filled(request) if final else request.path
        lacking = [index for index in range(table.first, len(path)) if WINDOW not in path[index].blocks]
        nodes = [path[index] for index in lacking]
        self.window.publish(nodes, [table.blocks[index] for index in lacking], request)
        if self.settings.write_policy == "write-through":
            self.window.offload(nodes, "write-through", request)

    def slide(self, request: Request) -> None:
        """Let go of the blocks that no later query will see. The request's last step must have completed."""
        table, first = request.window, self._first_block(request.computed)
        self.window.device.release(table.blocks[table.first : first], request.name)
        table.blocks[table.first : first] = [-1] * (first - table.first)
        table.first = first

    def release(self, request: Request) -> None:
        """Window blocks will be evicted head first: a longer hit needs only the last ones."""
        super().release(request)
        self.window.device.release(request.window.blocks[request.window.first :], request.name)
        request.window = BlockTable()

    def _start(self, request: Request, match: Match) -> None:
        super()._start(request, match)
        table = request.window
        table.first = table.uploaded = self._first_block(request.computed)
        near = match._replace(nodes=match.nodes[table.first :])
        table.blocks = [-1] * table.first + self._claim(self.window, near, len(near.nodes) + 1, request)

    def _filled(self, request: Request) -> list[Node]:
        """A request's path, and then any older node that has just the tokens of its last, partial block."""
        match = self.tiers.tree.match(self.key(request), request.sequence[: request.computed])
        tail = tuple(request.sequence[len(request.path) * self.block_size : request.computed])
        if match.partial and match.partial.tokens == tail and match.nodes == request.path:
            return [*request.path, match.partial]
        return request.path

    def _first_block(self, position: int) -> int:
        """The first block that the query at `position` sees."""
        return max(0, position + 1 - self._width) // self.block_size

    def _least(self, request: Request) -> int:
        """Enough window blocks to get through a request's tokens, however much of them is a hit."""
        return min(self._span, self._blocks_for(len(request.sequence)))


class WindowScheduler(Scheduler):
    manager: WindowManager

    def schedule(self) -> list[Chunk]:
        # Between steps, `computed` counts completed tokens. Within one, it runs ahead of the device, whose
        # queries may still be reading the blocks that it has left behind.
        for request in self.running:
            self.manager.slide(request)
        return super().schedule()

"""A request: what was asked, what has been said so far, and where its KV lies."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kvscope.engine.blocks import WINDOW
from kvscope.engine.settings import Sampling
from kvscope.engine.tree import Node


class BlockTable:
    """A request's blocks in one pool, in the order of their positions."""

    def __init__(self) -> None:
        self.blocks: list[int] = []
        self.uploaded = 0  # leading entries of `blocks` that the device needs no news of
        self.first = 0  # entries before this one are -1: a window has moved past them

    def slots(self, positions: Iterable[int], size: int) -> list[int]:
        return [self.blocks[p // size] * size + p % size for p in positions]


class Request(BlockTable):
    """Returned by `submit` and `generate`. It fills in as the engine steps."""

    def __init__(
        self,
        name: str,
        prompt: list[int],
        sampling: Sampling,
        identity: dict[str, Any],
        decode: Callable[[list[int]], str],
    ) -> None:
        super().__init__()  # its blocks in the device pool
        self.name = name
        self.prompt = prompt
        self.sampling = sampling
        self.identity = identity
        self.finish_reason: str | None = None
        """None while it runs, then "stop", "length" or "abort"."""
        self.cached_tokens = 0
        """How much of the prompt came from the cache when it was first admitted."""
        self.preemptions = 0

        self.sequence = list(prompt)  # the prompt, then the reply
        self.cache_key = json.dumps(identity, sort_keys=True)
        self.computed = 0  # positions whose KV has been written, or at least launched
        self.window = BlockTable()
        self.path: list[Node] = []  # the tree nodes of its leading blocks
        self.row = -1  # in the device's block table
        self._decode = decode

    def table(self, pool: str) -> BlockTable:
        return self.window if pool == WINDOW else self

    @property
    def tokens(self) -> list[int]:
        """The reply's token ids, with the stop token if there was one."""
        return self.sequence[len(self.prompt) :]

    @property
    def text(self) -> str:
        return self._decode(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def __repr__(self) -> str:
        state = self.finish_reason or ("running" if self.blocks else "waiting")
        return f"<{self.name} ({state}) cached {self.cached_tokens}/{len(self.prompt)}: {self.text!r}>"


class Chunk(NamedTuple):
    """A request's share of one step: positions `start` up to `stop`."""

    request: Request
    start: int
    stop: int

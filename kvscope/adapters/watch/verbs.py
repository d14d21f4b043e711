"""What the user may add to a watch: whose KV is being worked on, and who holds which blocks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from kvscope.adapters.watch import cuda
from kvscope.adapters.watch.accesses import Scope
from kvscope.adapters.watch.journal import Journal
from kvscope.adapters.watch.operations import as_tensor
from kvscope.adapters.watch.tap import Tap
from kvscope.log import events as ev

__kvscope_plumbing__ = True


class Verbs:
    """Numbers may come as device tensors. They are read as indices are, so no verb syncs."""

    _requests: dict[str, list[int] | None]  # each one's tokens so far, or None once it has finished

    def _open(self) -> tuple[Tap, Journal]:
        raise NotImplementedError

    @contextmanager
    def request(
        self, name: str, *, tokens: Any, blocks: Any, identity: Mapping[str, Any] | None = None
    ) -> Iterator[None]:
        """Inside, reads and writes are of this request's KV. Nest several for a batch.

        `tokens` are all those whose KV exists by the end of the block. `blocks` is its block table in
        the first device pool, or a dict of tables by pool. `identity` counts the first time only.
        """
        _, journal = self._open()
        pools = journal.accesses.pools
        first = next((pool for pool, event in pools.items() if event.tier == "device"), next(iter(pools)))
        tables = dict(blocks) if isinstance(blocks, Mapping) else {first: blocks}
        for pool in tables:
            self._check_pool(pool)
        if not isinstance(name, str) or name == ev.CACHE or self._requests.get(name, []) is None:
            raise ValueError(f"a request's name is a string, never used again and not 'cache': {name!r}")
        if not len(tokens):
            raise ValueError(f"request {name!r} has no tokens")
        identity = msgspec.json.decode(msgspec.json.encode(dict(identity or {})))
        scope, known = Scope(name), self._requests.get(name, [])
        assert known is not None

        def declare(given: list[int], *entries: list[int]) -> Iterator[ev.Event]:
            same = next((n for n, (a, b) in enumerate(zip(known, given, strict=False)) if a != b), None)
            if not known:
                yield ev.Request(name, given[:], identity)
                known[:] = given
            elif same is not None:
                yield ev.Rollback(name, same)
                del known[same:]
            if added := given[len(known) :]:
                yield ev.Append(name, added)
                known.extend(added)
            scope.length = len(given)
            for pool, table in zip(tables, entries, strict=True):
                scope.tables[pool] = {block: n for n, block in reversed(list(enumerate(table)))}
                yield ev.Table(pool, name, 0, table)

        self._say(declare, tokens, *tables.values())
        self._requests[name] = known
        outer, journal.scopes = journal.scopes, (*journal.scopes, scope)
        try:
            yield
        finally:
            journal.scopes = outer

    def finish(self, request: str) -> None:
        """The request is done. This releases nothing."""
        self._open()
        if self._requests.get(request) is None:
            raise ValueError(f"no request {request!r} is under way")
        self._requests[request] = None
        self._say(lambda: [ev.Finish(request)])

    def alloc(self, pool: str, blocks: Any, holder: str) -> None:
        """`holder` takes free blocks, whose slots become unwritten."""
        self._own(ev.Alloc, pool, blocks, holder)

    def adopt(self, pool: str, blocks: Any, holder: str) -> None:
        """`holder` has blocks that were filled before the watch began."""
        self._own(ev.Adopt, pool, blocks, holder)

    def hold(self, pool: str, blocks: Any, holder: str) -> None:
        self._own(ev.Hold, pool, blocks, holder)

    def release(self, pool: str, blocks: Any, holder: str) -> None:
        self._own(ev.Release, pool, blocks, holder)

    def step(self) -> None:
        """An engine step begins."""
        tap, journal = self._open()
        journal.add(partial(journal.recording.step, tap.at()))
        tap.settle()

    def end(self) -> None:
        """All work is done, so a block that anyone but "cache" still holds has leaked."""
        self._say(lambda: [ev.End()])

    def _own(self, kind: type[ev.Ownership], pool: str, blocks: Any, holder: str) -> None:
        self._check_pool(pool)
        self._open()[0].carried.cargo.clear()  # a copy would be judged by its source's new holders
        self._say(lambda numbers: [kind(pool, numbers, str(holder))], blocks)

    def _check_pool(self, pool: str) -> None:
        pools = self._open()[1].accesses.pools
        if pool not in pools:
            raise ValueError(f"there is no pool {pool!r}; the pools are {', '.join(pools)}")

    def _say(self, events: Callable[..., Any], *lists: Any) -> None:
        tap, journal = self._open()
        at = tap.at()
        with tap.quiet():
            tensors = list(map(as_tensor, lists))
            if wrong := [tensor for tensor in tensors if tensor.numel() and tensor.is_floating_point()]:
                raise TypeError(f"tokens and blocks are whole numbers, not {wrong[0].dtype}")
            if tap.device.capturing is not None and any(map(cuda.on_gpu, tensors)):
                raise RuntimeError(
                    "a GPU tensor has no values while a graph is captured: say this at the replay"
                )
            snapshots = [tap.device.snapshot(tensor) for tensor in tensors]

        def emit() -> None:
            for event in events(*(snapshot.values.ravel().tolist() for snapshot in snapshots)):
                event.at = at
                journal.recording.emit(event)

        journal.add(emit, snapshots)
        tap.settle()

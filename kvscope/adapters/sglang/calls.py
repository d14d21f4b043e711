"""Requests, reads and writes where there is no scheduler, worked out from `match_prefix` and `insert`."""

from collections import deque
from itertools import count, groupby
from typing import Any

from kvscope.adapters.sglang import requests
from kvscope.adapters.sglang.cache import Cache
from kvscope.adapters.sglang.requests import Request
from kvscope.adapters.sglang.tree import DEVICE
from kvscope.log import events as ev

__kvscope_plumbing__ = True

OPEN = 256
"""How many matches may await their insert. An older one's insert counts as a request of its own."""


class Calls:
    def __init__(self, cache: Cache) -> None:
        self.cache, self.backlog, self.emit = cache, cache.backlog, cache.backlog.emit
        self._open: deque[Request] = deque()
        self._numbers = count(1)
        self._in_checkpoint = False
        hook = cache.recording.hook
        hook(cache.cache, "match_prefix", before=self._matching, after=self._matched)
        hook(cache.cache, "insert", before=self._inserting, after=self._inserted)
        hook(cache.cache, "checkpoint", before=self._checkpoint(True), after=self._checkpoint(False))

    def idle(self) -> bool:
        for request in self._open:
            self.backlog.add(self.emit, ev.Finish(request.name))
        self.backlog.drain(wait=True)
        # A page that is out may have leaked, or belong to a request that is under way.
        out = sum(owner != ev.CACHE for owner in self.cache.device.owners.values())
        if out or self.cache.locked:
            locks = ", with locks" if self.cache.locked else ""
            self.cache.recording.unobserved(
                f"At the close, {out:,} pages were outside the tree{locks}. "
                "Without a scheduler, a leak cannot be told from a request that is under way."
            )
        return not out and not self.cache.locked

    def _checkpoint(self, inside: bool) -> Any:
        return lambda *args, **kwargs: setattr(self, "_in_checkpoint", inside)

    def _declare(self, request: Request) -> None:
        request.name = f"request-{next(self._numbers)}"
        self.backlog.step()
        self.backlog.add(self.emit, request.line())

    def _matching(self, params: Any) -> Request | None:
        if "__kvscope_plumbing__" not in getattr(self.cache.cache.match_prefix, "__globals__", ()):
            self.cache.recording.incomplete(
                "Something wraps `match_prefix` outside kvscope's hook. A hit that it changes is checked "
                "only when its slots are inserted. To check each at once, wrap first and then attach."
            )
        # RadixCache.checkpoint looks up what it has just inserted, which is no hit.
        return None if self._in_checkpoint else requests.of_key(params.key)

    def _matched(self, request: Request | None, result: Any, params: Any) -> None:
        if request is None:
            return
        self._declare(request)
        node, length = result.last_device_node, result.device_prefix_len
        namespace = self.cache.namespace(node) if length else {}
        self.backlog.add(self._hit, request, self.cache.slots(node), length, namespace)
        self._open.append(request)
        if len(self._open) > OPEN:
            self.backlog.add(self.emit, ev.Finish(self._open.popleft().name))

    def _inserting(self, params: Any) -> None:
        self.cache.inserter = None
        cache, new = self.cache.cache, requests.of_key(params.key)
        length = len(new.tokens) - ((self.cache.core or cache).is_eagle or params.key.is_bigram)
        length -= length % cache.page_size
        # A checkpoint inserts the prompt again only to split a node, with slots that it may have freed.
        if cache.disable or params.value is None or params.inserted_len >= length:
            return
        earlier = [request for request in self._open if _continues(request, new, cache.page_size)]
        if earlier:
            request = max(earlier, key=lambda request: len(request.tokens))
            self._open.remove(request)
            if more := new.tokens[len(request.tokens) :]:
                request.tokens += more
                self.backlog.add(self.emit, ev.Append(request.name, more))
        else:
            self._declare(request := new)
        self.cache.inserter = request
        # Before the insert, which may free the duplicates.
        self.backlog.add(self._computed, request, params.value[:length])

    def _inserted(self, _: None, result: Any, params: Any) -> None:
        if request := self.cache.inserter:
            self.backlog.add(
                self.cache.decide, "insert", {"tokens": len(params.key), "had": result.prefix_len}
            )
            self.backlog.add(self.emit, ev.Finish(request.name))

    # Jobs

    def _hit(self, request: Request, slots: list[int], length: int, namespace: dict[str, Any]) -> None:
        self.cache.lookup(request, slots[:length], namespace)
        self.cache.decide("hit", length)
        if length:
            # `count` shows a hit that is longer than its path.
            self.emit(ev.Read(DEVICE, request.name, 0, slots[:length], count=length, inferred=True))
            self.cache.credit(request, slots[:length])

    def _computed(self, request: Request, slots: list[int]) -> None:
        """The request wrote whichever of its slots are not the cache's, and attended to them all."""
        device, name, start = self.cache.device, request.name, 0
        for cached, group in groupby(slots, lambda slot: device.owners.get(slot // device.size) == ev.CACHE):
            run = list(group)
            if not cached:
                device.give([slot // device.size for slot in run], name)
                self.emit(ev.Write(DEVICE, name, start, run, inferred=True))
            start += len(run)
        self.emit(ev.Table(DEVICE, name, 0, device.of(slots)), ev.Read(DEVICE, name, 0, slots, inferred=True))


def _continues(matched: Request, inserted: Request, page_size: int) -> bool:
    """An insert has the tokens of its match, perhaps with more, or cut to whole pages."""
    common = min(len(matched.tokens), len(inserted.tokens))
    return (
        len(matched.tokens) - common < page_size
        and (matched.identity, matched.spans) == (inserted.identity, inserted.spans)
        and matched.tokens[:common] == inserted.tokens[:common]
    )

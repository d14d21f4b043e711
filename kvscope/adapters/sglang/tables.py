"""A request's row of slots as a block table, and the references that follow from it."""

from kvscope.adapters.sglang.cache import Cache
from kvscope.adapters.sglang.requests import Request
from kvscope.adapters.sglang.tree import DEVICE
from kvscope.log import events as ev


class Tables:
    """Its methods are for the backlog's jobs."""

    def __init__(self, cache: Cache) -> None:
        self.device, self.emit = cache.device, cache.backlog.emit
        self._in_use = {ev.CACHE}  # owners whose pages no request may take over

    def update(self, request: Request, low: int, slots: list[int], start: int) -> ev.Read:
        """The row has `slots` from position `low` on, and is written from `start` on. Returns its read."""
        size, table, stop = self.device.size, request.table, low + len(slots)
        first = -(-low // size)
        pages = self.device.of(slots[first * size - low :])
        same = 0
        for known, page in zip(table[first:], pages, strict=False):
            if known != page:
                break
            same += 1
        if same < len(pages):
            self._point(request, first + same, pages[same:], start)
        if any(slot != table[n // size] * size + n % size for n, slot in enumerate(slots, low)):
            # A table cannot say that a slot lies outside its page.
            before = [table[n // size] * size + n % size for n in range(low)]
            return ev.Read(DEVICE, request.name, 0, before + slots, inferred=True)
        return ev.Read(DEVICE, request.name, 0, length=stop, inferred=True)

    def catch_up(self, request: Request, slots: list[int], written: int) -> None:
        """Positions from `written` on were filled by something other than a batch that we followed."""
        self.update(request, 0, slots, written)
        if written < len(slots):
            self.emit(ev.Write(DEVICE, request.name, written, slots[written:], inferred=True))

    def drop(self, request: Request) -> None:
        """The row is given up. Pages that the request owns stay its own until they are freed."""
        self.device.emit(ev.Release, sorted(request.shared), request.name)
        request.table.clear()
        request.shared.clear()
        self._in_use.discard(request.name)

    def _point(self, request: Request, first: int, pages: list[int], start: int) -> None:
        device, name, shared = self.device, request.name, request.shared
        self._in_use.add(name)
        left = shared.intersection(request.table[first : first + len(pages)]).difference(pages)
        request.table[first : first + len(pages)] = pages
        device.claim(pages, name)
        device.give([page for page in pages if device.owners.get(page) not in self._in_use], name)
        # It gets no reference to another's page that it is about to write, so that the write is a stray one.
        prefix = dict.fromkeys(pages[: max(0, start // device.size - first)])
        joined = [page for page in prefix if device.owners.get(page, name) != name and page not in shared]
        device.emit(ev.Hold, joined, name)
        device.emit(ev.Release, sorted(left), name)
        shared.update(joined)
        shared -= left
        self.emit(ev.Table(DEVICE, name, first, pages))

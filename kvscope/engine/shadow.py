"""The byte shadow: a slot's digest when it is written, and when it is first read after a hit or a move."""

from collections.abc import Callable
from itertools import count, islice

from kvscope.engine.blocks import DEVICE
from kvscope.engine.cache import Cache
from kvscope.engine.request import Request
from kvscope.engine.streams import COMPUTE
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.launch import Thunk
from kvscope.log import events


class ByteShadow:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._ids = count()

    def cover(
        self, accesses: list[events.Access], inherited: dict[Request, range], thunks: list[Thunk]
    ) -> Callable[[], list[events.Digest]]:
        """Add a digest kernel to a pass, for what it writes and for the `inherited` positions that it reads.

        The result gives the digests once the pass has been waited for, so they add no wait of their own.
        """
        covered = [
            (access, 0, access.slots)
            for access in accesses
            if access.slots and access.request and access.layers is None
        ]
        whole = {a.request: a for a in accesses if a.length and not a.start and a.layers is None}
        size = self.cache.block_size
        for request, positions in inherited.items():
            read = whole.get(request.name)
            if read is None:  # with windows, no one attention call reads all that the digest does
                read = events.Read(DEVICE, request.name, 0, length=positions.stop, row=request.row)
                read.stream, read.launch = COMPUTE, accesses[0].launch
                accesses.append(read)
            slots = [request.blocks[p // size] * size + p % size for p in positions]
            covered.append((read, positions.start, slots))
        names = list(islice(self._ids, len(covered)))
        for name, (access, _, _) in zip(names, covered, strict=True):
            access.id = name

        streams = self.cache.streams
        index = streams.upload([slot for _, _, slots in covered for slot in slots])
        out, host = index.new_empty(len(index)), streams.staging(len(index))
        digest_slots(self.cache.pages[DEVICE], index, out, submit=thunks.append)

        def download() -> None:
            host.copy_(out, non_blocking=True)

        def collect() -> list[events.Digest]:
            values = iter(host.tolist())
            return [
                events.Digest(name, list(islice(values, len(slots))), offset)
                for name, (_, offset, slots) in zip(names, covered, strict=True)
            ]

        thunks.append(download)
        return collect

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
        self,
        accesses: list[events.Access],
        inherited: dict[Request, range],
        thunks: list[Thunk],
        pool: str = DEVICE,
    ) -> Callable[[], list[events.Digest]]:
        """Add a digest kernel to a pass, for what it writes and for the `inherited` positions that it reads.

        The result gives the digests once the pass has been waited for, so they add no wait of their own.
        """
        whole = [a for a in accesses if a.pool == pool and a.request and a.layers is None]
        covered = [(access, 0, access.slots) for access in whole if access.slots]
        reads = {access.request: access for access in whole if access.length}
        for request, positions in inherited.items():
            read = reads.get(request.name)
            if read is None or read.start > positions.start:
                # With windows, no one attention call reads all that the digest does.
                read = events.Read(pool, request.name, positions.start, length=len(positions))
                read.row, read.stream, read.launch = request.row, COMPUTE, accesses[0].launch
                accesses.append(read)
            slots = request.table(pool).slots(positions, self.cache.block_size)
            covered.append((read, positions.start - read.start, slots))
        names = list(islice(self._ids, len(covered)))
        for name, (access, _, _) in zip(names, covered, strict=True):
            access.id = name

        streams = self.cache.streams
        index = streams.upload([slot for _, _, slots in covered for slot in slots])
        out, host = index.new_empty(len(index)), streams.staging(len(index))
        digest_slots(self.cache.pages[pool], index, out, submit=thunks.append)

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

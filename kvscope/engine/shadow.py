"""The byte shadow: a slot's digest when it is written, and at a request's first and last read of it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice

import torch

from kvscope.engine.cache import Cache
from kvscope.engine.request import Chunk, Request
from kvscope.engine.streams import COMPUTE
from kvscope.kernels.digest import digest_slots
from kvscope.kernels.launch import Thunk
from kvscope.log import events


class ByteShadow:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._ids = count()
        # By pool and request: its latest read, and where the positions that have been digested begin.
        self._latest: dict[str, dict[str | None, tuple[events.Access, int]]] = {}

    def cover(
        self,
        accesses: list[events.Access],
        inherited: dict[Request, range],
        thunks: list[Thunk],
        pool: str,
        batch: Sequence[Chunk],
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
        fresh: dict[str | None, int] = {}
        for access, offset, _ in covered:
            fresh[access.request] = min(access.start + offset, fresh.get(access.request, events.MAX_POSITION))
        latest = self._latest.setdefault(pool, {})
        latest.update((name, (read, fresh.get(name, 0))) for name, read in reads.items())
        if window := max(filter(None, getattr(self.cache.pages[pool], "windows", ())), default=0):
            for request, _, stop in batch:  # what the window is about to leave is read for the last time
                if read := reads.get(request.name):
                    last = range(read.start, min(stop + 1 - window, fresh.get(request.name, 0)))
                    if last:
                        covered.append((read, 0, request.table(pool).slots(last, self.cache.block_size)))
        # Every read gets a name, since any step may turn out to be its request's last.
        for access in (*(access for access, _, _ in covered), *reads.values()):
            if access.id is None:
                access.id = next(self._ids)

        streams = self.cache.streams
        index = streams.upload([slot for _, _, slots in covered for slot in slots])
        out, host = index.new_empty(len(index)), streams.staging(len(index))
        digest_slots(self.cache.pages[pool], index, out, submit=thunks.append)

        def download() -> None:
            host.copy_(out, non_blocking=True)

        def collect() -> list[events.Digest]:
            values = iter(host.tolist())
            return [
                events.Digest(access.id or 0, list(islice(values, len(slots))), offset)
                for access, offset, slots in covered
            ]

        thunks.append(download)
        return collect

    def recheck(self, *requests: Request, replaced: bool = False) -> None:
        """Digest the rest of what requests last read, before they let go of those blocks.

        Nothing else would notice bytes, or entries of the device's table, that changed while they ran.
        With `replaced`, this covers only the blocks that they have just swapped for the tree's.
        """
        size = self.cache.block_size
        for pool, latest in self._latest.items():
            due = []
            for request in requests:
                read, fresh = (latest.get if replaced else latest.pop)(request.name, (None, 0))
                if read is None or not request.blocks:
                    continue
                table = request.table(pool)
                start = max(read.start, size * max(table.first, table.uploaded if replaced else 0))
                if start < fresh:
                    due.append((read, range(start, fresh)))
                    if replaced:
                        latest[request.name] = read, start
            if due:
                values: Iterator[events.Name] = iter(self._digest_now(pool, due))
                for read, positions in due:
                    digests, offset = list(islice(values, len(positions))), positions.start - read.start
                    self.cache.recorder.emit(events.Digest(read.id or 0, digests, offset))

    def _digest_now(self, pool: str, due: list[tuple[events.Access, range]]) -> list[int]:
        """Compute is idle, so the host waits for this kernel alone, and that orders nothing else.

        Collected later, it would need the next copy into these blocks to wait for compute: that hides races.
        """
        size, streams, tables = self.cache.block_size, self.cache.streams, self.cache.pool_tables[pool]
        places: list[int] = []  # positions, as if the table's rows were one sequence
        for read, positions in due:
            base = (read.row or 0) * tables.shape[1] * size
            places += range(base + positions.start, base + positions.stop)
        with streams.backend.on(COMPUTE):
            index = streams.upload(places)
            slots = tables.view(-1)[index // size] * size + index % size
            digest_slots(self.cache.pages[pool], slots, out := torch.empty_like(slots))
            return out.tolist()

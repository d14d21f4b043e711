"""OffloadingConnector's CPU tier. A block of the log's host pool is one of vLLM's chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.blocks import Blocks
from kvscope.adapters.vllm.groups import Group
from kvscope.adapters.vllm.tier import IN_FLIGHT, Tier, node_at
from kvscope.log import events as ev
from kvscope.log.events import CACHE

__kvscope_plumbing__ = True


@dataclass
class Transfer:
    """One group's share of a job: device blocks, and their places in the host pool, counted in blocks."""

    group: Group
    request: Any  # vLLM's
    name: str | None  # the log's, for that request
    first: int  # the first block's entry in the request's table
    blocks: list[int]
    places: list[int]


def modelled(connector: Any) -> bool:
    """Whether this is the plain CPU tier, in the form that it has in 0.36."""
    offloader = getattr(connector, "connector_scheduler", None)
    manager = getattr(offloader, "manager", None)
    return type(manager).__name__ == "CPUOffloadingManager" and hasattr(offloader, "_job_statuses")


class Offload:
    def __init__(self, connector: Any, recording: Recording, device: Blocks) -> None:
        self.offloader, self.device, self.emit = connector.connector_scheduler, device, recording.emit
        manager, config = self.offloader.manager, self.offloader.config
        self.tier = device.host = Tier("cpu", recording)
        self._later: list[
            tuple[Transfer, list[tuple[int, int]]]
        ] = []  # stores that follow this step's writes
        self.width: int = config.blocks_per_chunk
        self.groups = [device.groups.get(group.group_idx) for group in config.kv_group_configs]
        self.keys: dict[int, bytes] = {}  # of chunks that are allocated and not yet filled
        self.nodes: dict[int, list[str]] = {}  # by chunk
        self.loads: dict[int, tuple[int, list[Transfer]]] = {}  # by job: workers yet to report, and the work
        # Which group an older chunk is of shows only when it is loaded.
        self.older = set(range(manager._num_allocated_chunks)).difference(manager._free_list)
        for group in filter(None, self.groups):
            size = group.size * self.width
            self.emit(
                ev.Pool(group.name("cpu"), manager._num_chunks, size, "host", group.layers, group.heads)
            )
            if len(self.groups) == 1:
                self._adopt(group, sorted(self.older))
        recording.hook(manager, "_allocate_chunks", after=self._allocated)
        recording.hook(
            manager, "_free_chunk", after=lambda _, __, key, chunk: self._free(chunk.chunk_id, "lru")
        )
        recording.hook(manager, "reset_cache", after=self._cleared)

    def before_forward(self, meta: Any) -> None:
        """Stores from blocks that vLLM has freed or reused, then this step's held-back events, then loads."""
        device = self.device.tier
        for number, job in meta.store_jobs.items():
            flushed = number in (meta.jobs_to_flush or ())  # the workers finish it before the forward pass
            for transfer in self._transfers(job, job.src_spec, job.dst_spec):
                early, late, lost = [], [], set()
                for block, place in zip(transfer.blocks, transfer.places, strict=True):
                    if device.references[block] > 0 and not flushed:
                        late.append((block, place))
                    elif device.was_held(block):
                        early.append((block, place))
                    else:  # freed some steps ago, so the log no longer has its content
                        lost.add(place // self.width)
                self.tier.change(ev.Release, transfer.group, sorted(lost), CACHE)
                self.tier.change(ev.Adopt, transfer.group, sorted(lost), CACHE)
                self._store(transfer, early)
                self._later.append((transfer, late))
                self.device.weights.fills(transfer.request, self.tier.name, self._chunks(transfer))
        device.flush()
        for number, job in meta.load_jobs.items():
            transfers = list(self._transfers(job, job.dst_spec, job.src_spec))
            for transfer in transfers:
                self._adopt(transfer.group, self._chunks(transfer))
                self.tier.change(ev.Hold, transfer.group, self._chunks(transfer), IN_FLIGHT)
            self.loads[number] = self.offloader.config.num_workers, transfers
            if job.sync:
                self._land(number)

    def after_forward(self) -> None:
        for transfer, pairs in self._later:
            self._store(transfer, pairs)
            if transfer.name:
                self._plant(transfer, transfer.name, transfer.request)
        self._later.clear()

    def reported(self, output: Any) -> None:
        """A load lands when the workers say so. A request that runs before then reads unwritten slots."""
        meta = output and output.kv_connector_worker_meta
        for number, count in meta.completed_jobs.items() if meta else ():
            if number in self.loads:
                waiting, transfers = self.loads[number]
                self.loads[number] = waiting - count, transfers
                if waiting <= count or number in meta.failed_jobs:
                    self._land(number, number not in meta.failed_jobs)

    def _land(self, number: int, arrived: bool = True) -> None:
        for transfer in self.loads.pop(number)[1]:
            group = transfer.group
            if arrived:
                source, target = group.slots(transfer.places), group.slots(transfer.blocks)
                copy = ev.Copy(group.name("cpu"), source, group.name("gpu"), target, inferred=True)
                copy.request, copy.reason = transfer.name, "onboard"
                self.emit(copy)
                self.device.weights.takes(transfer.request, self.tier.name, self._chunks(transfer))
                self.device.weights.fills(transfer.request, self.device.tier.name, transfer.blocks)
            self.tier.change(ev.Release, group, self._chunks(transfer), IN_FLIGHT)

    def _store(self, transfer: Transfer, pairs: list[tuple[int, int]]) -> None:
        """Copy some of a transfer's blocks, each to its place."""
        if pairs:
            group = transfer.group
            source, target = (group.slots(list(side)) for side in zip(*pairs, strict=True))
            copy = ev.Copy(group.name("gpu"), source, group.name("cpu"), target, inferred=True)
            copy.request, copy.reason = transfer.name, "write-through"
            self.emit(copy)

    def _plant(self, transfer: Transfer, owner: str, request: Any) -> None:
        """Give the tree a host copy of each stored block. A job skips chunks that the host has already."""
        group, unit, events = transfer.group, self.device.pool.hash_block_size, []
        hashes, after = request.block_hashes, transfer.first * group.size // unit
        stops = {}
        for chunk in self._chunks(transfer):
            block_hash = self.keys.pop(chunk, b"")[:-4]
            found = next((n for n in range(after, len(hashes)) if hashes[n] == block_hash), None)
            if found is not None:
                after = found + 1
                stops[chunk] = after * unit
        for place in transfer.places:
            chunk, within = divmod(place, self.width)
            if end := stops.get(chunk):
                span = group.size * self.width
                stop = min(end, (end - 1) // span * span + (within + 1) * group.size)
                if name := node_at(request, group, stop):
                    self.nodes.setdefault(chunk, []).append(name)
                    events += self.tier.store(group, chunk, name, request, owner, stop)
        self.emit(*events)

    def _transfers(self, job: Any, device: Any, host: Any) -> Iterator[Transfer]:
        blocks, chunks, width = device.block_ids.tolist(), host.block_ids.tolist(), self.width
        request = self.offloader._req_status[job.req_id].req
        name = self.device.requests.names.get(request)
        for group, count, first in zip(self.groups, device.group_sizes, device.block_indices, strict=True):
            if count:
                within = range(first % width, first % width + count)
                places = [chunks[n // width] * width + n % width for n in within]
                if group:
                    yield Transfer(group, request, name, first, blocks[:count], places)
                blocks, chunks = blocks[count:], chunks[within[-1] // width + 1 :]

    def _chunks(self, transfer: Transfer) -> list[int]:
        return list(dict.fromkeys(place // self.width for place in transfer.places))

    def _adopt(self, group: Group, chunks: list[int]) -> None:
        self.tier.change(ev.Adopt, group, [chunk for chunk in chunks if chunk in self.older], CACHE)
        self.older.difference_update(chunks)

    def _allocated(self, _: None, chunks: list[Any], keys: list[bytes]) -> None:
        by_group: dict[Group | None, list[int]] = {}
        for key, chunk in zip(keys, chunks, strict=True):
            self.keys[chunk.chunk_id] = key
            by_group.setdefault(self.device.groups.get(int.from_bytes(key[-4:])), []).append(chunk.chunk_id)
        for group, own in by_group.items():
            self.tier.alloc(group, own, CACHE)

    def _free(self, chunk: int, reason: str) -> None:
        self.older.discard(chunk)
        if group := self.tier.homes.pop(chunk, None):
            for name in reversed(self.nodes.pop(chunk, [])):
                self.emit(*self.tier.evict(group, chunk, name, reason, None))
            self.tier.change(ev.Release, group, [chunk], CACHE)

    def _cleared(self, *_: None) -> None:
        for number in list(self.loads):  # the workers flush them
            self._land(number)
        for chunk in list(self.tier.homes):
            self._free(chunk, "cleared")
        self.older.clear()

"""Requests, block tables, reads and writes, worked out from a scheduler's batches."""

from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from kvscope.adapters.provenance import old_weights_read
from kvscope.adapters.sglang import requests
from kvscope.adapters.sglang.cache import LOCK, Cache
from kvscope.adapters.sglang.pages import UNCLAIMED
from kvscope.adapters.sglang.requests import Request
from kvscope.adapters.sglang.tables import Tables
from kvscope.adapters.sglang.tree import DEVICE
from kvscope.log import events as ev

__kvscope_plumbing__ = True


class Row(NamedTuple):
    """A request in a batch. It computes positions `start` to `stop`, and its slots are fetched from `low`."""

    request: Request
    low: int
    written: int
    start: int
    stop: int
    admitted: bool
    namespace: dict[str, Any]  # where the tree has its hit


class Batches:
    def __init__(self, scheduler: Any, cache: Cache) -> None:
        self.scheduler, self.cache, self.backlog = scheduler, cache, cache.backlog
        self.tables = Tables(cache)
        self._requests: WeakKeyDictionary[Any, Request] = WeakKeyDictionary()
        self._planned, self._flushed = False, 0
        for holder in LOCK, UNCLAIMED:  # a client chooses its request's name, and must not get these
            cache.recording.name(holder)
        hook, retirer = cache.recording.hook, scheduler.request_retirer
        hook(scheduler, "get_next_batch_to_run", before=self._planning)
        hook(scheduler, "run_batch", before=self._running)
        hook(scheduler, "process_batch_result", after=self._processed)
        hook(scheduler, "on_idle", before=lambda *args, **kwargs: self.backlog.drain())
        hook(scheduler, "maybe_sleep_on_idle", before=self._sleeping)
        hook(cache.cache, "checkpoint", before=self._checkpointing, after=self._checkpointed)
        hook(cache.cache, "on_release", before=self._releasing)
        hook(retirer, "retract", before=self._retracting)
        hook(retirer, "release", after=self._finished)
        hook(retirer, "abort_retracted", after=self._finished)

    def idle(self) -> bool:
        return self.scheduler.is_fully_idle() and not self.cache.cache.session_records()

    def _request(self, req: Any) -> Request:
        """The log's request, once the log has all its tokens."""
        request = self._requests.get(req)
        if request is None:
            request = self._requests[req] = requests.of_req(self.cache.recording.name(req.rid), req)
            self.backlog.add(self.backlog.emit, request.line())
        known, request.outputs = request.outputs, len(req.output_ids)
        if request.outputs != known:
            self.backlog.add(self._tokens, request, known - request.outputs, list(req.output_ids[known:]))
        return request

    def _slots(self, req: Any, start: int, stop: int) -> torch.Tensor:
        return self.scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx, start:stop]

    def _sleeping(self) -> None:
        """An idle server may be killed at any time, and its device has nothing to do but our copies."""
        self.backlog.drain(wait=True)
        if (length := len(self.cache.recording.trace)) != self._flushed:  # it comes here in a busy loop
            self._flushed = length
            self.cache.recording.flush()

    def _planning(self, *args: Any, **kwargs: Any) -> None:
        self._planned = True
        self.backlog.step()

    def _running(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        if not self._planned:  # disaggregated servers plan by other methods
            self.backlog.step()
        self._planned = False
        mode = batch.forward_mode.name
        if mode in ("EXTEND", "MIXED", "DECODE") and batch.reqs and _plain(batch):
            self._plain_batch(batch, decode=mode == "DECODE")
        elif batch.reqs:
            self.cache.recording.incomplete(
                f"{_kind(batch)} batches were not followed. "
                "They give no reads, and their KV counts as written when it is next read or cached."
            )
            names = [self._request(req).name for req in batch.reqs]
            self.backlog.add(self.cache.decide, "batch", names)
        self.cache.settle()

    def _plain_batch(self, batch: Any, decode: bool) -> None:
        if decode:
            spans = [(stop - 1, stop) for stop in batch.seq_lens_cpu.tolist()]
        else:
            spans = [(n, n + more) for n, more in zip(batch.prefix_lens, batch.extend_lens, strict=True)]
        rows = []
        for req, (start, stop) in zip(batch.reqs, spans, strict=True):
            request = self._request(req)
            written, request.written = request.written, stop
            admitted = (
                written is None and not decode and req.extend_batch_idx == 1 and not req.decode_batch_idx
            )
            low = start if written == start else 0
            if written is None:  # if it was not admitted just now, its own pages were filled unseen
                written = start if admitted else req.kv.cache_protected_len
            in_tree = admitted and start and req.session is None
            namespace = self.cache.namespace(req.last_node) if in_tree else {}
            rows.append(Row(request, low, written, start, stop, admitted, namespace))
        if decode and all(row.low == row.start for row in rows):
            slots = self.scheduler.req_to_token_pool.req_to_token[batch.req_pool_indices, batch.seq_lens - 1]
        else:
            pairs = zip(batch.reqs, rows, strict=True)
            slots = torch.cat([self._slots(req, row.low, row.stop) for req, row in pairs])
        self.backlog.add(self._batch, rows, slots, batch.out_cache_loc)

    def _processed(self, _: None, _result: None, batch: Any, *args: Any, **kwargs: Any) -> None:
        for req in batch.reqs:
            if req in self._requests:
                self._request(req)

    def _checkpointing(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        self.cache.inserter = request = self._request(req)
        written = req.kv.cache_protected_len if request.written is None else request.written
        if request.written is None or written < up_to:
            request.written = up_to
            self.backlog.add(self.tables.catch_up, request, self._slots(req, 0, up_to), written)

    def _checkpointed(self, _: None, _result: None, req: Any, *, up_to: int, **kwargs: Any) -> None:
        request, self.cache.inserter = self.cache.inserter, None
        if req.kv.holds_kv:  # where the tree had these tokens already, the row now points at its pages
            self.backlog.add(self.tables.update, request, 0, self._slots(req, 0, up_to), up_to)

    def _releasing(self, req: Any, **kwargs: Any) -> None:
        if request := self._requests.get(req):
            request.written = None
            self.backlog.add(self.tables.drop, request)

    def _retracting(self, req: Any, **kwargs: Any) -> None:
        self.backlog.add(self.backlog.emit, ev.Preempt(self._request(req).name))

    def _finished(self, _: None, _result: None, req: Any, **kwargs: Any) -> None:
        if req in self._requests:
            name, reason = self._request(req).name, req.finished_reason
            self._releasing(req)  # a session keeps the row, so the cache was not told
            del self._requests[req]
            self.backlog.add(self.backlog.emit, ev.Finish(name, reason and reason.to_json()["type"]))

    # Jobs

    def _tokens(self, request: Request, dropped: int, added: list[int]) -> None:
        if added:
            request.tokens += added
            self.backlog.emit(ev.Append(request.name, added))
        else:
            del request.tokens[-dropped:]
            self.backlog.emit(ev.Rollback(request.name, len(request.tokens)))

    def _batch(self, rows: list[Row], table_slots: list[int], written_slots: list[int]) -> None:
        self.cache.decide("batch", [[row.request.name, row.start, row.stop] for row in rows])
        fetched, targets = iter(table_slots), iter(written_slots)
        writes, reads, hits, device = [], [], [], self.cache.device
        for request, low, written, start, stop, admitted, namespace in rows:
            slots = list(islice(fetched, stop - low))
            if admitted:
                self.cache.lookup(request, slots[:start], namespace)
            if written < start:
                self.tables.catch_up(request, slots[:start], written)
            reads.append(self.tables.update(request, low, slots, start))
            if device.outdated and not device.outdated.isdisjoint(request.table[: -(-start // device.size)]):
                old_weights_read(self.cache.recording, "The model's")
            if not low:
                hits.append((request, slots[:start]))
            new = list(islice(targets, stop - start))
            writes.append(ev.Write(DEVICE, request.name, start, new, inferred=True))
        self.backlog.emit(*writes, *reads)
        # After the reads, since the first hit on an adopted page is not checked, and must count as such.
        for request, slots in hits:
            self.cache.credit(request, slots)


def _kind(batch: Any) -> str:
    """Of a batch that cannot be followed."""
    if batch.is_dllm():
        return "Diffusion"
    if batch.model_config.is_encoder_decoder:
        return "Encoder-decoder"
    if batch.forward_mode.name == "PREBUILT":
        return "A prefill server's"
    if not batch.spec_algorithm.is_none():
        return "Speculative"
    return "Beam-search" if len(batch.seq_lens) != len(batch.reqs) else batch.forward_mode.name


def _plain(batch: Any) -> bool:
    """Whether each request writes its next positions, at `out_cache_loc`, and reads all up to there."""
    if batch.is_dllm() or batch.model_config.is_encoder_decoder:
        return False
    if batch.forward_mode.is_decode():
        return batch.spec_algorithm.is_none() and len(batch.seq_lens) == len(batch.reqs)
    return len(batch.seq_lens) == len(batch.reqs)

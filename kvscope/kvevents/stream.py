"""Numbered batches from any number of publishers, put in order: gaps, repeats and restarts."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Protocol

from kvscope.kvevents.changes import Batch, Change, Cleared, Unknown
from kvscope.kvevents.residency import Residency
from kvscope.log.events import Event

SOURCE = "KV events"
LIMITS = (
    "KV events name no slots, so what each block holds, and what attention read, was not checked.",
    "KV events name no requests, so hits, references and leaks were not checked.",
    "KV events give no order between streams or ranks, so races and drift could not show.",
)
REPEATED = (
    "Some blocks were announced again while cached, and count as copies. "
    "If vLLM's kv_cache_report_mode was full, they were only reused, and the counts are too high."
)
MAX_SENTENCES = 20
REMEMBERED = 1 << 15  # batches; a publisher keeps 10,000 for replay by default

Refill = Callable[[int], Iterable[Batch]]
"""Fetches the batches from a number on, as far as the publisher still has them."""


class Sink(Protocol):
    def emit(self, *events: Event) -> None: ...
    def step(self) -> None: ...
    def unobserved(self, sentence: str) -> None: ...
    def incomplete(self, sentence: str) -> None: ...


class _Publisher:
    def __init__(self, residency: Residency) -> None:
        self.residency = residency
        self.next = 0
        self.time: float | None = None
        self.checksums: OrderedDict[int, int] = OrderedDict()

    def has(self, batch: Batch) -> bool:
        return batch.checksum is not None and self.checksums.get(batch.number) == batch.checksum

    def is_past(self, batch: Batch) -> bool:
        """A batch of a restarted publisher has a low number too, but it is not older."""
        if batch.number in self.checksums or batch.time is None or self.time is None:
            return False
        return batch.time < self.time


class Stream:
    """Each batch that is taken becomes a step of `sink`."""

    def __init__(self, sink: Sink) -> None:
        self.batches = self.understood = self.gaps = self.missed = self.restarts = 0
        self._sink = sink
        self._publishers: dict[tuple[int, int | None], dict[bytes | None, _Publisher]] = {}
        self._ranks: dict[int, Residency] = {}
        self.flaws: list[str] = []
        for sentence in LIMITS:
            sink.unobserved(sentence)

    def take(self, batch: Batch, source: int = 0, refill: Refill | None = None) -> None:
        """`source` tells apart publishers whose messages do not."""
        publisher = self._publisher(batch, source)
        residency = publisher.residency
        if publisher.has(batch):
            return
        if batch.number < publisher.next:
            if publisher.is_past(batch):
                self.lost(f"Some batches of rank {residency.rank} came after later ones, and were left out.")
                return
            self.restarts += 1
            self.say(f"Rank {residency.rank} numbers its batches afresh, so it was taken to have restarted.")
            self._record(residency, [Cleared()], "restart")
            publisher.next, publisher.checksums = 0, OrderedDict()
        if refill and batch.number > publisher.next:
            for missed in refill(publisher.next):
                if missed.number < batch.number:
                    self.take(missed, source)
        if batch.number > publisher.next:
            self._gap(publisher, batch.number)
        elif not batch.number:
            residency.whole = True
        publisher.next, publisher.time = batch.number + 1, batch.time
        if batch.checksum is not None:
            publisher.checksums[batch.number] = batch.checksum
            if len(publisher.checksums) > REMEMBERED:
                publisher.checksums.popitem(last=False)
        self.batches += 1
        for change in batch.changes:
            if isinstance(change, Unknown):
                self.lost(f"Events of the unknown type {json.dumps(change.tag[:40])} were skipped.")
            else:
                self.understood += 1
        self._record(residency, batch.changes, f"batch {batch.number}")

    def expected(self, source: int) -> int:
        """The number of the first batch that `source` has yet to give."""
        found = [topics for (origin, _), topics in self._publishers.items() if origin == source]
        return min((publisher.next for topics in found for publisher in topics.values()), default=0)

    def say(self, sentence: str) -> None:
        """Add a caveat to the report. It does not mean that an event was missed."""
        self._tell(sentence, self._sink.unobserved)

    def lost(self, sentence: str) -> None:
        """Add a gap to the report: events were missed, or may have been."""
        self._tell(sentence, self._sink.incomplete)

    def _tell(self, sentence: str, add: Callable[[str], None]) -> None:
        """A stream that keeps going wrong must not flood the report."""
        if sentence in self.flaws or len(self.flaws) > MAX_SENTENCES:
            return
        if len(self.flaws) == MAX_SENTENCES:
            sentence, add = "The stream has more flaws than are listed here.", self._sink.incomplete
        self.flaws.append(sentence)
        add(sentence)

    def finish(self) -> None:
        for residency in self._ranks.values():
            self._sink.emit(*residency.release())
        if any(residency.repeated for residency in self._ranks.values()):
            self._sink.unobserved(REPEATED)
        if self.gaps > 1:
            self._sink.incomplete(f"In all, {self.missed:,} batches are missing, in {self.gaps:,} gaps.")
        if not self.understood:
            self._sink.incomplete("No KV event arrived.")

    def summary(self) -> dict[str, int]:
        ranks = self._ranks.values()
        return {
            "batches": self.batches,
            "batches_missed": self.missed,
            "restarts": self.restarts,
            "blocks_stored": sum(rank.stored for rank in ranks),
            "blocks_removed": sum(rank.removed for rank in ranks),
        }

    def resident(self) -> dict[str, int]:
        return {pool: blocks for rank in self._ranks.values() for pool, blocks in rank.resident.items()}

    def _record(self, residency: Residency, changes: list[Change], origin: str) -> None:
        events = residency.apply(changes, origin)
        self._sink.step()
        self._sink.emit(*events)

    def _gap(self, publisher: _Publisher, number: int) -> None:
        rank, first, size = publisher.residency.rank, publisher.next, number - publisher.next
        publisher.residency.whole = False
        if not first:
            self.say(
                f"The stream of rank {rank} starts at batch {number:,}: what it cached before is not shown."
            )
            return
        self.gaps, self.missed = self.gaps + 1, self.missed + size
        which = f"1 batch ({first:,})" if size == 1 else f"{size:,} batches ({first:,} to {number - 1:,})"
        self.lost(f"The stream of rank {rank} has a gap of {which}, so what is shown as cached may be wrong.")

    def _publisher(self, batch: Batch, source: int) -> _Publisher:
        topics = self._publishers.setdefault((source, batch.rank), {})
        if batch.topic not in topics:
            if topics and batch.topic is None:
                return next(iter(topics.values()))
            topics[batch.topic] = (
                topics.pop(None) if None in topics else _Publisher(self._residency(batch, source))
            )
        return topics[batch.topic]

    def _residency(self, batch: Batch, source: int) -> Residency:
        wanted = source if batch.rank is None else batch.rank
        rank = wanted if wanted not in self._ranks else next(n for n in count() if n not in self._ranks)
        if rank != wanted:
            self.say(f"Another publisher of rank {wanted} was heard, and is shown as rank {rank}.")
        self._ranks[rank] = Residency(rank, self.say, self.lost)
        return self._ranks[rank]

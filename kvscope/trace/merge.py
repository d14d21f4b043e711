"""Several processes' logs as one trace, in an order that their messages allow."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush

from msgspec.structs import replace

from kvscope.log import events
from kvscope.log.chunks import TraceError
from kvscope.log.events import Event
from kvscope.log.files import StrPath
from kvscope.log.store import EventLog
from kvscope.trace.loading import load
from kvscope.trace.numbering import check_keys, number_ranks
from kvscope.trace.renaming import Renamer, Shared
from kvscope.trace.survey import Survey
from kvscope.trace.trace import Trace


def merge(logs: Iterable[Trace | StrPath]) -> Trace:
    """One trace from those of several processes, given as traces or paths.

    Ranks. A log's own `rank` fields number it, if they tell the logs apart. Else files whose names differ
    only in a number go by that number, and other logs by their place. A file named twice is read once.

    Order. Each log keeps its own order. A message is a `record` with no stream, under a name that only one
    log records. Another log's `sync` or `wait` of that name comes after it: the n-th after the n-th record,
    or after the last if there are fewer. Otherwise the rank at the earliest step goes next. Times are kept
    and never used. A sync whose record is in no log, as after a crash, orders nothing.

    Names. Pools, streams, other events, launches, ids, nodes and holders become "name@rank". Messages,
    groups, "cache" and requests keep their names. A request's tokens are given once, by the first rank to
    know them, and its `finish` by the last. Requests of one name whose tokens or identities disagree, or
    that are rolled back, stay apart as "name@rank". One `end` stands for the logs that have one.

    Storage. Pools of tier "storage" with the same block size, layers and heads become one, under the first's
    name, if several logs have them. Each log numbers its own blocks from 0 up, a new one for each put.
      put:  `alloc`, `copy` into the pool, then a message, which stands for the blocks that the log has
            written in the pool since its previous message.
      get:  `sync` of that message, then `adopt` of as many blocks (before any other `sync`), then `copy`.
    The `adopt` becomes a `hold` of the blocks that were put. If the put is in no log, it stays an `adopt`.

    Memory grows with the requests' tokens and the names of events, and not with other lines. Raises
    `TraceError` for a log that does not load, or for logs that cannot be of one run.
    """
    if isinstance(logs, Trace | str | os.PathLike):
        raise TypeError("merge takes a list of traces or paths, one for each rank")
    sources = _distinct(logs)
    surveys = [Survey(source.log if isinstance(source, Trace) else load(source).log) for source in sources]
    shared, numbers = Shared(surveys), number_ranks(sources, surveys)
    check_keys(surveys, bool(shared.stores))
    merged, once = EventLog(), _Once(surveys)
    ranks = [_Rank(Renamer(rank, one, shared), merged) for rank, one in zip(numbers, surveys, strict=True)]
    for line in _interleave(sorted(ranks, key=lambda rank: rank.number)):
        for kept in once.keep(line):
            merged.append(kept)
    if once.end:
        ended = sorted(rank.number for rank in ranks if rank.renamer.survey.ended)
        merged.extend(
            [replace(once.end, ranks=ended if len(ended) < len(ranks) else None), *once.last_checks]
        )
    for rank in ranks:
        merged.notes += [f"rank {rank.number}: {note}" for note in rank.renamer.survey.log.notes]
    cut_apart = any(survey.cut_short or (survey.was_cut and shared.stores) for survey in surveys)
    if cut_apart and len(surveys) > 1:
        merged.notes.append("the logs were cut one by one, so their ranks were not compared throughout")
    merged.remarks += dict.fromkeys(remark for survey in surveys for remark in survey.log.remarks)
    return Trace(merged)


def _distinct(logs: Iterable[Trace | StrPath]) -> list[Trace | StrPath]:
    sources: dict[object, Trace | StrPath] = {}
    for number, log in enumerate(logs):
        if not isinstance(log, Trace | str | os.PathLike):
            raise TypeError(f"merge takes traces or paths, and got {log!r:.80}")
        sources.setdefault(number if isinstance(log, Trace) else os.path.realpath(log), log)
    if not sources:
        raise ValueError("there are no logs to merge")
    return list(sources.values())


class _Rank:
    """A log, and how far it has been read."""

    def __init__(self, renamer: Renamer, merged: EventLog) -> None:
        self.renamer = renamer
        self.number = renamer.rank
        self.step = self._index = -1
        self._merged = merged
        self._lines = iter(renamer.survey.log)
        self.advance()

    def advance(self) -> None:
        if self._index in self.renamer.survey.cited:
            self.renamer.indexes[self._index] = len(self._merged) - 1
        self._index += 1
        self.head = next(self._lines, None)
        self.awaited = self.renamer.awaited(self.head) if self.head else None
        if self.head and self.head.step is not None:
            self.step = self.head.step


def _interleave(ranks: list[_Rank]) -> Iterator[Event]:
    sent: set[str | None] = {None}
    ready: list[tuple[int, int, _Rank]] = []
    waiting: dict[str | None, list[_Rank]] = {}

    def queue(rank: _Rank) -> None:
        if rank.awaited not in sent:
            waiting.setdefault(rank.awaited, []).append(rank)
        elif rank.head:
            heappush(ready, (rank.step, rank.number, rank))

    for rank in ranks:
        queue(rank)
    while ready:
        step, _, rank = heappop(ready)
        while rank.head and rank.step == step and rank.awaited in sent:
            for line in rank.renamer.rename(rank.head):
                if isinstance(line, events.Record) and line.stream is None:
                    sent.add(line.event)
                    for woken in waiting.pop(line.event, ()):
                        queue(woken)
                yield line
            rank.advance()
        queue(rank)
    if waiting:
        waits = ", ".join([f"rank {rank.number} for {rank.awaited!r}" for rank in ranks if rank.head][:8])
        raise TraceError(f"these logs are not of one run: each waits for another ({waits})")


class _Once:
    """Drops what another rank has already said."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.end: events.End | None = None
        self.last_checks: list[events.Checked] = []  # they cover their log's `end`, so they must follow it
        self._ended: set[int] = set()
        self._unfinished = Counter(name for survey in surveys for name in survey.finished)
        self._said: Counter[object] = Counter()  # how many items of a topic the merged trace has
        self._reached: Counter[object] = Counter()  # and how many each rank has got through

    def keep(self, line: Event) -> list[Event]:
        match line:
            case events.Access():  # most of a log
                pass
            case events.Request():
                first = ("tokens", line.request) not in self._said
                tokens = self._new_tokens(line)
                more = events.Append(
                    line.request, tokens, rank=line.rank, t=line.t, step=line.step, at=line.at
                )
                return [line] if first else [more] * bool(tokens)
            case events.Append():
                tokens = self._new_tokens(line)
                return [replace(line, tokens=tokens)] * bool(tokens)
            case events.Finish():
                self._unfinished[line.request] -= 1
                return [line] * (self._unfinished[line.request] <= 0)
            case events.Preempt():
                return [line] * self._new(line, ("preempt", line.request))
            case events.Pool():
                return [line] * self._first(("pool", line.pool))
            case events.Group():
                return [line] * self._new(line, ("group", line.group, *line.ranks))
            case events.Vocab():
                new = [i for i, token in enumerate(line.tokens) if self._first(("vocab", token))]
                tokens, texts = [line.tokens[i] for i in new], [line.texts[i] for i in new]
                return [replace(line, tokens=tokens, texts=texts)] * bool(new)
            case events.End():
                self.end = line
                self._ended.add(line.rank)
                return []
            case events.Checked() if line.rank in self._ended:
                self.last_checks.append(line)
                return []
        return [line]

    def _first(self, topic: object) -> bool:
        self._said[topic] += 1
        return self._said[topic] == 1

    def _new_tokens(self, line: events.Request | events.Append) -> list[int]:
        return line.tokens[len(line.tokens) - self._new(line, ("tokens", line.request), len(line.tokens)) :]

    def _new(self, line: Event, topic: object, items: int = 1) -> int:
        """How many of the line's items on `topic` no rank has given yet. They are its last."""
        self._reached[line.rank, topic] += items
        new = max(0, self._reached[line.rank, topic] - self._said[topic])
        self._said[topic] += new
        return new

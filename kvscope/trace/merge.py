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
from kvscope.trace.renaming import Renamer, Shared
from kvscope.trace.survey import Survey
from kvscope.trace.trace import Trace


def merge(logs: Iterable[Trace | StrPath]) -> Trace:
    """One trace from those of several processes, given as traces or paths.

    Ranks. The n-th log is rank n, unless the logs' own `rank` fields already tell them apart.

    Order. Each log keeps its own order. A message is a `record` with no stream, under a name that only one
    log records. Another log's `sync` or `wait` of that name comes after it: the n-th after the n-th record,
    or after the last if there are fewer. Otherwise the rank at the earliest step goes next. Times are kept
    and never used. A sync whose record is in no log, as after a crash, orders nothing.

    Names. Pools, streams, other events, launches, ids, nodes and holders become "name@rank". Messages,
    groups, "cache" and requests keep their names. A request's tokens are given once, by the first rank to
    know them, and its `finish` by the last. Requests of one name whose tokens or identities disagree, or
    that are rolled back, stay apart as "name@rank". There is one `end`, if every log has one.

    Storage. Pools of tier "storage" with the same block size, layers and heads become one, under the first's
    name, if several logs have them. Each log numbers its own blocks from 0 up, a new one for each put.
      put:  `alloc`, `copy` into the pool, then a message, which stands for the blocks that the log has
            written in the pool since its previous message.
      get:  `sync` of that message, then `adopt` of as many blocks (before any other `sync`), then `copy`.
    The `adopt` becomes a `hold` of the blocks that were put. If the put is in no log, it stays an `adopt`.

    Memory grows with the requests' tokens and the names of events, and not with other lines. Raises
    `TraceError` for a log that does not load, or for logs that wait for each other.
    """
    if isinstance(logs, Trace | str | os.PathLike):
        raise TypeError("merge takes a list of traces or paths, one for each rank")
    surveys = [Survey(_open(log)) for log in logs]
    shared = Shared(surveys)
    ranks = [_Rank(Renamer(rank, one, shared)) for rank, one in zip(_ranks(surveys), surveys, strict=True)]
    merged, once = EventLog(), _Once(surveys)
    for line in _interleave(sorted(ranks, key=lambda rank: rank.number)):
        for kept in once.keep(line):
            merged.append(kept)
    if once.end and all(survey.ended for survey in surveys):
        merged.append(once.end)
    merged.notes += [
        f"rank {rank.number}: {note}" for rank in ranks for note in rank.renamer.survey.log.notes
    ]
    merged.remarks += dict.fromkeys(remark for survey in surveys for remark in survey.log.remarks)
    return Trace(merged)


def _open(log: Trace | StrPath) -> EventLog:
    if isinstance(log, Trace):
        return log.log
    if not isinstance(log, str | os.PathLike):
        raise TypeError(f"merge takes traces or paths, and got {log!r:.80}")
    return load(log).log


def _ranks(surveys: Sequence[Survey]) -> list[int]:
    if not surveys:
        raise ValueError("there are no logs to merge")
    for number, survey in enumerate(surveys):
        if len(survey.ranks) > 1:
            raise TraceError(f"log {number} holds {len(survey.ranks)} ranks; merge takes one log for each")
    own = [min(survey.ranks, default=0) for survey in surveys]
    return own if len(set(own)) == len(own) else list(range(len(own)))


class _Rank:
    """A log, and how far it has been read."""

    def __init__(self, renamer: Renamer) -> None:
        self.renamer = renamer
        self.number = renamer.rank
        self.step = -1
        self._lines = iter(renamer.survey.log)
        self.advance()

    def advance(self) -> None:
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

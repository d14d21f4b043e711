"""What a slot stands for. A label is a 64-bit hash of an identity and all tokens up to a position."""

from array import array
from collections.abc import Callable, MutableSequence, Sequence
from enum import Enum

from msgspec import Struct

from kvscope.analysis.checks.causes import Cause
from kvscope.analysis.identities import canonical, span_keys
from kvscope.log.events import Request


class Blank(Enum):
    """Contents that stand for no position."""

    UNWRITTEN = "unwritten"
    UNKNOWN = "unknown"
    PADDING = "padding"


UNWRITTEN, UNKNOWN, PADDING = Blank.UNWRITTEN, Blank.UNKNOWN, Blank.PADDING


class Future:
    """The labels of positions that were accessed before their tokens came.

    It keeps the prefix that was known then, whatever is rolled back later.
    """

    __slots__ = ("labels", "needed", "start", "waiting")

    def __init__(self, start: int, label: int) -> None:
        self.start = self.needed = start
        self.labels = [label]  # of the first `start` tokens, the first `start` + 1, ...
        self.waiting: list[Callable[[], object]] = []

    @property
    def known(self) -> int:
        return self.start + len(self.labels) - 1


class Pending(Struct, frozen=True):
    future: Future
    position: int


class Moved(Struct, frozen=True):
    """The content of `head`, which a copy put in another head's place."""

    label: int | Pending
    head: int


Label = int | Blank | Pending | Moved


def settle(label: Label) -> Label:
    """A pending label's value, if its token has come."""
    if isinstance(label, Pending) and label.position < label.future.known:
        return label.future.labels[label.position + 1 - label.future.start]
    return label


def move(label: Label, source: int, target: int) -> Label:
    """A label after a copy from head `source` to a different head."""
    if isinstance(label, Moved):
        return label.label if label.head == target else label
    return label if isinstance(label, Blank) else Moved(label, source)


class Chain:
    """A request's labels. They come from its tokens and identity, never from the engine's keys."""

    __slots__ = (
        "dropped",
        "finished",
        "future",
        "futures",
        "identity",
        "labels",
        "lost",
        "name",
        "spans",
        "unsupplied",
    )

    def __init__(self, event: Request, unsupplied: set["Chain"]) -> None:
        self.unsupplied = unsupplied  # it is in this set while it has `futures`
        self.name = event.request
        self.identity = event.identity
        self.spans = span_keys(event.spans)
        self.labels: MutableSequence[int] = [hash(canonical(event.identity))]  # [n] is of the first n tokens
        self.dropped: dict[int, int] = {}  # for each label that was rolled back, the one before it
        self.future: Future | None = None  # the one that continues `labels`
        self.futures: list[Future] = []  # all that still lack tokens
        self.finished: str | None = None  # when, in words
        self.lost: dict[int, Cause] = {}  # by position: why its latest write went astray
        self._grow(self.labels, 0, event.tokens)

    def between(self, start: int, stop: int) -> Sequence[Label]:
        known = len(self.labels) - 1
        if stop <= known or stop <= start:
            return self.labels[start + 1 : stop + 1]
        if self.future is None:
            self.future = Future(known, self.labels[-1])
            self.futures.append(self.future)
            self.unsupplied.add(self)
        self.future.needed = max(self.future.needed, stop)
        pending = [Pending(self.future, position) for position in range(max(start, known), stop)]
        return [*self.labels[start + 1 :], *pending]

    def append(self, tokens: list[int]) -> None:
        first = len(self.labels) - 1
        self._grow(self.labels, first, tokens)
        if self.futures:
            self._supply(first, tokens)

    def rollback(self, length: int) -> None:
        if length < len(self.labels) - 1:
            self.dropped.update(zip(self.labels[length + 1 :], self.labels[length:-1], strict=True))
            del self.labels[length + 1 :]
            self.future = None
            self.lost = {position: cause for position, cause in self.lost.items() if position < length}

    def shorten(self, label: int, length: int, to: int) -> int | None:
        """From the label of `length` tokens, rolled back or not, that of their first `to`, if it is known."""
        for shorter in range(length, to, -1):
            if shorter < len(self.labels) and self.labels[shorter] == label:
                return self.labels[to]
            if label not in self.dropped:
                return None
            label = self.dropped[label]
        return label

    def finish(self, when: str) -> None:
        self.finished = when
        self.labels = array("q", self.labels)  # a fifth of the memory

    def _supply(self, first: int, tokens: list[int]) -> None:
        futures = self.futures
        for future in futures:
            future_tokens = tokens[future.known - first : future.needed - first]
            self._grow(future.labels, future.known, future_tokens)
        self.futures = [future for future in futures if future.known < future.needed]
        if self.future not in self.futures:
            self.future = None
        if not self.futures:
            self.unsupplied.remove(self)
        for future in futures:
            waiting, future.waiting = future.waiting, []
            for retry in waiting:
                retry()

    def _grow(self, labels: MutableSequence[int], first: int, tokens: list[int]) -> None:
        label, spans = labels[-1], self.spans
        for position, token in enumerate(tokens, first):
            if position in spans:
                label = hash((label, spans[position]))
            label = hash((label, token + token))  # doubled, since hash(-1) == hash(-2)
            labels.append(label)


def differ(position: int, *sides: tuple[Label, Chain]) -> bool | Future:
    """Whether two requests' labels of one position differ, or else the future that must grow to tell."""
    anchors: list[tuple[int, Label, Label, Chain]] = []
    for label, chain in sides:
        label = settle(label)
        if isinstance(label, Pending):
            anchors.append((label.future.known, label.future.labels[-1], label, chain))
        else:
            anchors.append((position + 1, label, label, chain))
    (known, prefix, label, _), (further, value, other, chain) = sorted(anchors, key=lambda anchor: anchor[0])
    if label == other or not isinstance(label, Pending):
        return label != other
    assert isinstance(value, int)
    return chain.shorten(value, further, known) not in (None, prefix) or label.future

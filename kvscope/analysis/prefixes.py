"""Where two requests' prefixes part: at a token, in their identity, or at a span."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from reprlib import Repr

from kvscope.analysis.identities import differing_fields, span_keys
from kvscope.analysis.words import quoted
from kvscope.log.events import Append, Event, Request, Rollback, Vocab

_brief = Repr()
_brief.maxstring = 48


def common_length(ours: Iterable[int], theirs: Iterable[int]) -> int:
    length = 0
    for a, b in zip(ours, theirs, strict=False):
        if a != b:
            break
        length += 1
    return length


@dataclass
class Split:
    """From `position` on, two requests may not share KV even where their tokens agree."""

    position: int
    field: str
    ours: object
    theirs: object

    def describe(self, other: str) -> str:
        what = f"the span at position {self.position}" if self.field == "spans" else None
        ours, theirs = (
            "not set" if side is _ABSENT else _brief.repr(side) for side in (self.ours, self.theirs)
        )
        return f"{what or f'identity field {quoted(self.field)}'} is {ours} here and {theirs} in {other}"


_ABSENT = object()


def identity_split(ours: Request, theirs: Request) -> Split | None:
    if fields := differing_fields(ours.identity, theirs.identity):
        return Split(0, fields[0], *(side.identity.get(fields[0], _ABSENT) for side in (ours, theirs)))
    if unshared := span_keys(ours.spans).items() ^ span_keys(theirs.spans).items():
        start = min(start for start, _ in unshared)
        sides = ([key for begin, key in side.spans if begin == start] for side in (ours, theirs))
        return Split(start, "spans", *(keys[0] if len(keys) == 1 else keys or _ABSENT for keys in sides))
    return None


@dataclass
class Prefix:
    """A request's tokens as they stood at event `index`.

    KV can be written before its token is known, so appends after that still count, up to `length`.
    """

    name: str
    index: int
    length: int = 0
    request: Request | None = None
    tokens: list[int] = field(default_factory=list)

    def apply(self, index: int, event: Request | Append | Rollback) -> None:
        if event.request != self.name or (index > self.index and len(self.tokens) >= self.length):
            return
        if isinstance(event, Rollback):
            del self.tokens[event.length :]
        elif isinstance(event, Append):
            self.tokens += event.tokens
        else:
            self.request, self.tokens = event, list(event.tokens)


class Texts(dict[int, str]):
    def token(self, token: int) -> str:
        return quoted(self[token]) if token in self else f"token {token}"


def gather(events: Iterable[tuple[int, Event]], *prefixes: Prefix) -> Texts:
    """Fill in `prefixes` from a log's numbered events, and return the text of its tokens."""
    texts = Texts()
    for index, event in events:
        if isinstance(event, (Append, Request, Rollback)):
            for prefix in prefixes:
                prefix.apply(index, event)
        elif isinstance(event, Vocab):
            texts.update(zip(event.tokens, event.texts, strict=True))
    return texts

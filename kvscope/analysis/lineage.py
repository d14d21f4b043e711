"""Where the KV of a request's token, or in a slot, came from.

It follows physical slots, so it tells the truth about a wrong one.
One pass forward finds the slot, one backward follows it through the copies, and one more fetches the
tokens. None keeps state for other slots.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvscope.analysis.answers import Answer, Line, cite, moment, until
from kvscope.analysis.prefixes import Prefix, Texts, common_length, gather, identity_split
from kvscope.analysis.trails import Trail, follow
from kvscope.analysis.whereabouts import Place, Whereabouts
from kvscope.analysis.words import quoted
from kvscope.log.events import Access, Adopt, Alloc, Copy, Event, Hold, Write
from kvscope.log.store import EventLog


class Owner(NamedTuple):
    """Whose KV a write made. A `request` of None is padding."""

    request: str | None
    position: int
    event: int

    def __str__(self) -> str:
        return "padding" if self.request is None else f"position {self.position} of {quoted(self.request)}"


class Anonymous(Owner):
    """The write was of no known request, and was not padding."""

    def __str__(self) -> str:
        return "KV of no known request"


class Hop(NamedTuple):
    """A write or a copy that put the KV in a slot."""

    event: int
    op: str
    pool: str
    slot: int
    stream: str | None
    previous: Owner | None  # whose KV the slot held until then


@dataclass(repr=False)
class Lineage(Answer):
    pool: str
    slot: int
    verdict: str
    """"own", "reused", "foreign", "unwritten" or "unknown". Of a slot: "written", or the last two."""
    origin: Owner | None = None
    hops: list[Hop] = field(default_factory=list)
    """Latest first. The last is the first write, if there is one."""


def why(
    log: EventLog,
    request: str,
    position: int,
    at: int | None = None,
    layer: int | None = None,
    head: int | None = None,
) -> Lineage:
    where = Whereabouts(request, position, layer, head)
    where.scan(log, moment(log, at))
    index, event, place, last = where.settle(at is not None, until(at))
    trail = follow(log, where, place, last)
    origin = _owner(trail)

    ours = Prefix(request, last, position + 1)
    source = origin or Owner(None, 0, 0)
    theirs = Prefix(source.request or "", source.event, source.position + 1)
    texts = gather(enumerate(log), ours, theirs)
    pool = where.pools[place.pool]
    if place.slot // pool.block_size in pool.sink:
        verdict, reason = "unwritten", "is in the sink, which holds no request's KV"
    elif origin is None and _predates(trail, where):
        verdict, reason = "unknown", f"is {_earlier(where)}"
    else:
        verdict, reason = _judge(trail, place, ours, theirs, position, texts)

    token = f" ({texts.token(ours.tokens[position])})" if position < len(ours.tokens) else ""
    scope = f", layer {place.layer}" if layer is not None or where.by_layer else ""
    scope += f", head {place.head}" if head is not None else ""
    lines = [
        Line(f"position {position}{token} of {quoted(request)}{scope} {reason}", origin and origin.event)
    ]
    if isinstance(event, Access) and not isinstance(event, Write):
        lines.append(cite(log, index, event, f"{_lane(event.stream)} reads it from {where.name(place)}"))
    elif not any(stage.number == index for stage in trail.stages):
        verb = "it is written to" if isinstance(event, Write) else "its block table maps it to"
        lines.append(cite(log, index, event, f"{verb} {where.name(place)}"))
    story, hops = _story(log, where, trail)
    return Lineage([*lines, *story], pool.pool, place.slot, verdict, origin, hops)


def why_slot(
    log: EventLog, pool: str, block: int, offset: int, at: int | None, layer: int | None, head: int | None
) -> Lineage:
    where, last = Whereabouts("", 0, layer, head), moment(log, at)  # no request has that name
    where.scan(log, last)
    place = where.slot(pool, block, offset, until(at))
    trail = follow(log, where, place, last)
    origin = _owner(trail)
    if origin is None and _predates(trail, where):
        verdict, content = "unknown", _earlier(where)
    elif origin is None:
        verdict, content = "unwritten", "nothing that was written for its present use"
    else:
        verdict, content = "unknown" if isinstance(origin, Anonymous) else "written", str(origin)
        theirs = Prefix(origin.request or "", origin.event, origin.position + 1)
        texts = gather(enumerate(log), theirs)
        if origin.position < len(theirs.tokens):
            content += f" ({texts.token(theirs.tokens[origin.position])})"
    story, hops = _story(log, where, trail)
    first = Line(f"{where.name(place)} holds {content}", origin and origin.event)
    return Lineage([first, *story], pool, place.slot, verdict, origin, hops)


def _earlier(where: Whereabouts) -> str:
    return f"KV from before {'the cut' if where.opening else 'the log began'}"


def _story(log: EventLog, where: Whereabouts, trail: Trail) -> tuple[list[Line], list[Hop]]:
    """What brought the KV to its slot, latest first: in words, and as data."""
    lines, hops, origin = [], [], _owner(trail)
    for stage in trail.stages:
        if stage.number not in where.opening:
            told = _tell(where, stage.event, stage.place, stage.source, origin)
            lines.append(cite(log, stage.number, stage.event, told))
        elif isinstance(stage.event, Write):
            told = f"{where.name(stage.place)} held {origin} at the cut; how it got there was cut"
            lines.append(Line(told, stage.number))
        previous = _owner(stage.before) if stage.before else None
        if isinstance(stage.event, Write | Copy):
            hops.append(Hop(stage.number, stage.event.op, *stage.place[:2], stage.event.stream, previous))
        if previous:
            held = (
                "its bytes are left over from"
                if isinstance(stage.event, Alloc)
                else "until then that slot held"
            )
            lines.append(Line(f"  {held} {previous}", previous.event))
    return lines, hops


def _owner(trail: Trail) -> Owner | None:
    if trail.write is None:
        return None
    index, write, number = trail.write
    return (Anonymous if write.anonymous else Owner)(write.request, write.start + number, index)


def _predates(trail: Trail, where: Whereabouts) -> bool:
    """Whether a trail that meets no write ends in content that the log never saw written."""
    if trail.place.slot != -1 and not trail.ended:
        pool = where.pools[trail.place.pool]
        return pool.filled and 0 <= trail.place.slot < pool.blocks * pool.block_size
    return bool(trail.stages) and isinstance(trail.stages[-1].event, Adopt)


def _lane(stream: str | None) -> str:
    return "the host" if stream is None else f"stream {stream}"


def _tell(where: Whereabouts, event: Event, place: Place, source: Place | None, origin: Owner | None) -> str:
    here = where.name(place)
    if isinstance(event, Copy) and source:
        purpose = [event.reason, event.request and f"for {quoted(event.request)}"]
        aside = f" ({', '.join(filter(None, purpose))})" if any(purpose) else ""
        return f"{_lane(event.stream)} copies it from {where.name(source)} to {here}{aside}"
    if isinstance(event, Write):
        return f"{_lane(event.stream)} writes {origin} to {here}"
    block = where.name(place, offset=False)
    if isinstance(event, Hold):
        return f"{quoted(event.holder)} reuses {block}"
    assert isinstance(event, Alloc | Adopt)
    if isinstance(event, Adopt):
        return f"{quoted(event.holder)} adopts {block}, whose content predates the log"
    return f"{quoted(event.holder)} allocates {block}, which leaves it unwritten"


def _judge(
    trail: Trail, place: Place, ours: Prefix, theirs: Prefix, position: int, texts: Texts
) -> tuple[str, str]:
    origin = _owner(trail)
    if origin is None:
        return "unwritten", "is in a slot that nothing has written"
    if isinstance(origin, Anonymous):
        return "unknown", f"is {origin}"
    wrong = f"holds the wrong KV: {origin}"
    if origin.position != position or not (origin.request is not None and ours.request and theirs.request):
        return "foreign", wrong
    if trail.place.head != place.head:
        return "foreign", f"{wrong}, but head {trail.place.head} in place of head {place.head}"
    split = identity_split(ours.request, theirs.request)
    if split and split.position <= position:
        return "foreign", f"{wrong}; {split.describe(quoted(theirs.name))}"
    same = common_length(ours.tokens, theirs.tokens)
    if same <= position and same < min(len(ours.tokens), len(theirs.tokens)):
        words = f"{texts.token(theirs.tokens[same])} in place of {texts.token(ours.tokens[same])}"
        return "foreign", f"{wrong}, computed with {words} at position {same}"
    if origin.request == ours.name:
        return "own", "is KV that it computed itself"
    if same <= position:
        return "unknown", f"is KV of {quoted(theirs.name)}; the log lacks the tokens to say if they agree"
    return "reused", f"is KV that {quoted(theirs.name)} computed for the same prefix"

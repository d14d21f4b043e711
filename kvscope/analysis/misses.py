"""Why a request's hit was no longer: the cause of the miss at its first position that was not reused."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from kvscope.analysis.answers import Answer, Line, cite, moment, until, when
from kvscope.analysis.prefixes import Prefix, Texts, gather
from kvscope.analysis.rivals import Node, Rival, Rivals
from kvscope.analysis.words import count, listing, numbered, positions, quoted
from kvscope.log.events import (
    Append,
    Cut,
    Event,
    Evict,
    Lookup,
    Note,
    Pool,
    Preempt,
    Request,
    Rollback,
    Store,
    Vocab,
    Write,
)
from kvscope.log.store import EventLog
from kvscope.log.validation import unknown


@dataclass(repr=False)
class Miss(Answer):
    cause: str
    """"complete", "first", "tokens", "identity", "evicted", "not-computed", "not-stored",
    "not-fetched", "unused", "waiting" or "unknown". docs/traces.md explains each."""
    hit: int | None
    length: int
    other: str | None = None  # the request that it was compared with
    field: str | None = None  # of the identity


class Cause(NamedTuple):
    kind: str
    text: str
    lines: tuple[Line, ...] = ()
    other: str | None = None
    field: str | None = None


class _Admissions:
    """A request's lookups or, where the log has none, its first write after each wait in the queue."""

    def __init__(self, log: EventLog, request: str, last: int) -> None:
        self.names: list[str] = []
        self.block_size = 1
        self.has_tree = False
        self.cut = self.predates = False
        self.prefetches: dict[int, tuple[int, Note]] = {}  # by rank, unless it was preempted since
        self.spelling: list[tuple[int, Event]] = []  # the lines that give its tokens, to save a pass
        lookups: list[tuple[int, Event]] = []
        writes: list[tuple[int, Event]] = []
        queued = True
        for index, event in enumerate(log.between(0, last + 1)):
            if isinstance(event, (Write, Lookup, Preempt)):
                if event.request != request:
                    continue
                if isinstance(event, Lookup):
                    lookups.append((index, event))
                elif queued and isinstance(event, Write):
                    if self.cut and event.step is None:  # the opening's, so it was admitted before
                        self.predates = True
                    else:
                        writes.append((index, event))
                queued = isinstance(event, Preempt)
                if queued:
                    self.prefetches.pop(event.rank, None)
            elif isinstance(event, (Append, Rollback, Request)) and event.request == request:
                self.spelling.append((index, event))
                self.names += [request] * isinstance(event, Request)
            elif isinstance(event, Vocab):
                self.spelling.append((index, event))
            elif isinstance(event, Note) and event.what == "prefetch" and isinstance(event.value, dict):
                if event.value.get("request") == request:
                    self.prefetches[event.rank] = index, event
            elif isinstance(event, Store):
                self.has_tree = True
            elif isinstance(event, Cut):
                self.cut = True
            elif isinstance(event, Request) and request not in self.names[-1:]:
                self.names.append(event.request)
            elif isinstance(event, Pool) and event.numbered:
                self.block_size = max(self.block_size, event.block_size)
        self.events = lookups or writes


def why_miss(log: EventLog, request: str, at: int | None = None) -> Miss:
    last = moment(log, at)
    admissions = _Admissions(log, request, last)
    if request not in admissions.names[-1:]:
        raise ValueError(unknown("request", request, admissions.names) + until(at))
    index, admission = admissions.events[-1] if admissions.events else (last, None)
    prefix = Prefix(request, index)
    texts = gather(chain(admissions.spelling, enumerate(log.between(last + 1, len(log)), last + 1)), prefix)
    assert prefix.request is not None
    rivals = Rivals(prefix.request, prefix.tokens, admission.rank if admission else prefix.request.rank)
    for number, event in log.timed(enumerate(log.between(0, index))):
        rivals.apply(number, event)

    length = len(prefix.tokens)
    inquiry = _Inquiry(log, index, rivals, texts, admissions)
    if admission is None and admissions.predates:
        text = f"{quoted(request)} was admitted in steps that were cut, so its hit is not known"
        return Miss([Line(text)], "unknown", None, length)
    if admission is None:
        shared = max((rival.shared for rival in inquiry.earlier), default=0)
        lines = [Line(f"{quoted(request)} has no lookup and no write{until(at)}, so its hit is not known")]
        if shared < length:
            lines.append(Line(f"at most {count(shared, 'token')} can hit: {inquiry.parting(shared).text}"))
        return Miss(lines, "waiting", None, length)

    hit, told = _hit(admission, rivals)
    cause = inquiry.cause(hit)
    lines = [Line(f"{quoted(request)} reused {hit:,} of {count(length, 'token')}: {cause.text}", index)]
    lines += [cite(log, index, admission, told), *cause.lines]
    if admissions.cut and cause.kind != "complete":
        lines.append(Line("earlier steps were cut, so requests and evictions in them were not considered"))
    for number, event in admissions.events[-2::-1]:
        told = (
            "it had been admitted before" if event.rank == rivals.rank else f"rank {event.rank} admits it too"
        )
        lines.append(cite(log, number, event, f"{told}; ask with at={number} about that"))
    return Miss(lines, cause.kind, hit, length, cause.other, cause.field)


def _hit(admission: Event, rivals: Rivals) -> tuple[int, str]:
    if isinstance(admission, Write):
        return (
            admission.start,
            f"its first write starts at position {admission.start} (the log has no lookup)",
        )
    assert isinstance(admission, Lookup)
    hit = sum(admission.hits.values())
    if not admission.hits:
        ends = [rivals.nodes[name].end for name in admission.nodes if name in rivals.nodes]
        hit = max(ends, default=0) + admission.partial_tokens
    found = listing(
        f"{count(tokens, 'token')} in {pool}" for pool, tokens in admission.hits.items() if tokens
    )
    return hit, f"its lookup finds {found or (count(hit, 'token') if hit else 'nothing')}"


class _Inquiry:
    def __init__(self, log: EventLog, index: int, rivals: Rivals, texts: Texts, known: _Admissions) -> None:
        self.log, self.index, self.rivals, self.texts, self.known = log, index, rivals, texts, known
        self.earlier = [rival for rival in rivals.requests.values() if rival.earlier]
        self.prefetch = known.prefetches.get(rivals.rank)

    def cause(self, hit: int) -> Cause:
        if hit >= self.rivals.reusable:
            why = ", since the last token must be computed" * (hit < len(self.rivals.tokens))
            return Cause("complete", f"that is all that can be reused{why}")
        return self._with_prefetch(hit, self._in_cache(hit))

    def _in_cache(self, hit: int) -> Cause:
        present = [node for node in self.rivals.covering(hit) if node.pools]
        if not present:
            return self._missing(hit)
        node = max(present, key=lambda node: (node.matched, not self.rivals.lost_layers(node)))
        return self._evicted(hit, node) if self.rivals.lost_layers(node) else self._passed_over(hit, node)

    def _with_prefetch(self, hit: int, cached: Cause) -> Cause:
        """Adds why storage did not supply position `hit`, given why the cache did not."""
        if self.prefetch is None or cached.kind == "complete":
            return cached
        index, note = self.prefetch
        if note.value.get("length") not in (hit, hit - hit % self.known.block_size):
            return cached  # the cache changed between the prefetch and the lookup
        end = note.value.get("end")
        text = f"its prefetch from storage ended at position {note.value['length']} ({end})"
        line = self._cite(index, text)
        # With no request before it, a hit came from storage, and so storage is what ended it.
        if end in ("complete", "missing") and not (cached.kind == "first" and hit):
            return cached._replace(lines=(*cached.lines, line))
        if end == "complete":
            return Cause(
                "complete", "storage gives whole blocks, and the last token must be computed", (line,)
            )
        return Cause("not-fetched", text, (line, Line(f"nor was it cached: {cached.text}"), *cached.lines))

    def _missing(self, hit: int) -> Cause:
        if nodes := [node for node in self.rivals.covering(hit) if not node.pools]:
            node = max(nodes, key=lambda node: (node.matched, max(node.evictions.values())))
            return self._evicted(hit, node)
        if sharing := [rival for rival in self.earlier if rival.shared > hit]:
            return self._absent(hit, max(sharing, key=lambda rival: (rival.computed > hit, rival.shared)))
        return self.parting(hit)

    def parting(self, position: int) -> Cause:
        """Why no earlier request's KV would serve at `position`."""
        others = [rival for rival in self.earlier if rival.name != self.rivals.request.request]
        if not others:
            return Cause("first", "no other request came before it")
        rival = max(others, key=lambda rival: (rival.common, rival.shared, rival.token is not None))
        name = quoted(rival.name)
        line = self._cite(
            rival.declared, f"{name} is submitted; they have {count(rival.common, 'token')} in common"
        )
        if rival.split and rival.split.position <= position < rival.common:
            return Cause("identity", rival.split.describe(name), (line,), rival.name, rival.split.field)
        if rival.token is None or rival.common >= len(self.rivals.tokens):
            text = f"the closest earlier request, {name}, had only {count(rival.length, 'token')}"
        else:
            ours, theirs = self.texts.token(self.rivals.tokens[rival.common]), self.texts.token(rival.token)
            text = (
                f"position {rival.common} is {ours} here and {theirs} in {name}, the closest earlier request"
            )
        return Cause("tokens", text, (line,), rival.name)

    def _whole_blocks(self, position: int, span: str) -> Cause:
        if position >= self.rivals.reusable:
            return Cause("complete", f"the last token must be computed, and {span} was not reused in part")
        return _in_part(self.parting(position), span)

    def _passed_over(self, hit: int, node: Node) -> Cause:
        if node.matched < node.end and any(rival.shared > node.matched for rival in self.earlier):
            # Only part of it fits. The block that would have fitted whole is the one to explain.
            return _in_part(self._missing(node.matched), f"the cached block of {self._span(node)}")
        if node.matched < node.end or node.end == len(self.rivals.tokens):
            return self._whole_blocks(node.matched, f"the cached block of {self._span(node)}")
        lines = tuple(self._cite(index, f"that KV is stored in {pool}") for pool, index in node.pools.items())
        text = f"position {hit} was cached in {listing(node.pools)}, but the lookup did not take it"
        return Cause("unused", text, lines, node.request)

    def _evicted(self, hit: int, node: Node) -> Cause:
        """The node has lost the last copy of all its layers, or of some."""
        lost = self.rivals.lost_layers(node)
        blamed = [
            i for pool, i in node.evictions.items() if not node.pools or lost & self.rivals.layers[pool]
        ]
        evictions = [(index, self.log[index]) for index in sorted(blamed)]
        lines = tuple(
            cite(self.log, index, event, f"that KV is evicted from {event.pool}{_purpose(event)}")
            for index, event in evictions
            if isinstance(event, Evict)
        )
        index, final = evictions[-1]
        assert isinstance(final, Evict)
        whose = f" of {quoted(node.request)}" if node.request is not None else ""
        fate = f"had lost {numbered('layer', sorted(lost))}" if node.pools else "had left the cache"
        text = f"{self._span(node)}{whose} {fate}, evicted from {final.pool} at {when(index, final)}"
        if node.pools:
            lines += (Line(f"the other layers were still cached in {listing(node.pools)}"),)
        return Cause("evicted", text + _purpose(final), (*lines, *self._ceiling(hit)), node.request)

    def _absent(self, hit: int, rival: Rival) -> Cause:
        """An earlier request had the same prefix, and no node holds its KV."""
        name = quoted(rival.name)
        if self.prefetch and rival.computed > hit and self.rivals.rank not in rival.ranks:
            where = numbered("rank", sorted(rival.ranks))
            text = (
                f"{name} computed position {hit} on {where}, and it had not reached rank {self.rivals.rank}"
            )
            return Cause("not-fetched", text, other=rival.name)
        agree = f"{name} has the same first {count(rival.shared, 'token')}"
        if rival.name == self.rivals.request.request:
            agree = f"it had computed {count(rival.computed, 'position')} when it was preempted"
            if rival.computed <= hit:
                return Cause("not-computed", agree, other=rival.name)
        if rival.computed <= hit:
            text = f"{agree}, but {'never' if rival.finished else 'had not yet'} computed position {hit}"
            return Cause("not-computed", text, self._stored_later(hit), rival.name)
        if self.known.has_tree:
            later = self._stored_later(hit)
            text = f"{agree}, but position {hit} {'had not yet been' if later else 'was never'} stored"
            return Cause("not-stored", text, later, rival.name)
        size = self.known.block_size
        usable = min(rival.shared, self.rivals.reusable)
        if hit % size == 0 and usable < hit + size:
            return self._whole_blocks(usable, f"the block of {positions(hit, size)}")
        line = Line("without `store` and `evict` lines, the log cannot say if it was cached, or evicted")
        return Cause("unknown", f"{agree} and had computed position {hit}", (line,), rival.name)

    def _stored_later(self, hit: int) -> tuple[Line, ...]:
        """Runs the comparison on past the lookup, so call it last."""
        later = enumerate(self.log.between(self.index, len(self.log)), self.index)
        for index, event in self.log.timed(later):
            self.rivals.apply(index, event)
            if isinstance(event, Store) and event.request != self.rivals.request.request:
                node = self.rivals.nodes.get(event.node)
                if node and node.start <= hit < node.matched:
                    return (
                        cite(self.log, index, event, f"that KV is stored in {event.pool}, after the lookup"),
                    )
        return ()

    def _ceiling(self, hit: int) -> tuple[Line, ...]:
        best = min(max((rival.shared for rival in self.earlier), default=0), self.rivals.reusable)
        return (
            (Line(f"with nothing evicted, up to {count(best, 'token')} could have hit"),)
            if best > hit
            else ()
        )

    def _span(self, node: Node) -> str:
        return positions(node.start, node.end - node.start)

    def _cite(self, index: int, text: str) -> Line:
        return cite(self.log, index, self.log[index], text)


def _in_part(cause: Cause, span: str) -> Cause:
    return cause._replace(
        lines=(*cause.lines, Line(f"{span} matches only in part, and was not reused in part"))
    )


def _purpose(evict: Evict) -> str:
    reason = " because its parent had left the tree" if evict.reason == "orphan" else ""
    return reason + (f" to make room for {quoted(evict.by)}" if evict.by is not None else "")

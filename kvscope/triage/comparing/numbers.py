"""One request in two runs: where its tokens, its bytes and its logits first differ, and by how much."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from kvscope.analysis.words import count, quoted
from kvscope.log import events as ev
from kvscope.triage.comparing.decisions import size
from kvscope.triage.comparing.differences import Difference, Error, Place
from kvscope.triage.comparing.matching import Pair
from kvscope.triage.comparing.runs import Part, Pass, Request, Run, Seen


class Sight(NamedTuple):
    within: Pass
    seen: Seen

    def digest(self, position: int) -> ev.Name:
        return self.seen.digests[position - self.seen.start]


class Mismatch(NamedTuple):
    position: int
    a: Sight
    b: Sight


class Twins:
    """KV and logits are compared only up to `shared`: beyond it, the two were given different tokens."""

    def __init__(self, a: Run, b: Run, pair: Pair) -> None:
        self.runs, self.pair = (a, b), pair
        ours, theirs = (request.tokens for request in pair)
        self.name = pair[0].name
        self.shared = len(ours) if ours == theirs else sum(takewhile(bool, map(eq, ours, theirs)))
        self.forks = self.shared < min(len(ours), len(theirs))
        self.digests = 0
        """How many were compared."""
        self.mismatch = self._first_mismatch()
        # Each source chooses which logits it samples.
        self.logits = self._logit_error() if a.config.source == b.config.source else None

    @property
    def differ(self) -> bool:
        return bool(self.forks or self.mismatch or (self.logits and self.logits.size))

    @property
    def behind(self) -> list[tuple[Run, Request]]:
        """The side whose reply is only the start of the other's, if there is one."""
        longest = 0 if self.forks else max(len(request.tokens) for request in self.pair)
        return [side for side in zip(self.runs, self.pair, strict=True) if len(side[1].tokens) < longest]

    @property
    def margin(self) -> float | None:
        """At the first token that differs: the wider lead of the best logit, relative to the logits' size."""
        samples = [request.logits.get(self.shared, []) for request in self.pair]
        if not self.forks or min(map(len, samples)) < 2:
            return None
        return max((logits[0] - logits[1]) / (max(map(abs, logits)) or 1) for logits in samples)

    def tokens(self) -> Difference | None:
        if not self.forks:
            return None
        position, places = self.shared, []
        for run, request in zip(self.runs, self.pair, strict=True):
            token, logits = request.tokens[position], request.logits.get(position, [])
            text = f"says {quoted(run.vocab[token]) if token in run.vocab else f'token {token}'}"
            if len(logits) > 1:
                text += f"; its two best logits are {logits[0]:.4g} and {logits[1]:.4g}"
            places.append(Place.of(run, request.appends.get(position, request.index), text))
        number = position - len(self.pair[0].event.tokens) + 1
        message = f"token {number} of the reply to {quoted(self.name)} differs"
        return Difference("token", message, places[0], places[1], self.name, position)

    def bytes(self) -> Difference | None:
        if self.mismatch is None:
            return None
        position, places = self.mismatch.position, []
        for run, sight in zip(self.runs, self.mismatch[1:], strict=True):
            does = f"writes it in a batch of {size(sight.within.batch)}" if sight.seen.written else "reads it"
            places.append(Place.of(run, sight.seen.index, f"{does}; digest {sight.digest(position)}"))
        message = f"the KV of {quoted(self.name)} differs at position {position}"
        return Difference("digest", message, places[0], places[1], self.name, position)

    def unexplained(self, alike_until: tuple[float, float]) -> str | None:
        """A result that differs, although both runs computed it from equal inputs, in batches of one shape.

        Inputs are equal if digests say so, or if the runs have done the same all along, as they have before
        the events `alike_until`.
        """
        stop, digested = 0, True
        for one, other in zip(*(request.passes for request in self.pair), strict=False):
            shapes = [(p.start, p.stop, p.row, p.batch.shape) for p in (one, other)]
            reads, writes = ([_digests(p, written) for p in (one, other)] for written in (False, True))
            if shapes[0] != shapes[1] or one.stop > self.shared or reads[0] != reads[1]:
                return None
            comparable = bool(writes[0]) and writes[0].keys() == writes[1].keys()
            digested = digested and comparable and (one.start == stop or bool(reads[0]))
            if not digested and (one.index >= alike_until[0] or other.index >= alike_until[1]):
                return None
            stop = one.stop
            logits = [request.logits.get(stop) for request in self.pair]
            if comparable and writes[0] != writes[1]:
                what = "KV"
            elif all(logits) and logits[0] != logits[1]:
                what = "logits"
            else:
                continue
            return (
                f"{quoted(self.name)} gets other {what} for {count(stop - one.start, 'token')} from position "
                f"{one.start}, although both runs had done the same for it, in batches of the same shape"
            )
        return None

    def _first_mismatch(self) -> Mismatch | None:
        series = [[(p.stop, s.part, s.start, s.digests) for p in r.passes for s in p.seen] for r in self.pair]
        if series[0] == series[1]:
            self.digests = sum(len(digests) for *_, digests in series[0])
            return None
        found = []
        for latest in (False, True):  # a position's bytes can change, as when it is computed again
            ours, theirs = (self._sights(request, latest) for request in self.pair)
            self.digests = 0
            for part in ours.keys() & theirs.keys():
                a, b = ours[part], theirs[part]
                common = sorted(a.keys() & b.keys())
                self.digests += len(common)
                position = next((p for p in common if a[p].digest(p) != b[p].digest(p)), None)
                if position is not None:
                    found.append(Mismatch(position, a[position], b[position]))
        return min(found, key=lambda m: (m.a.seen.index + m.b.seen.index, m.position), default=None)

    def _sights(self, request: Request, latest: bool) -> dict[Part, dict[int, Sight]]:
        sights: dict[Part, dict[int, Sight]] = {}
        every = [Sight(one, seen) for one in request.passes for seen in one.seen]
        for sight in every if latest else reversed(every):
            one, seen = sight
            stop = min(seen.start + len(seen.digests), one.stop, self.shared)
            sights.setdefault(seen.part, {}).update(dict.fromkeys(range(seen.start, stop), sight))
        return sights

    def _logit_error(self) -> Error | None:
        ours, theirs = (request.logits for request in self.pair)
        common = [p for p in ours if p <= self.shared and len(ours[p]) == len(theirs.get(p, ()))]
        if not common:
            return None
        errors = {p: _distance(ours[p], theirs[p]) for p in common}
        worst = max(errors, key=errors.__getitem__)
        return Error(errors[worst], len(common), self.name, worst)


def _distance(ours: list[float], theirs: list[float]) -> float:
    if ours == theirs:
        return 0.0
    return max(abs(x - y) for x, y in zip(ours, theirs, strict=True)) / max(map(abs, ours + theirs))


def _digests(one: Pass, written: bool) -> dict[tuple[Part, int], list[ev.Name]]:
    """What a pass wrote, or else what it read of earlier positions."""
    stop = one.stop if written else one.start
    wanted = (seen for seen in one.seen if seen.written == written and seen.start < stop)
    return {(seen.part, seen.start): seen.digests[: stop - seen.start] for seen in wanted}


def owners(run: Run, digests: set[ev.Name]) -> Iterator[tuple[ev.Name, Request, int]]:
    """Each request and position for which a run wrote one of these digests."""
    for request in run.requests.values():
        for one in request.passes:
            for seen in one.seen:
                if seen.written and not digests.isdisjoint(seen.digests):
                    stop = min(one.stop, len(request.tokens))
                    for position, digest in zip(range(seen.start, stop), seen.digests, strict=False):
                        if digest in digests:
                            yield digest, request, position

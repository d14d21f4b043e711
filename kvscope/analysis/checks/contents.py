"""Whether a slot holds what it should: `foreign-read`, `unwritten-read`, and changes to shared blocks."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from kvscope.analysis.checks.causes import Cause, Ledger, Roles
from kvscope.analysis.checks.labels import UNKNOWN, Chain, Future, Label, Moved, Pending, differ, settle
from kvscope.analysis.checks.phrases import content, held, holders
from kvscope.analysis.checks.rereads import Misread
from kvscope.analysis.checks.shadows import Block, Fact, PoolShadow, Shadow
from kvscope.analysis.checks.sites import who
from kvscope.analysis.identities import differing_fields
from kvscope.analysis.words import listing, numbered, positions
from kvscope.log.findings import Finding

_VERDICT_BYTES = 1024


def lineage(fact: Fact) -> list[tuple[str, int]]:
    """The write behind a content, and the copies that brought it, as a finding's sites."""
    return [("write", fact.origin.index), *(("copy", index) for index in fact.copies)]


class Slots:
    """Neighbouring slots as an access met them. A verdict that awaits a token comes after they change."""

    def __init__(
        self, index: int, chain: Chain, block: Block, shadow: Shadow, offsets: list[int], shift: int
    ) -> None:
        self.index, self.chain, self.block, self.offsets = index, chain, block, offsets
        self.label, self.fact = shadow.labels[offsets[0]], shadow.facts[offsets[0]]
        self.shift, self.position = shift, offsets[0] + shift
        self.context = block.context()

    def finding(self, message: str, details: list[str]) -> Finding:
        pool, number = self.block.pool, self.block.number
        return Finding(
            message=message,
            pool=pool.name,
            block=number,
            slot=number * pool.size + self.offsets[0],
            request=self.chain.name,
            position=self.position,
            details=details,
        )

    def reading(self) -> str:
        wanted = numbered("position", (offset + self.shift for offset in self.offsets))
        return f"{who(self.chain.name)} reads {wanted} from {self.block}"

    def found(self, fact: Fact) -> str:
        return content(fact.origin.chain, (offset + fact.shift for offset in self.offsets))


class Contents:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.undecided: dict[Slots, Label | None] = {}
        """Verdicts that await a token. A read's has the label that it wants."""
        self.unchecked: dict[tuple[int, Chain, int], int] = {}
        """How many slots of unknown origin were read, by rank, request and their block's first position."""
        self.latest: list[Misread] = []
        """What has been filed since a caller last emptied this."""
        self._misreads: dict[Hashable, Cause] = {}

    def again(self, index: int, misreads: Iterable[Misread]) -> None:
        """A read meets wrong content that it has met before, from the same line."""
        for cause, sources, hit in misreads:
            self.ledger.repeat(cause, sources, index)
            if hit:
                self._misreads[index, hit] = cause

    def read(
        self,
        index: int,
        chain: Chain,
        block: Block,
        shadow: Shadow,
        low: int,
        start: int,
        wanted: Sequence[Label],
    ) -> list[int]:
        """Judge slot by slot, once the quick comparison has failed. Returns the offsets that did not pass."""
        labels, shift = shadow.labels, start - low
        failed: list[int] = []
        wrong: dict[Hashable, list[int]] = {}  # offsets that one sentence can describe
        blamable, unknown = block.blames or chain.lost, 0
        for offset, label in enumerate(wanted, low):
            if labels[offset] == label:
                continue
            if labels[offset] is UNKNOWN:
                unknown += 1
                continue
            fact = shadow.facts[offset]
            if fact is None or (type(label) is int and type(labels[offset]) is int):
                verdict: bool | Future = True
            else:
                labels[offset] = settle(labels[offset])
                verdict = _differs(labels[offset], fact, offset, label, chain, shift)
            if verdict is False:
                continue
            failed.append(offset)
            if verdict is True:
                source, cause = fact and (fact.origin.chain, fact.shift, fact.copies), None
                if blamable or (fact and fact.origin.suspects):
                    cause = _blamed(chain, block, fact, offset, shift)
                wrong.setdefault((source, cause), []).append(offset)
            else:
                slots = self._defer(Slots(index, chain, block, shadow, [offset], shift), label)
                self._when_differs(slots, label, partial(self._foreign, slots))
        if unknown:
            key = block.pool.event.rank, chain, shift
            self.unchecked[key] = max(unknown, self.unchecked.get(key, 0))
        for offsets in wrong.values():
            slots = Slots(index, chain, block, shadow, offsets, shift)
            if slots.fact is None:
                self._unwritten(slots, shadow)
            else:
                self._foreign(slots)
        return failed

    def nowhere(self, index: int, chain: Chain, pool: PoolShadow, slot: int, start: int, length: int) -> None:
        """A request reads slot -1 or the sink."""

        def word() -> Finding:
            block = None if slot == -1 else slot // pool.size
            place = "slot -1" if block is None else f"the sink, {pool.name} block {block}"
            message = f"{who(chain.name)} reads {positions(start, length)} from {place}"
            details = ["That is where padding goes: it holds no request's KV."]
            return Finding(
                message=message,
                pool=pool.name,
                block=block,
                slot=slot,
                request=chain.name,
                position=start,
                details=details,
            )

        under = chain.lost.get(start)
        self.ledger.file("unwritten-read", [("read", index)], word, flavour="padding", under=under)

    def shared_write(
        self, fresh: Fact, chain: Chain, block: Block, shadow: Shadow, low: int, labels: Sequence[Label]
    ) -> None:
        """A request writes to a block that another holds too. It may fill it, or write the same again."""
        for offset, label in enumerate(labels, low):
            if shadow.facts[offset] is not None and shadow.labels[offset] != label:
                slots = Slots(fresh.origin.index, chain, block, shadow, [offset], fresh.shift)
                self._defer(slots, None)
                self._when_differs(slots, label, partial(self._changed, slots, fresh, holders(block)))

    def end(self, drained: Callable[[int], bool]) -> None:
        """No token will come now. A read past its request's last one must not have found some token's KV."""
        for slots, wanted in list(self.undecided.items()):
            beyond = wanted and isinstance(settle(wanted), Pending) and isinstance(settle(slots.label), int)
            if beyond and drained(slots.index):
                del self.undecided[slots]
                self._foreign(
                    slots, ("beyond", f"The reader never had a token at position {slots.position}.")
                )

    def _defer(self, slots: Slots, wanted: Label | None) -> Slots:
        self.ledger.budget.keep(_VERDICT_BYTES, "the verdicts that await a token")
        self.undecided[slots] = wanted
        return slots

    def _when_differs(self, slots: Slots, label: Label, file: Callable[[], None]) -> None:
        if slots not in self.undecided:
            return
        assert slots.fact is not None
        verdict = _differs(slots.label, slots.fact, slots.offsets[0], label, slots.chain, slots.shift)
        if isinstance(verdict, Future):
            verdict.waiting.append(partial(self._when_differs, slots, label, file))
            return
        del self.undecided[slots]
        if verdict:
            file()

    def _changed(self, slots: Slots, fresh: Fact, sharers: str) -> None:
        def word() -> Finding:
            assert slots.fact is not None
            details = [
                f"The block is held by {sharers}. The first slot changed held {slots.found(slots.fact)}.",
                "A shared block must be copied before it is changed.",
            ]
            return slots.finding(
                f"{who(slots.chain.name)} changes {slots.block}, which another request holds too", details
            )

        under = slots.block.blamed("stray-write")
        roles = [("write", slots.index)]
        cause = self.ledger.file(
            "stray-write", roles, word, context=slots.context, flavour="shared", under=under
        )
        fresh.origin.suspect(slots.position, "foreign-read", cause)

    def _unwritten(self, slots: Slots, shadow: Shadow) -> None:
        def word() -> Finding:
            message = f"{slots.reading()}, where nothing was written"
            details = _parts(slots.block, shadow)
            writes = [row[slots.offsets[0]] for row in shadow.writes.values()]
            if (last := max(writes, default=-1)) > slots.block.taken:
                details.append(f"The copy at event {last} filled it from a slot that was itself unwritten.")
            elif stale := held(shadow.former, slots.offsets):
                details.append(f"Its bytes are left from before the alloc: {stale}.")
            return slots.finding(message, details)

        self._misread("unwritten-read", slots, [], slots.context, word, None)

    def _foreign(self, slots: Slots, difference: tuple[str, str] | None = None) -> None:
        fact = slots.fact
        assert fact is not None
        flavour, why = difference or _difference(slots, fact)

        def word() -> Finding:
            head = f"head {slots.label.head} of " if isinstance(slots.label, Moved) else ""
            own = fact.origin.chain is slots.chain and flavour in ("stale", "beyond")
            found = f"{head}{'the rolled-back ' if own else ''}{slots.found(fact)}"
            return slots.finding(f"{slots.reading()}, which holds {found}", [why])

        *earlier, last = lineage(fact)
        self._misread("foreign-read", slots, [last], earlier, word, flavour)

    def _misread(
        self,
        kind: str,
        slots: Slots,
        roles: Roles,
        context: Roles,
        word: Callable[[], Finding],
        flavour: str | None,
    ) -> None:
        fact, chain, offset = slots.fact, slots.chain, slots.offsets[0]
        # A request meets the same wrong content again at each step, and perhaps from several lines.
        same: list[Hashable] = [
            (chain, slots.block, offset, fact.origin.index if fact else tuple(slots.context))
        ]
        hit = (fact.origin.chain, flavour) if fact and fact.origin.chain is not chain else None
        if hit:  # one false hit, however its blocks were filled
            same.append((slots.index, hit))
        under = _blamed(chain, slots.block, fact, offset, slots.shift)
        under = under or next(filter(None, map(self._misreads.get, same)), None)
        roles = [*roles, ("read", slots.index)]
        cause = self.ledger.file(kind, roles, word, context=context, flavour=flavour, under=under)
        self._misreads.update(dict.fromkeys(same, cause))
        self.latest.append((cause, self.ledger.sources, hit))


def _blamed(chain: Chain, block: Block, fact: Fact | None, offset: int, shift: int) -> Cause | None:
    """The earlier cause that explains a misread: by the content, the block, or a write gone astray."""
    return (
        (fact and fact.origin.blamed(offset + fact.shift, "foreign-read"))
        or block.blamed("foreign-read" if fact else "unwritten-read", offset)
        or chain.lost.get(offset + shift)
    )


def _differs(found: Label, fact: Fact, offset: int, label: Label, chain: Chain, shift: int) -> bool | Future:
    writer = fact.origin.chain
    if writer is None or fact.shift != shift or isinstance(found, Moved):
        return True
    return differ(offset + shift, (found, writer), (label, chain))


def _parts(block: Block, shadow: Shadow) -> list[str]:
    if len(block.shadows) == 1:
        return []
    part = next(part for part, own in zip(block.partition.parts, block.shadows, strict=True) if own is shadow)
    return [
        f"First seen in {numbered('layer', sorted(part.layers))}, {numbered('head', sorted(part.heads))}."
    ]


def _difference(slots: Slots, fact: Fact) -> tuple[str, str]:
    """How the content differs: a name that keeps unlike causes apart, and a sentence."""
    reader, writer, position = slots.chain, fact.origin.chain, slots.position
    if writer is None:
        return "padding", "A padding row was written there."
    if isinstance(slots.label, Moved):
        return "head", f"A copy put head {slots.label.head} in another head's place."
    if shift := slots.offsets[0] + fact.shift - position:
        if writer is reader:
            return "shifted", f"The content is the request's own, but its position is off by {shift:+}."
        return "other", "The content is another request's, and of another position."
    if writer is reader:
        return "stale", "It was written for tokens that have since been rolled back."
    if fields := differing_fields(reader.identity, writer.identity):
        # Never their values: a salt is a secret, and reports go to CI logs.
        sentence = f"Their identities differ in {listing(fields)}."
        if fields == ["adapter_id"] and "adapter_path" in reader.identity:
            sentence += " One path was loaded under two ids: this is harmless if its files did not change."
        return f"identity {fields}", sentence
    known = min(position + 2, len(reader.labels), len(writer.labels))
    first = bisect_left(range(known), True, key=lambda n: reader.labels[n] != writer.labels[n]) - 1
    if first == known - 1:
        return "stale", "It was written for tokens that differ from the reader's."
    if reader.spans.get(first) != writer.spans.get(first):
        return "span", f"Their spans at position {first} differ."
    return "other", f"Their tokens first differ at position {first}."

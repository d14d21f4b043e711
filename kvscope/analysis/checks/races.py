"""`race`: two unordered accesses to one slot, layer and head, of which one or both write."""

from collections.abc import Hashable
from functools import partial

from kvscope.analysis.checks.causes import Cause, Ledger
from kvscope.analysis.checks.phrases import held
from kvscope.analysis.checks.shadows import Block, PoolShadow, Shadow, Stamps, suspect
from kvscope.analysis.checks.sites import actor
from kvscope.analysis.ordering import Clock, Ordering, lane_of
from kvscope.analysis.words import quoted
from kvscope.log.events import Access, Checked, Copy, Record, Sync, Wait
from kvscope.log.findings import Finding


def stamp(stamps: Stamps, lane: str, index: int, low: int, high: int, pool: PoolShadow) -> None:
    row = stamps.get(lane)
    if row is None:
        if stamps:  # a shadow's price covers its first
            pool.budget.keep(128 + 8 * pool.size, "blocks that so many streams use")
        row = stamps[lane] = [-1] * (pool.size + 1)
    if index >= row[-1]:
        row[low:high] = [index] * (high - low)
        row[-1] = index
    else:  # a run's stamp comes late
        row[low:high] = [index if index > old else old for old in row[low:high]]


class Races:
    """Keeps each lane's latest read and write of a slot. If those are ordered, all before them are."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.ordering = Ordering()
        self.lane = ""
        """The lane of the access being checked."""
        self.streams: set[str] = set()
        self.ordered: dict[int, list[str]] = {}
        """After a cut, by rank: the only streams that cannot race with an access that was dropped."""
        self.blind = False
        """Whether another stream has been used since."""
        self._clock: Clock = {}
        self._issuer: tuple[str | None, int] | None = None
        self._at: str | None = None
        self._copying = False
        self._causes: dict[Hashable, Cause] = {}
        self._records: dict[str, tuple[int, str]] = {}  # by lane
        # By the lane waited for (None if the event had no record), then by the lane that waited.
        self._waits: dict[str | None, dict[str, tuple[int, int, Wait | Sync]]] = {}

    def order(self, index: int, event: Record | Wait | Sync) -> None:
        self._issuer = None
        if isinstance(event, Record):
            self._records[lane_of(event.stream, event.rank)] = (index, event.event)
        elif event.event is not None:
            mark = self.ordering.marks.get(event.event)
            waiter = lane_of(event.stream if isinstance(event, Wait) else None, event.rank)
            waits = self._waits.setdefault(mark.lane if mark else None, {})
            waits[waiter] = (index, mark.index if mark else -1, event)
        self.ordering.apply(index, event)
        if self.ordering.unpaid:
            self.ordering.pay(self.ledger.budget)

    def issue(self, index: int, event: Access | Copy) -> None:
        """Begin an access."""
        issuer, self._at = (event.stream, event.rank), event.at
        self._copying = type(event) is Copy
        if issuer == self._issuer:  # nothing has come between, so only the lane's own entry moves
            self._clock[self.lane] = index
            return
        self._issuer = issuer
        self.lane = lane_of(*issuer)
        self._clock = self.ordering.issue(index, *issuer)
        if self.ordering.unpaid:
            self.ordering.pay(self.ledger.budget)
        if event.stream is not None:
            self.streams.add(event.stream)
        if event.rank in self.ordered and event.stream not in self.ordered[event.rank]:
            self.blind = True

    def resume(self, event: Checked) -> None:
        self._issuer = None
        if event.ordered is not None:
            self.ordered |= dict.fromkeys(event.ranks, event.ordered)

    def read(self, index: int, block: Block, shadow: Shadow, low: int, high: int) -> Cause | None:
        cause, clock = None, self._clock
        for lane, row in shadow.writes.items():
            if row[-1] > clock.get(lane, -1):
                cause = self._compare(index, "read", "write", lane, row, block, shadow, low, high) or cause
        stamp(shadow.reads, self.lane, index, low, high, block.pool)
        return cause

    def write(self, index: int, block: Block, shadow: Shadow, low: int, high: int) -> Cause | None:
        """Call before the content changes."""
        cause, clock = None, self._clock
        for lane, row in shadow.writes.items():
            if row[-1] > clock.get(lane, -1):
                cause = self._compare(index, "write", "write", lane, row, block, shadow, low, high) or cause
        for lane, row in shadow.reads.items():
            if row[-1] > clock.get(lane, -1):
                cause = self._compare(index, "write", "read", lane, row, block, shadow, low, high) or cause
        stamp(shadow.writes, self.lane, index, low, high, block.pool)
        return cause

    def _compare(
        self,
        index: int,
        role: str,
        earlier_role: str,
        lane: str,
        row: list[int],
        block: Block,
        shadow: Shadow,
        low: int,
        high: int,
    ) -> Cause | None:
        cause, known = None, self._clock.get(lane, -1)
        for earlier in dict.fromkeys(row[low:high]):
            if earlier <= known:
                continue
            roles = [(earlier_role, earlier), (role, index)]
            offsets = [offset for offset in range(low, high) if row[offset] == earlier]
            # One wait mends all races of an access with one lane, and those of a line whatever it is copying.
            waits: list[Hashable] = [(earlier, self.lane), (index, lane)]
            if self._at:
                waits.append(
                    (self.ledger.sites.source(earlier), earlier_role, block.pool, self.lane, self._at)
                )
            cause = self.ledger.file(
                "race",
                roles,
                partial(self._word, roles, lane, block, shadow, offsets),
                context=block.context(),
                flavour=(earlier_role, role),
                under=next(filter(None, map(self._causes.get, waits)), None),
            )
            for wait in waits:
                self._causes.setdefault(wait, cause)
            if role == "read" and not self._copying:
                continue  # attention that comes too early spoils nothing for later reads
            facts = shadow.facts if earlier > block.taken else shadow.former or shadow.facts
            suspect(facts[offsets[0] : offsets[-1] + 1], offsets[0], "corrupt-bytes", cause)
        return cause

    def _word(
        self, roles: list[tuple[str, int]], lane: str, block: Block, shadow: Shadow, offsets: list[int]
    ) -> Finding:
        (earlier_role, earlier), (role, index) = roles
        first, second = self.ledger.sites.log[earlier], self.ledger.sites.log[index]
        assert isinstance(first, Access | Copy)
        assert isinstance(second, Access | Copy)
        one, other = (actor(side.stream, side.rank, first.rank != second.rank) for side in (first, second))
        what = first.op
        reason = first.reason if isinstance(first, Copy) else None
        rival = f"the {f'{reason} ' if reason else ''}{what}{'' if reason == one else f' on {one}'}"
        same_life = earlier > block.taken
        details = []
        if earlier_role == "read":
            message = f"{other} may overwrite {block} before {rival} has read it"
            if content := held(shadow.facts if same_life else shadow.former, offsets):
                details.append(f"That {what} is meant to find {content}, and may get the new bytes instead.")
        elif role == "read":
            message = f"{other} may read {block} before {rival} lands"
            if same_life and (content := held(shadow.former, offsets)):
                details.append(f"Until the {what} lands, block {block.number} holds {content}.")
        else:
            message = f"{other} may write {block} before {rival} lands, and be overwritten by it"
        if not same_life:
            details.append(f"The block was freed and taken again while that {what} could still be in flight.")
        verb = "sync with" if second.stream is None else "wait for"
        details.append(f"Missing: {other} must {verb} an event recorded on {one} after that {what}.")
        details += self._near_misses(earlier, lane, other, what)
        fact = shadow.facts[offsets[0]]
        return Finding(
            message=message,
            pool=block.pool.name,
            block=block.number,
            slot=block.number * block.pool.size + offsets[0],
            request=second.request or first.request,
            position=offsets[0] + fact.shift if fact and fact.origin.chain else None,
            details=details,
        )

    def _near_misses(self, earlier: int, lane: str, other: str, what: str) -> list[str]:
        """The waits that look as if they should have ordered the pair."""
        sentences = []
        for source in lane, None:
            for waiter, (index, record, event) in self._waits.get(source, {}).items():
                if index < earlier:
                    continue
                wait = f"{event.op} for event {quoted(event.event)}{f' ({event.at})' if event.at else ''}"
                if waiter == self.lane:
                    why = f"it was recorded before that {what}" if source else "it had not been recorded yet"
                    sentences.append(f"The {wait} comes to nothing: {why}.")
                elif record > earlier:
                    place = actor(event.stream if isinstance(event, Wait) else None, event.rank)
                    sentences.append(f"There is a {wait}, but on {place}, not on {other}.")
        record, name = self._records.get(lane, (-1, ""))
        if not sentences and record > earlier:
            sentences.append(
                f"Event {quoted(name)} was recorded there, but {other} does not wait for that record."
            )
        return sentences[:3]

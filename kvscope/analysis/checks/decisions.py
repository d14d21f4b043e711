"""`rank-divergence`: the ranks of a group must take the same decisions, in the same order."""

from collections.abc import Callable

from kvscope.analysis.checks.causes import Cause, Ledger, Roles
from kvscope.analysis.checks.drift import find_lead
from kvscope.analysis.identities import canonical
from kvscope.analysis.words import count, quoted
from kvscope.log.events import Cut, Decide, Group
from kvscope.log.findings import Finding


class Votes:
    def __init__(self) -> None:
        self.ranks: set[int] | None = None  # None: whoever decides
        self.taken: dict[int, int] = {}  # how many, by rank
        self.cut = 0  # how many were dropped before every rank's could be compared
        self.first: dict[int, tuple[int, int]] = {}  # of each decision, the earliest line and its hash
        self.cause: Cause | None = None  # once ranks have parted, their later differences say nothing new

    def counts(self) -> dict[int, int]:
        return {
            rank: self.taken.get(rank, 0) for rank in sorted(self.taken if self.ranks is None else self.ranks)
        }


class Decisions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.groups: dict[str, Votes] = {}
        self.decisions = self.outsiders = 0

    def group(self, index: int, event: Group) -> None:
        self._votes(event.group).ranks = set(event.ranks)

    def resume(self, event: Cut) -> None:
        for group, taken in event.decided.items():
            votes = self._votes(group)
            # Never lower, or a rank would be compared with itself.
            votes.taken[event.rank] = max(taken, votes.taken.get(event.rank, 0))
            votes.cut = max(votes.cut, taken)

    def decide(self, index: int, event: Decide) -> None:
        votes = self._votes(event.group)
        self.decisions += 1
        if votes.ranks is not None and event.rank not in votes.ranks:
            self.outsiders += 1
            return
        number = votes.taken.get(event.rank, 0)
        votes.taken[event.rank] = number + 1
        mine = hash((event.what, canonical(event.value)))
        earlier, theirs = votes.first.setdefault(number, (index, mine))
        if mine == theirs:
            return

        # Only the first difference is looked into, since that takes a pass over the log.
        lead = None if votes.cause else find_lead(self.ledger.sites, earlier, index)

        def word() -> Finding:
            other = self.ledger.sites.log[earlier]
            assert isinstance(other, Decide)
            ranks = f"ranks {other.rank} and {event.rank} of group {quoted(event.group)}"
            what = event.what if event.what == other.what else f"{other.what} against {event.what}"
            agreed = number - votes.cut
            details = [f"They agreed on the {count(agreed, 'decision')} before it."] * (
                agreed > 0 and not votes.cause
            )
            details += ["Earlier decisions were cut, so they may have parted sooner."] * (votes.cut > 0)
            details += lead.sentences if lead else []
            return Finding(message=f"{ranks} differ in decision {number + 1:,} ({what})", details=details)

        self._file(event.group, [("decide", earlier), ("decide", index)], word, lead.roles if lead else ())

    def end(self, index: int) -> None:
        for name, votes in self.groups.items():
            if len(set(votes.counts().values())) > 1:
                self._uneven(index, name, votes)

    def _uneven(self, index: int, name: str, votes: Votes) -> None:
        counts = votes.counts()
        least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        message = (
            f"in group {quoted(name)}, rank {most} took {count(counts[most], 'decision')} "
            f"and rank {least} took {counts[least]:,}"
        )
        lacked = [("decide", votes.first[counts[least]][0])] if counts[least] in votes.first else []
        details = [f"The first that rank {least} lacks {'is shown' if lacked else 'was cut'}."]
        self._file(name, [*lacked, ("end", index)], lambda: Finding(message=message, details=details))

    def _file(self, name: str, roles: Roles, word: Callable[[], Finding], context: Roles = ()) -> None:
        votes = self.groups[name]
        votes.cause = self.ledger.file(
            "rank-divergence", roles, word, context=context, flavour=name, under=votes.cause
        )

    def _votes(self, name: str) -> Votes:
        if name not in self.groups:
            self.groups[name] = Votes()
        return self.groups[name]

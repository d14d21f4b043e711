"""`rank-divergence`: the ranks of a group must take the same decisions, in the same order."""

from collections.abc import Callable
from hashlib import blake2s

from kvscope.analysis.checks.causes import Cause, Ledger, Roles
from kvscope.analysis.checks.drift import find_lead
from kvscope.analysis.identities import canonical
from kvscope.analysis.words import count, quoted
from kvscope.log.events import Cut, Decide, End, Group
from kvscope.log.findings import Finding


class Votes:
    def __init__(self) -> None:
        self.ranks: set[int] | None = None  # None: whoever decides
        self.taken: dict[int, int] = {}  # how many, by rank
        self.cut = 0  # how many were dropped before every rank's could be compared
        self.first: dict[int, tuple[int, int]] = {}  # of each decision, the earliest line and its hash
        self.history: dict[int, str | None] = {}  # by rank: a hash of all its decisions, unless a cut lost it
        self.histories: dict[int, tuple[int, str]] = {}  # by their number: the earliest line, and its history
        self.checked = False  # the ranks were compared before they were cut
        self.cause: Cause | None = None  # once ranks have parted, their later differences say nothing new

    @property
    def uncompared(self) -> bool:
        """Whether a cut dropped decisions that could not be held against the other ranks'."""
        if len(self.taken) < 2 or self.checked:
            return False
        return None in self.history.values() or min(self.taken.values()) < self.cut


class Decisions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.groups: dict[str, Votes] = {}
        self.decisions = self.outsiders = 0

    def group(self, index: int, event: Group) -> None:
        self._votes(event.group).ranks = set(event.ranks)

    def resume(self, index: int, event: Cut) -> None:
        for group, taken in event.decided.items():
            votes = self._votes(group)
            if taken > votes.taken.get(event.rank, 0):  # never lower, or a rank would be compared with itself
                votes.taken[event.rank], votes.history[event.rank] = taken, event.history.get(group)
                votes.cut = max(votes.cut, taken)
                self._compare_histories(index, group, event.rank)

    def decide(self, index: int, event: Decide) -> None:
        votes = self._votes(event.group)
        self.decisions += 1
        if votes.ranks is not None and event.rank not in votes.ranks:
            self.outsiders += 1
            return
        number, text = votes.taken.get(event.rank, 0), canonical([event.what, event.value])
        votes.taken[event.rank] = number + 1
        if (history := votes.history.get(event.rank, "")) is not None:
            votes.history[event.rank] = blake2s(f"{history}{text!a}".encode(), digest_size=8).hexdigest()
        earlier, theirs = votes.first.setdefault(number, (index, hash(text)))
        if hash(text) == theirs:
            self._compare_histories(index, event.group, event.rank)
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

    def end(self, index: int, event: End, recorded: Callable[[int], bool]) -> None:
        """Only a rank that has drained, and is in the log, can be known to lack a decision."""
        for name, votes in self.groups.items():
            ranks = sorted(filter(recorded, votes.taken if votes.ranks is None else votes.ranks))
            counts = {rank: votes.taken.get(rank, 0) for rank in ranks}
            if drained := [rank for rank in ranks if event.ranks is None or rank in event.ranks]:
                least, most = min(drained, key=counts.__getitem__), max(ranks, key=counts.__getitem__)
                if counts[least] < counts[most]:
                    self._uneven(index, name, counts, least, most)

    def _compare_histories(self, index: int, name: str, rank: int) -> None:
        votes = self.groups[name]
        if (history := votes.history[rank]) is None or votes.cause:
            return
        earlier, theirs = votes.histories.setdefault(votes.taken[rank], (index, history))
        if history != theirs:
            ranks = f"ranks {self.ledger.sites.log[earlier].rank} and {rank} of group {quoted(name)}"
            message = f"{ranks} differ in one of their first {count(votes.taken[rank], 'decision')}"
            details = ["That decision was cut, and only a hash of it is left."]
            roles = [("decide", earlier), ("decide", index)]
            self._file(name, roles, lambda: Finding(message=message, details=details))

    def _uneven(self, index: int, name: str, counts: dict[int, int], least: int, most: int) -> None:
        votes = self.groups[name]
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

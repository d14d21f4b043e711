"""Folding. Checks file every violation here, and it keeps one finding a cause."""

from collections.abc import Callable, Hashable, Sequence
from hashlib import blake2s

from msgspec.structs import replace

from kvscope.analysis.checks.sites import Sites
from kvscope.analysis.words import count, quoted
from kvscope.log.budget import Budget
from kvscope.log.events import Error
from kvscope.log.findings import Finding, merge, reindexed, split

Roles = Sequence[tuple[str, int]]
"""Events by index, each with its part in a finding."""

_FINDING_BYTES = 2048


class Cause:
    __slots__ = ("consequences", "counted", "kind", "root", "variants")

    def __init__(self, kind: str, root: "Cause | None") -> None:
        self.kind = kind
        self.root = root or self
        self.variants: dict[Hashable, Finding] = {}  # by the sources of all their sites
        self.counted: dict[Hashable, Hashable] = {}  # each variant's latest occasion
        self.consequences: dict[Hashable, Cause] = {}

    def snapshot(self) -> Finding:
        variants = [replace(finding) for finding in self.variants.values()]
        return merge(variants, [cause.snapshot() for cause in self.consequences.values()])


class Ledger:
    def __init__(self, sites: Sites, budget: Budget) -> None:
        self.sites = sites
        self.budget = budget
        self.sources: Hashable = None
        """Those of the latest violation. With its cause, they let it `repeat`."""
        self.now = -1
        """The index of the event being checked."""
        self._roots: dict[Cause, Finding | None] = {}  # with their snapshots, while those are current
        self._by_key: dict[Hashable, Cause] = {}
        self._by_lines: dict[Hashable, list[tuple[Cause, set[int]]]] = {}  # with the ranks that showed each
        self._before_error: list[Cause] = []
        self._superseded: set[Cause] = set()
        self._saved: list[tuple[set[int], list[Finding]]] = []  # from `checked` lines, each with its ranks

    def file(
        self,
        kind: str,
        roles: Roles,
        word: Callable[[], Finding],
        *,
        context: Roles = (),
        flavour: Hashable = None,
        under: Cause | None = None,
        occasion: Hashable = None,
    ) -> Cause:
        """Count a violation, at most once an `occasion` (by default, the last event of `roles`).

        It repeats an earlier one of the same kind and `flavour` whose `roles` have the same sources.
        `context` is shown too. `under` is a cause that explains it. `word` is called only if it is new.
        """
        self.budget.tick()
        sources = self.sources = tuple([self.sites.source(index) for _, index in (*roles, *context)])
        cause = self._cause(kind, flavour, roles, sources[: len(roles)], under)
        occasion = roles[-1][1] if occasion is None else occasion
        if sources not in cause.variants:
            self.budget.keep(_FINDING_BYTES, "so many findings")
            sites = [self.sites.site(role, index) for role, index in (*roles, *context)]
            lines = [self.sites.log[index].at or self.sites.source(index) for _, index in roles]
            name = blake2s(ascii((kind, flavour, lines)).encode(), digest_size=8).hexdigest()
            cause.variants[sources] = replace(word(), kind=kind, index=self.now, sites=sites, cause_id=name)
            cause.counted[sources] = occasion
        self.repeat(cause, sources, occasion)
        return cause

    def repeat(self, cause: Cause, sources: Hashable, occasion: Hashable) -> None:
        if cause.counted[sources] != occasion:
            cause.variants[sources].repeats += 1
            cause.counted[sources] = occasion
        self._roots[cause.root] = None

    def error(self, index: int, event: Error) -> None:
        """Say how far each cause lies from the crash that people will come with."""
        for cause in self._before_error:
            first = next(iter(cause.variants.values()))
            distance, step = count(index - first.index, "event"), self.sites.log[first.index].step
            if step is not None and event.step is not None and event.step >= step:
                distance += f" ({count(event.step - step, 'step') if event.step > step else 'in that step'})"
            first.details = [
                *first.details,
                f"The engine raised {distance} later: {quoted(event.message, 200)}.",
            ]
            self._roots[cause] = None
        self._before_error.clear()

    def findings(self) -> list[Finding]:
        """Copies that later events will not change, earliest first."""
        findings = []
        for cause, snapshot in self._roots.items():
            self._roots[cause] = finding = snapshot or cause.snapshot()
            if cause not in self._superseded:
                findings.append(finding)
        if not self._saved:
            return findings
        return _joined([*(saved for _, saved in self._saved), findings])

    def supersede(self, ranks: set[int], findings: list[Finding]) -> None:
        """The findings of a check that saw more take the place of all that these ranks have given so far."""
        for cause in self._roots.keys() - self._superseded:
            first = next(iter(cause.variants.values()))
            seen_whole = len(ranks) > 1 or cause.kind != "rank-divergence"
            if seen_whole and all(self.sites.log[site.index].rank in ranks for site in first.sites):
                self._superseded.add(cause)
        self._by_key = {key: cause for key, cause in self._by_key.items() if cause not in self._superseded}
        self._by_lines.clear()
        self._saved = [(theirs, saved) for theirs, saved in self._saved if not theirs <= ranks]
        self._saved.append((ranks, reindexed(findings, lambda index: min(max(index, 0), self.now))))

    def _cause(
        self, kind: str, flavour: Hashable, roles: Roles, sources: Hashable, under: Cause | None
    ) -> Cause:
        key = (kind, flavour, sources)
        if under is None:
            if key not in self._by_key:
                self._by_key[key] = self._root(kind, flavour, roles)
            return self._by_key[key]
        if under.kind == kind:
            # A missing wait is the same one wherever its pair of lines shows again.
            return self._by_key.setdefault(key, under) if kind == "race" else under
        if key not in under.root.consequences:
            under.root.consequences[key] = Cause(kind, under.root)
        return under.root.consequences[key]

    def _root(self, kind: str, flavour: Hashable, roles: Roles) -> Cause:
        """A new cause, unless another rank showed it at the same lines, with pools and streams of its own."""
        events = [self.sites.log[index] for _, index in roles]
        lines, rank = tuple(event.at for event in events), events[-1].rank
        twins = self._by_lines.setdefault((kind, flavour, lines), []) if all(lines) else []
        for cause, ranks in twins:
            if rank not in ranks:
                ranks.add(rank)
                return cause
        cause = Cause(kind, None)
        twins.append((cause, {rank}))
        self._before_error.append(cause)
        return cause


def _joined(checks: list[list[Finding]]) -> list[Finding]:
    """The findings of several checks, earliest first. A cause that an earlier check found is a repeat."""
    joined: list[Finding] = []
    places: dict[Hashable, int] = {}
    for findings in checks:
        start = len(joined)
        for finding in findings:
            if finding.cause_id and (place := places.get((finding.cause_id, finding.ignored))) is not None:
                joined[place] = _repeated(joined[place], finding)
            else:
                joined.append(finding)
        places = {(one.cause_id, one.ignored): n for n, one in enumerate(joined[start:], start)} | places
    # A trace of 0.2.0 keeps only the kinds that it dropped, and its own events may give the same again.
    whole = {finding.kind for finding in joined if finding.sites}
    return sorted((one for one in joined if one.sites or one.kind not in whole), key=lambda one: one.index)


def _repeated(first: Finding, again: Finding) -> Finding:
    variants: dict[Hashable, Finding] = {}
    for variant in (*split(first), *split(again)):
        lines = tuple((site.role, site.at) for site in variant.sites)
        same = variants.get(lines)
        variants[lines] = replace(same, repeats=same.repeats + 1 + variant.repeats) if same else variant
    return merge(list(variants.values()), _joined([first.consequences, again.consequences]))

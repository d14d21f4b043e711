"""What a check returns, and how known findings are set aside."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from msgspec import Struct

from kvscope.analysis.checks.findings import KINDS, Finding, merge, split
from kvscope.analysis.words import count


class Rule(NamedTuple):
    kind: str
    place: str  # "file:line", "file", or "" for anywhere

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, at, place = text.partition("@")
        if kind not in KINDS:
            raise ValueError(f"cannot ignore {text!r}: unknown kind {kind!r}; choose from {', '.join(KINDS)}")
        if at and not place:
            raise ValueError(f"cannot ignore {text!r}: give a file, or file:line, after the @")
        return cls(kind, place)

    def matches(self, finding: Finding) -> bool:
        if finding.kind != self.kind:
            return False
        places = [
            place for site in finding.sites if site.at for place in (site.at, site.at.rsplit(":", 1)[0])
        ]
        return not self.place or any(f"/{place}".endswith(f"/{self.place}") for place in places)


class Report(Struct, frozen=True):
    """The findings of a log so far, earliest first, and what the log gave no means to check."""

    findings: list[Finding]
    not_observed: list[str]
    summary: dict[str, int]
    ignored: list[Finding] = []

    def ignoring(self, rules: str | Iterable[str]) -> "Report":
        """Move findings that match "kind", "kind@file" or "kind@file:line" to `ignored`, in a new report."""
        parsed = [Rule.parse(rule) for rule in ([rules] if isinstance(rules, str) else rules)]
        ignored = list(self.ignored)
        findings = _sift(self.findings, parsed, ignored)
        ignored.sort(key=lambda finding: finding.index)
        summary = self.summary | {"findings": len(findings), "ignored": len(ignored)}
        return Report(findings, self.not_observed, summary, ignored)

    def to_dict(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_dict() for finding in self.findings],
            "summary": dict(self.summary),
            "not_observed": list(self.not_observed),
            "ignored": [finding.to_dict() for finding in self.ignored],
        }

    def __repr__(self) -> str:
        return (
            f"<Report: {self._verdict()}; {count(len(self.not_observed), 'note')} on what was not observed>"
        )

    def __str__(self) -> str:
        lines = [f"{self._verdict().capitalize()}."]
        if self.ignored:
            lines += ["Ignored:", *(f"  {str(finding).splitlines()[0]}" for finding in self.ignored)]
        if self.not_observed:
            lines += ["Not observed:", *(f"  {sentence}" for sentence in self.not_observed)]
        return "\n\n".join([*map(str, self.findings), "\n".join(lines)])

    def _verdict(self) -> str:
        found = count(len(self.findings), "finding") if self.findings else "no findings"
        ignored = f", and {len(self.ignored):,} ignored," if self.ignored else ""
        return f"{found}{ignored} in {count(self.summary['events'], 'event')}"


def _sift(findings: list[Finding], rules: list[Rule], ignored: list[Finding]) -> list[Finding]:
    """The findings that stay. Consequences go with their cause only when all of it is ignored."""
    kept = []
    for finding in findings:
        stay: list[Finding] = []
        go: list[Finding] = []
        for variant in split(finding):
            (go if any(rule.matches(variant) for rule in rules) else stay).append(variant)
        if go:
            ignored.append(merge(go, [] if stay else finding.consequences))
        if stay:
            kept.append(merge(stay, _sift(finding.consequences, rules, ignored)))
    return sorted(kept, key=lambda finding: finding.index)

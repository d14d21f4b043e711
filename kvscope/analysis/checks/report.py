"""What a check returns: the verdict, the findings and what was covered. Known findings can be set aside."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from kvscope.analysis.words import count, listing
from kvscope.log.findings import KINDS, Finding, merge, split
from kvscope.log.validation import unknown

ASPECTS = ("bounds", "contents", "order", "bytes", "layouts", "leaks", "ranks", "workers")
"""What a check can cover, and what `require` can demand."""

_FIRST_SENTENCE = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^.]|\.(?=\S))*')  # a full stop in quotes ends none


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
    gaps: list[str] = []
    """Why the run cannot be called clean, even with no finding. They also lead `not_observed`."""
    covered: list[str] = []
    """Which of `ASPECTS` were checked."""

    @property
    def verdict(self) -> str:
        """ "findings", "incomplete" or "clean". Every interface shows this one."""
        if self.findings:
            return "findings"
        return "incomplete" if self.gaps else "clean"

    @property
    def headline(self) -> str:
        """The verdict and what it rests on, in one line."""
        parts = []
        if self.findings:
            kinds = dict.fromkeys(finding.kind for finding in self.findings)
            parts.append(f"{len(self.findings):,} ({listing(kinds)})")
        if self.gaps:
            parts.append(self._first_gap())
        parts += self._coverage()
        if self.ignored:
            parts.append(f"{count(len(self.ignored), 'finding')} ignored")
        return f"{self.verdict}: {'; '.join(parts)}"

    def ignoring(self, rules: str | Iterable[str]) -> "Report":
        """Move findings that match "kind", "kind@file" or "kind@file:line" to `ignored`, in a new report."""
        parsed = [Rule.parse(rule) for rule in ([rules] if isinstance(rules, str) else rules)]
        ignored = list(self.ignored)
        findings = _sift(self.findings, parsed, ignored)
        ignored.sort(key=lambda finding: finding.index)
        summary = self.summary | {"findings": len(findings), "ignored": len(ignored)}
        return replace(self, findings=findings, summary=summary, ignored=ignored)

    def requiring(self, aspects: str | Iterable[str]) -> "Report":
        """A new report, which is not clean unless these were covered: "bytes,order" or a list."""
        missing = [aspect for aspect in parse_aspects(aspects) if aspect not in self.covered]
        if not missing:
            return self
        gap = f"Required, and not covered: {', '.join(missing)}."
        return replace(self, gaps=[*self.gaps, gap], not_observed=[gap, *self.not_observed])

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "headline": self.headline,
            "gaps": list(self.gaps),
            "covered": list(self.covered),
            "findings": [finding.to_dict() for finding in self.findings],
            "summary": dict(self.summary),
            "not_observed": list(self.not_observed),
            "ignored": [finding.to_dict() for finding in self.ignored],
        }

    def __repr__(self) -> str:
        return f"<Report {self.headline}>"

    def __str__(self) -> str:
        lists = {
            "Ignored": [str(finding).splitlines()[0] for finding in self.ignored],
            "Incomplete": self.gaps,
            "Not observed": [sentence for sentence in self.not_observed if sentence not in self.gaps],
        }
        sections = ["\n  ".join([f"{title}:", *lines]) for title, lines in lists.items() if lines]
        return "\n\n".join([self.headline, *map(str, self.findings), *sections])

    def _first_gap(self) -> str:
        gap = _FIRST_SENTENCE.findall(" ".join(self.gaps[0].split()))[0]
        if gap.partition(" ")[0].istitle():  # and not a name such as SGLang
            gap = gap[0].lower() + gap[1:]
        return gap if len(self.gaps) == 1 else f"{gap} (and {count(len(self.gaps) - 1, 'more gap')})"

    def _coverage(self) -> list[str]:
        parts, seen = [], [aspect for aspect in self.covered if aspect != "workers"]
        if "bounds" in seen and "workers" not in self.covered:
            parts.append("scheduler only; workers not seen")
        elif "bounds" in seen:
            parts.append(f"checked {listing(seen, len(seen))}")
            if unseen := [aspect for aspect in ("contents", "order", "bytes", "leaks") if aspect not in seen]:
                parts.append(f"{listing(unseen)} not covered")
        if unchecked := self.summary["unchecked_hit_tokens"]:
            parts.append(f"unchecked hits on {count(unchecked, 'token')} of unknown origin")
        return parts


def parse_aspects(aspects: str | Iterable[str]) -> list[str]:
    given = [aspects] if isinstance(aspects, str) else aspects
    names = [name.strip() for text in given for name in text.split(",")]
    for name in names:
        if name not in ASPECTS:
            raise ValueError(f"{unknown('requirement', name, ASPECTS)}; choose from {', '.join(ASPECTS)}")
    return list(dict.fromkeys(names))


def _sift(findings: list[Finding], rules: list[Rule], ignored: list[Finding]) -> list[Finding]:
    """The findings that stay. Consequences go with their cause only when all of it is ignored."""
    kept = []
    for finding in findings:
        stay: list[Finding] = []
        go: list[Finding] = []
        for variant in split(finding):
            (go if variant.ignored or any(rule.matches(variant) for rule in rules) else stay).append(variant)
        if go:
            ignored.append(merge(go, [] if stay else finding.consequences))
        if stay:
            kept.append(merge(stay, _sift(finding.consequences, rules, ignored)))
    return sorted(kept, key=lambda finding: finding.index)

"""Two runs, aligned by request and step: where they first differ, and whether that is corruption."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from kvscope.analysis.garbage import uncollected
from kvscope.analysis.words import count, quoted
from kvscope.trace import Trace, load
from kvscope.triage.comparing.differences import Difference
from kvscope.triage.comparing.evidence import Evidence
from kvscope.triage.comparing.runs import Run
from kvscope.triage.comparing.verdict import LIMITS, ROUNDING, SAME, coarser_dtype, judge

if TYPE_CHECKING:
    from IPython.display import HTML


class Comparison:
    """Made by `kvscope.compare`. Print it, or leave it last in a cell to see both runs side by side."""

    def __init__(self, a: Run, b: Run) -> None:
        self._evidence = evidence = Evidence(a, b)
        self.a, self.b, self.names = a.trace, b.trace, (a.name, b.name)
        self.verdict, reason, self.advice = judge(evidence)
        self.reason = f"{reason}."
        self.decisions, self.bytes, self.tokens = evidence.decision, evidence.bytes, evidence.tokens
        self.logit_error, self.kv_error = evidence.logits, evidence.values
        self.settings = evidence.settings
        self.matched = {ours.name: theirs.name for ours, theirs in evidence.pairs}
        self.unmatched = dict(zip("ab", evidence.unmatched, strict=True))
        self.findings = {"a": a.report.findings, "b": b.report.findings}
        self.not_compared = evidence.not_compared()

    @property
    def ok(self) -> bool:
        return self.verdict in (SAME, ROUNDING)

    @property
    def cut_short(self) -> bool:
        """Whether a reply in one run is only the start of that in the other."""
        return any(twins.behind for twins in self._evidence.twins)

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(
            {name: value for name, value in vars(self).items() if name not in ("_evidence", "a", "b")}
        )
        return fields

    def view(self, at: str | None = None, panes: Iterable[str] = ("blocks", "tree")) -> HTML:
        """Both runs side by side, opened at the first difference in "decisions", "bytes" or "tokens"."""
        from IPython.display import HTML

        return HTML(self._html(at, panes))

    def __repr__(self) -> str:
        lines = [f"{self.verdict}: {self.reason}"]
        if self.advice:
            lines.append(f"To settle it: {self.advice}")
        width = max(map(len, self.names))
        lines.append("")
        for what, (difference, words) in self._firsts().items():
            lines.append(f"{what:<9}  {words}")
            for name, place in zip(
                self.names, (difference.a, difference.b) if difference else (), strict=False
            ):
                lines.append(f"{'':<9}    {name:<{width}}  {place.when}: {place.text}")
        lines.append("")
        for title, items in self._facts().items():
            lines += [f"{title}:", *(f"  {item}" for item in items)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return self._html(None, ("blocks", "tree"))

    def _firsts(self) -> dict[str, tuple[Difference | None, str]]:
        evidence, replies = self._evidence, self._evidence.replies
        decided = evidence.aligned and all(any(run.decisions.values()) for run in evidence.runs)
        rows = {
            "decisions": (self.decisions, decided and "equal"),
            "bytes": (self.bytes, evidence.digests and f"equal in {count(evidence.digests, 'digest')}"),
            "tokens": (self.tokens, replies and f"equal in {count(replies, 'reply', 'replies')}"),
        }
        return {
            what: (first, first.message if first else equal or "not compared")
            for what, (first, equal) in rows.items()
        }

    def _facts(self) -> dict[str, list[str]]:
        dtype = coarser_dtype(self._evidence)
        measured = [f"{count(len(self.matched), 'request')} in common"]
        for number, (what, error) in enumerate({"logits": self.logit_error, "KV": self.kv_error}.items()):
            if error:
                size = f"largest relative error {error.size:.2g}" if error.size else "equal"
                limit = f"; {dtype} allows {LIMITS[dtype][number].rounding:g}" if dtype and error.size else ""
                measured.append(f"{what} at {count(error.compared, 'position')}: {size}{limit}")
        a, b = self.names
        facts = {
            "Compared": measured,
            "Settings that differ": [
                f"{name}: {quoted(ours)} in {a}, {quoted(theirs)} in {b}"
                for name, (ours, theirs) in self.settings.items()
            ],
            "Findings": [
                f"{name}, event {finding.index}: {finding.kind}: {finding.message}"
                for name, findings in zip(self.names, self.findings.values(), strict=True)
                for finding in findings
            ],
            "Not compared": self.not_compared,
        }
        return {title: _few(items) for title, items in facts.items() if items}

    def _html(self, at: str | None, panes: Iterable[str]) -> str:
        from kvscope.triage.comparing.figure import figure

        return figure(self, self._evidence, self._firsts(), self._facts(), at, panes)


def _few(items: list[str], most: int = 12) -> list[str]:
    return items if len(items) <= most else [*items[: most - 1], f"and {len(items) - most + 1:,} more"]


def compare(a: Any, b: Any) -> Comparison:
    """Compare two engines, recordings, traces or files. It changes neither. docs/compare.md has the rules."""
    with uncollected():
        return Comparison(_run("a", a), _run("b", b))


def _run(name: str, source: Any) -> Run:
    trace = load(source) if isinstance(source, str | os.PathLike) else getattr(source, "trace", source)
    if not isinstance(trace, Trace):
        raise TypeError(f"compare takes engines, recordings, traces or paths, and {name} is {source!r:.80}")
    # By its shape, since to import Engine is to import torch.
    return Run(name, trace, source if hasattr(getattr(source, "parts", None), "tiers") else None)

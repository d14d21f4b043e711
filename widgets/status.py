"""What a view says about a trace as a whole: the report's verdict, its findings, and what was not seen."""

import threading
from collections.abc import Callable
from typing import Any

import msgspec

from kvscope.analysis.checks import Finding
from kvscope.trace import Trace
from kvscope.widgets.layouts import mismatch_row
from kvscope.widgets.selection import Selections

SHOWN_FINDINGS = 200
AT_ONCE = 50_000
"""More new events than this are checked on another thread, so that the view need not wait."""

_CHECKING = {"verdict": "checking", "headline": "no verdict yet: the checks have not finished"}


class Verdict:
    """`latest` is what the checks have said so far. `done` is called when another thread has more."""

    def __init__(self, trace: Trace, selections: Selections, done: Callable[[], None]) -> None:
        self._trace, self._selections, self._done = trace, selections, done
        self._checked, self._busy, self._failure = 0, False, ""
        self.latest: dict[str, Any] = {"findings": [], "found": 0, "gaps": [], "notObserved": [], **_CHECKING}

    def update(self) -> None:
        total = len(self._trace)
        if not (self._busy or self._failure) and total - self._checked > AT_ONCE:
            self._busy = True
            threading.Thread(target=self._check, args=(total,), name="kvscope-check", daemon=True).start()
        elif not (self._busy or self._failure) and self._passes():
            self._checked, self.latest = total, verdict(self._trace, self._selections)
            return
        if self._failure:
            self.give_up(self._failure)
        else:
            self.latest = self.latest | _CHECKING

    def give_up(self, reason: str) -> None:
        """The findings so far stay listed, but an earlier "clean" no longer holds."""
        self._failure = reason
        self.latest = self.latest | {"verdict": "failed", "headline": f"no verdict: {reason}"}

    def _check(self, total: int) -> None:
        self._passes()
        self._checked, self._busy = total, False
        self._done()

    def _passes(self) -> bool:
        """Whether the checks get to the end."""
        try:
            self._trace.check()
        except Exception as error:  # on another thread, nothing else would tell the view
            self._failure = f"the checks stopped ({error})"
        return not self._failure


def verdict(trace: Trace, selections: Selections) -> dict[str, Any]:
    """Checks what is new in the trace."""
    report = trace.check()
    findings = report.findings[:SHOWN_FINDINGS]
    return {
        "verdict": report.verdict,
        "headline": report.headline,
        "findings": [_row(trace, one, selections.of_finding(one, findings)) for one in findings],
        "found": len(report.findings),
        "gaps": report.gaps,
        "notObserved": [sentence for sentence in report.not_observed if sentence not in report.gaps],
    }


def _row(trace: Trace, finding: Finding, selection: dict[str, Any]) -> dict[str, Any]:
    headline, *rest = str(finding).splitlines()
    return {
        "kind": finding.kind,
        "headline": headline,
        "sites": msgspec.to_builtins(finding.sites),
        "details": [line.removeprefix("  ") for line in rest[len(finding.sites) :]],
        "index": finding.index,
        "selection": selection,
        "layouts": mismatch_row(trace, finding),
    }

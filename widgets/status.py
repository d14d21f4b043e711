"""What a view says about a trace as a whole: its findings, and what could not be checked."""

from typing import Any

import msgspec

from kvscope.analysis.checks import Finding
from kvscope.trace import Trace
from kvscope.widgets.layouts import mismatch_row
from kvscope.widgets.selection import Selections

SHOWN_FINDINGS = 200


def verdict(trace: Trace, selections: Selections) -> dict[str, Any]:
    """Checks what is new in the trace."""
    report = trace.check()
    findings = report.findings[:SHOWN_FINDINGS]
    return {
        "findings": [_row(trace, one, selections.of_finding(one, findings)) for one in findings],
        "found": len(report.findings),
        "ignored": len(report.ignored),
        "notObserved": report.not_observed,
        "notes": list(trace.log.notes),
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

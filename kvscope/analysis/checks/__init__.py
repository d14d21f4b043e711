"""The sanitizer: every finding of the event log, from a log alone. docs/checks.md is the manual."""

from kvscope.analysis.checks.checker import Checker
from kvscope.analysis.checks.report import Report
from kvscope.log.findings import KINDS, Finding, Site

__all__ = ["KINDS", "Checker", "Finding", "Report", "Site"]

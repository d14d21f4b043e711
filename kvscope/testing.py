"""Fail a test on any finding. It raises AssertionError, so it works in pytest and unittest alike."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from kvscope.analysis.checks.report import Report
from kvscope.trace import Trace

__kvscope_plumbing__ = True

UNDECLARED = "Declare its slots with kvscope.watch.kernel."

Source = TypeVar("Source")


def assert_clean(source: Any, *, ignore: str | Iterable[str] = ()) -> Report:
    """Check a trace, or an engine's, a recording's or a watch's. `ignore` is as for `Trace.check`.

    It fails on a finding, if no access was observed, and if the recording broke off.
    It warns of a kernel that was given a pool and was not declared.
    """
    __tracebackhide__ = True
    trace = source if isinstance(source, Trace) else getattr(source, "trace", None)
    if not isinstance(trace, Trace):
        raise TypeError(f"expected a trace, or something with a `trace`, not {type(source).__name__}")
    report = trace.check(ignore=ignore)
    if report.findings:
        raise AssertionError(f"kvscope found a fault in the KV cache.\n\n{report}")
    if any(note.lower().startswith("recording stopped early") for note in report.not_observed):
        raise AssertionError(f"kvscope's recording broke off, so the rest went unchecked.\n\n{report}")
    if not any(report.summary[kind] for kind in ("reads", "writes", "copies")):
        raise AssertionError(f"kvscope observed no read, write or copy, so it checked nothing.\n\n{report}")
    for note in report.not_observed:
        if UNDECLARED in note:  # a test that passes shows no report
            warnings.warn(f"kvscope did not check a kernel. {note}", stacklevel=2)
    return report


@contextmanager
def clean(source: Source, *, ignore: str | Iterable[str] = ()) -> Iterator[Source]:
    """`with clean(kvscope.watch(...)) as w:` opens the source, closes it, and then does `assert_clean`."""
    __tracebackhide__ = True
    with source if isinstance(source, AbstractContextManager) else nullcontext():
        yield source
    assert_clean(source, ignore=ignore)

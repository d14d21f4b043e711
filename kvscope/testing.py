"""Fail a test unless a run is clean. It raises AssertionError, so it works in pytest and unittest alike."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from kvscope.analysis.checks.report import Report
from kvscope.trace import Trace

__kvscope_plumbing__ = True

Source = TypeVar("Source")
Names = str | Iterable[str]


def assert_clean(source: Any, *, ignore: Names = (), require: Names = ()) -> Report:
    """Fail unless the verdict on a trace, or on an engine's, a recording's or a watch's, is clean.

    `ignore` and `require` are as for `Trace.check`.
    """
    __tracebackhide__ = True
    trace = source if isinstance(source, Trace) else getattr(source, "trace", None)
    if not isinstance(trace, Trace):
        raise TypeError(f"expected a trace, or something with a `trace`, not {type(source).__name__}")
    report = trace.check(ignore=ignore, require=require)
    if report.verdict != "clean":
        raise AssertionError(str(report))
    return report


@contextmanager
def clean(source: Source, *, ignore: Names = (), require: Names = ()) -> Iterator[Source]:
    """`with clean(kvscope.watch(...)) as w:` opens the source, closes it, and then does `assert_clean`."""
    __tracebackhide__ = True
    with source if isinstance(source, AbstractContextManager) else nullcontext():
        yield source
    assert_clean(source, ignore=ignore, require=require)

"""A report to paste into an issue. What comes from the trace stands in code blocks, and so stays text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from textwrap import fill

from kvscope.analysis.checks import Finding
from kvscope.analysis.words import count, listing, quoted
from kvscope.log import events as ev
from kvscope.trace import Trace

MOST_FINDINGS, MOST_CHARACTERS = 8, 3000
"""These keep a report within the 65,536 characters that GitHub allows."""


def render(trace: Trace) -> bytes:
    return ("\n\n".join(_paragraphs(trace)) + "\n").encode()


def _paragraphs(trace: Trace) -> Iterator[str]:
    report = trace.check()
    findings, summary = report.findings, report.summary
    yield f"## kvscope: {report.verdict}"
    yield _block(report.headline)
    totals = [count(summary[f"{noun}s"], noun) for noun in ("event", "request", "read", "write")]
    yield f"kvscope {version('kvscope')} checked {listing(totals)}."
    for number, finding in enumerate(findings[:MOST_FINDINGS], 1):
        yield f"### {number}. `{finding.kind}`, at event {finding.index}"
        yield _block(str(finding))
        yield from _lineage(trace, finding)
    if len(findings) > MOST_FINDINGS:
        yield f"`kvscope check` lists {count(len(findings) - MOST_FINDINGS, 'more finding')}."
    if report.not_observed:
        yield "### Not observed"
        yield _block(
            "\n".join(fill(f"- {line}", 100, subsequent_indent="  ") for line in report.not_observed)
        )
    yield from _folded("The run", "\n".join(_setup(trace)))


def _lineage(trace: Trace, finding: Finding) -> Iterator[str]:
    kept = not isinstance(trace[finding.index], ev.Cut | ev.Checked)
    if kept and finding.request is not None and finding.position is not None:
        with suppress(ValueError):  # a position that was never written has no history
            story = trace.why(finding.request, finding.position, at=finding.index)
            yield from _folded("Where that KV came from", str(story))


def _setup(trace: Trace) -> Iterator[str]:
    for _, event in trace.events("config", "pool"):
        if isinstance(event, ev.Pool):
            size = f"{count(event.blocks, 'block')} of {count(event.block_size, 'token')}"
            layout = getattr(event.layout, "name", event.layout)
            facts = (event.tier, size if event.numbered else None, f"layout {layout}" if layout else None)
            yield f"pool {event.pool}: {', '.join(filter(None, facts))}"
        elif isinstance(event, ev.Config):
            settings = ", ".join(f"{name}={quoted(value)}" for name, value in event.settings.items())
            yield fill(f"{event.source}: {settings}", 100, subsequent_indent="  ")


def _folded(title: str, text: str) -> Iterator[str]:
    if text:
        yield from (f"<details><summary>{title}</summary>", _block(text), "</details>")


def _block(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        text = f"{text[:MOST_CHARACTERS]}\n... and {count(len(text) - MOST_CHARACTERS, 'more character')}"
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"

"""A trace's replies, and two sets of them side by side with the words that differ marked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from html import escape

from kvscope.log import events
from kvscope.trace import Trace

Pieces = list[tuple[str, bool]]
"""A text in parts, each with whether it differs from the other side."""

_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;padding:2px 12px"


def reply_tokens(trace: Trace) -> dict[str, list[int]]:
    """What each request has generated, in order of arrival."""
    replies: dict[str, list[int]] = {}
    for event in trace:
        if isinstance(event, events.Request):
            replies[event.request] = []
        elif isinstance(event, events.Append):
            replies[event.request] += event.tokens
    return replies


@dataclass(frozen=True, repr=False)
class SideBySide:
    titles: tuple[str, str]
    rows: Mapping[str, tuple[str, str]]
    """Both texts, by request."""

    @property
    def different(self) -> list[str]:
        """The requests whose two texts differ."""
        return [name for name, (left, right) in self.rows.items() if left != right]

    def __repr__(self) -> str:
        table: list[tuple[str, ...]] = [("request", *self.titles)]
        table += [(name, *map(_as_text, _compare(*texts))) for name, texts in self.rows.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)

    def _repr_html_(self) -> str:
        def row(tag: str, *cells: str) -> str:
            return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"

        head = row("th", "request", *map(escape, self.titles))
        body = [
            row("td", escape(name), *map(_as_html, _compare(*texts))) for name, texts in self.rows.items()
        ]
        # The classes keep MathJax from reading a reply's dollar signs as mathematics.
        table = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{table}<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def _compare(left: str, right: str) -> tuple[Pieces, Pieces]:
    a, b = (re.findall(r"\s*(?:\w+|\S)|\s+", text) for text in (left, right))
    spans = SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    return (
        [("".join(a[start:stop]), kind != "equal") for kind, start, stop, _, _ in spans if start < stop],
        [("".join(b[start:stop]), kind != "equal") for kind, _, _, start, stop in spans if start < stop],
    )


def _mark(pieces: Pieces, before: str, after: str) -> str:
    def marked(text: str) -> str:
        space = " " if text.startswith(" ") and text.strip() else ""
        return f"{space}{before}{text.removeprefix(space)}{after}"

    return "".join(marked(text) if differs else text for text, differs in pieces).removeprefix(" ")


def _as_text(pieces: Pieces) -> str:
    # A reply must not break the table, or send a terminal its control codes.
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in _mark(pieces, "[", "]"))


def _as_html(pieces: Pieces) -> str:
    return _mark([(escape(text), differs) for text, differs in pieces], "<mark>", "</mark>")

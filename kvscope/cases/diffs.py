"""A variant's difference from the correct engine, taken from the source of both."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import ndiff
from html import escape
from textwrap import dedent
from types import FunctionType

from kvscope.cases.case import Variant
from kvscope.engine.assembly import resolve_parts

# Translucent, so that they suit a light theme and a dark one.
_STYLES = {"-": "background:#f8514933", "+": "background:#2ea04333", "@": "font-weight:bold"}


@dataclass(frozen=True, repr=False)
class Diff:
    """It reads as the fix: "-" lines are the variant's, and "+" lines are the correct engine's."""

    lines: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.lines)

    def _repr_html_(self) -> str:
        lines = (f'<div style="{_STYLES.get(line[0], "")}">{escape(line)}</div>' for line in self.lines)
        return f'<pre style="overflow-x:auto">{"".join(lines)}</pre>'


def compare(variant: Variant) -> Diff:
    lines: list[str] = []
    for part, override in resolve_parts(variant.parts).items():
        if override is not part:
            lines += _methods(override)
    return Diff(lines or ["No difference: this is the engine as it is."])


def _methods(override: type) -> Iterator[str]:
    """An override may build on another, and on any of the engine's own subclasses of a part."""
    part = next(base for base in override.__mro__ if base.__module__.startswith("kvscope.engine."))
    own = [base for base in reversed(override.__mro__) if base not in part.__mro__]
    for name, method in {name: method for base in own for name, method in vars(base).items()}.items():
        if inspect.isfunction(method) and hasattr(part, name):
            yield f"@@ {override.__name__}.{name} -> {part.__name__}.{name} @@"
            changes = ndiff(_source(method), _source(getattr(part, name)))
            yield from (line for line in changes if not line.startswith("?"))


def _source(method: FunctionType) -> list[str]:
    return dedent(inspect.getsource(method)).splitlines()

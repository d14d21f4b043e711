"""What a case is made of: a workload, and variants that each replace some of the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvscope.analysis.checks import Finding
from kvscope.analysis.words import listing
from kvscope.engine.engine import Engine
from kvscope.log import events
from kvscope.trace import Trace

_FATAL = ("length-mismatch", "layout-mismatch", "rank-divergence", "out-of-bounds", "bad-refcount")
"""The findings after which an engine may be unable to go on."""


@dataclass(frozen=True)
class Variant:
    summary: str
    parts: tuple[type, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings that differ from the case's."""
    prompts: Mapping[str, str] | None = None
    """A workload of its own, if the case's does not reach what this variant leaves open."""
    needs: tuple[str, ...] = ()
    """Those of its settings that are part of what is wrong, and not of the workload."""


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    report: str
    """The public report whose mechanism the case reproduces."""
    prompts: Mapping[str, str]
    """By the request's name, in order of arrival."""
    options: Mapping[str, Any]
    variants: Mapping[str, Variant]
    drive: Callable[[Mapping[str, str], dict[str, Any]], Trace] | None = None
    """Runs prompts under engine options, if one engine stepping through them is not enough."""
    needs: tuple[str, ...] = ()
    """Those of its settings without which the faulty part is not in use."""
    pipelined: bool = False

    def variant(self, name: str) -> Variant:
        if name not in self.variants:
            choices = listing(self.variants, len(self.variants))
            raise ValueError(f"{self.name} has no variant {name!r}; its variants are {choices}")
        return self.variants[name]

    def __repr__(self) -> str:
        width = max(map(len, self.variants))
        variants = [f"{name:<{width}}  {variant.summary}" for name, variant in self.variants.items()]
        return "\n  ".join([f"{self.name}: {self.summary}", *variants])


class Catalog(dict[str, Case]):
    def __missing__(self, name: str) -> Case:
        raise ValueError(f"there is no case {name!r}; the cases are {listing(self, len(self))}")

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))


def raised(trace: Trace) -> bool:
    return any(isinstance(event, events.Error) for event in trace)


def bug_raised(trace: Trace) -> bool:
    """Whether a bug in the cache explains why a run raised. A missing compiler, say, is no such bug."""
    return raised(trace) and any(_is_fatal(finding) for finding in trace.findings)


def _is_fatal(finding: Finding) -> bool:
    return finding.kind in _FATAL or any(map(_is_fatal, finding.consequences))


def run_to_end(engine: Engine, expected: Callable[[Trace], bool] = raised) -> Trace:
    """The trace of a closed engine or, if a step raises as `expected`, one that ends with that exception."""
    try:
        engine.run()
    except Exception:
        if not expected(engine.trace):
            raise
    else:
        engine.close()
    finally:
        if engine.parts.storage:
            engine.parts.storage.access.link.close()
    return engine.trace

"""A finding as plain data, and its text."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

KINDS = (
    "race",
    "foreign-read",
    "unwritten-read",
    "corrupt-bytes",
    "use-after-free",
    "stray-write",
    "out-of-bounds",
    "length-mismatch",
    "layout-mismatch",
    "bad-refcount",
    "leak",
    "rank-divergence",
)


class Site(Struct, frozen=True):
    """An event that a finding is about. `stream` is None for the host."""

    index: int
    role: str
    stream: str | None
    step: int | None
    text: str
    at: str | None
    public: bool = True  # if not, the text ends with " = " and a value that may hold tokens

    @property
    def when(self) -> str:
        return f"event {self.index}" if self.step is None else f"step {self.step}"


class Finding(Struct, kw_only=True):
    """One cause. Its fields describe the first occurrence; `index` is the event that revealed it."""

    kind: str = ""
    message: str
    index: int = -1
    sites: list[Site] = []
    pool: str | None = None
    block: int | None = None
    slot: int | None = None
    request: str | None = None
    position: int | None = None
    details: list[str] = []
    repeats: int = 0
    elsewhere: list["Finding"] = []  # the repeats that involve other source lines; `repeats` counts them too
    consequences: list["Finding"] = []
    cause_id: str = ""  # a hash of its kind and source lines, by which a later check knows it again
    ignored: bool = False  # it was set aside when its trace was exported

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

    def __repr__(self) -> str:
        return f"<{self._headline()}, at event {self.index}>"

    def __str__(self) -> str:
        lines = [*self._table(), *self.details]
        shown = self._places()
        others = dict.fromkeys(place for other in self.elsewhere for place in other._places())
        if also := [place for place in others if place not in shown]:
            *first, last = also if len(also) <= 8 else [*also[:7], f"{len(also) - 7:,} more"]
            lines.append(f"The repeats also involve {', '.join(first)}{' and ' if first else ''}{last}.")
        if self.consequences:
            lines += ["Follows from it:", *(f"  {finding._headline()}" for finding in self.consequences)]
        return "\n  ".join([self._headline(), *lines])

    def _places(self) -> list[str]:
        return [place for place in (*(site.at for site in self.sites), self.pool) if place]

    def _headline(self) -> str:
        more = f"  ({self.repeats:,} more like it)" if self.repeats else ""
        return f"{self.kind}: {self.message}{more}"

    def _table(self) -> list[str]:
        rows = [
            (site.role, site.stream or "host", site.when, site.text, site.at or "") for site in self.sites
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def walk(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Findings, their repeats at other lines, and their consequences."""
    for finding in findings:
        yield finding
        yield from walk([*finding.elsewhere, *finding.consequences])


def rewritten(findings: Iterable[Finding], change: Callable[[Finding], Finding]) -> list[Finding]:
    """Copies, with `change` applied to all that `walk` gives."""
    return [
        msgspec.structs.replace(
            change(finding),
            elsewhere=rewritten(finding.elsewhere, change),
            consequences=rewritten(finding.consequences, change),
        )
        for finding in findings
    ]


def reindexed(findings: Iterable[Finding], new_index: Callable[[int], int]) -> list[Finding]:
    """Copies for a log in which the events have other indexes."""

    def move(finding: Finding) -> Finding:
        sites = [msgspec.structs.replace(site, index=new_index(site.index)) for site in finding.sites]
        return msgspec.structs.replace(finding, index=new_index(finding.index), sites=sites)

    return rewritten(findings, move)


def merge(variants: list[Finding], consequences: list[Finding]) -> Finding:
    """One finding for a cause that showed at several sets of source lines."""
    first, *others = variants
    repeats = first.repeats + sum(1 + other.repeats for other in others)
    return msgspec.structs.replace(first, repeats=repeats, elsewhere=others, consequences=consequences)


def split(finding: Finding) -> list[Finding]:
    """The variants that `merge` joined."""
    repeats = finding.repeats - sum(1 + other.repeats for other in finding.elsewhere)
    return [
        msgspec.structs.replace(finding, repeats=repeats, elsewhere=[], consequences=[]),
        *finding.elsewhere,
    ]

"""What a replay counted: as numbers, as text and as a chart."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import fill
from typing import TYPE_CHECKING, Any

from kvscope.analysis.words import count
from kvscope.engine.blocks import DEVICE, HOST
from kvscope.trace import Trace

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

DEFINITION = (
    "Hit rate is the prompt tokens found in the cache, over all prompt tokens. Requests run one at a time, "
    "from a cold cache. A hit is the longest cached prefix of a request's hash ids, and a last, partial "
    "block counts for the tokens that it has. Replies take no room."
)


@dataclass(repr=False)
class Result:
    """One replay. docs/replay.md explains the fields."""

    file: str
    block_size: int
    device_blocks: int | None
    host_blocks: int
    write_policy: str
    eviction: str
    requests: int
    input_tokens: int
    input_blocks: int
    hit_tokens_by_tier: dict[str, int]
    hit_blocks_by_tier: dict[str, int]
    evictions: dict[str, int]
    offloaded_blocks: int
    onboarded_blocks: int
    oversized_requests: int
    notes: list[str]
    trace: Trace | None

    @property
    def hit_tokens(self) -> int:
        return sum(self.hit_tokens_by_tier.values())

    @property
    def hit_rate(self) -> float:
        """Prompt tokens found in the cache, over all prompt tokens."""
        return self.hit_tokens / max(1, self.input_tokens)

    @property
    def block_hit_rate(self) -> float:
        return sum(self.hit_blocks_by_tier.values()) / max(1, self.input_blocks)

    def share(self, tier: str) -> float:
        """The part of `hit_rate` that one tier served."""
        return self.hit_tokens_by_tier[tier] / max(1, self.input_tokens)

    def to_dict(self) -> dict[str, Any]:
        rates = {name: getattr(self, name) for name in ("hit_rate", "hit_tokens", "block_hit_rate")}
        fields = {name: value for name, value in vars(self).items() if name != "trace"}
        return rates | fields | {"definition": DEFINITION}

    def __repr__(self) -> str:
        lines = [_heading(self), f"hit rate {self.hit_rate:.2%}: {self.hit_tokens:,} tokens", ""]
        rows = [["tier", "blocks", "hit rate", "hit tokens", "evictions", "blocks copied in"]]
        tiers = [(DEVICE, self.device_blocks, self.onboarded_blocks)]
        tiers += [(HOST, self.host_blocks, self.offloaded_blocks)] if self.host_blocks else []
        for tier, blocks, copied in tiers:
            counts = self.hit_tokens_by_tier[tier], self.evictions[tier], copied
            rows.append([tier, _capacity(blocks), f"{self.share(tier):.2%}", *map("{:,}".format, counts)])
        return _page(lines, rows, self.notes)


@dataclass(repr=False)
class Sweep:
    """Replays that differ in their device blocks: the smallest first, and the unbounded one last."""

    results: list[Result]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    @property
    def hit_rates(self) -> dict[int | None, float]:
        """By device blocks."""
        return {result.device_blocks: result.hit_rate for result in self}

    def plot(self) -> Figure:
        """Hit rate against capacity, as a plotly figure. A notebook shows it in place of the sweep."""
        from kvscope.replay.chart import chart

        return chart(self)

    def __repr__(self) -> str:
        rows = [["device blocks", "hit rate", "from device", "from host", "device evictions"]]
        for result in self:
            rates = map("{:.2%}".format, (result.hit_rate, result.share(DEVICE), result.share(HOST)))
            rows.append([_capacity(result.device_blocks), *rates, f"{result.evictions[DEVICE]:,}"])
        first = self.results[0]
        if not first.host_blocks:
            rows = [row[:2] + row[4:] for row in rows]
        notes = list(dict.fromkeys(note for result in self for note in result.notes))
        return _page([_heading(first), ""], rows, notes)

    def _ipython_display_(self) -> None:
        self.plot().show()
        print(self)


def _capacity(blocks: int | None) -> str:
    return "unbounded" if blocks is None else f"{blocks:,}"


def _heading(result: Result) -> str:
    host = f", {count(result.host_blocks, 'host block')}, {result.write_policy}" if result.host_blocks else ""
    return (
        f"{result.file}: {count(result.requests, 'request')}, {count(result.input_tokens, 'prompt token')}\n"
        f"{count(result.block_size, 'token')} a block, {result.eviction} eviction{host}"
    )


def _page(lines: list[str], rows: list[list[str]], notes: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    return "\n".join([*lines, *table, "", *(fill(text, 100) for text in [*notes, DEFINITION])])

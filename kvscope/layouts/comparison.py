"""What happens to KV that lies in one layout and is taken to be in another.

There are two ways to get it wrong. A kernel may read the bytes directly. Or a connector may make a round
trip: it reads one pool and writes another like it, both through the wrong layout, and its errors can cancel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kvscope.layouts import damage
from kvscope.layouts.layout import AXES, Layout
from kvscope.layouts.named import named_layout, positive
from kvscope.layouts.text import table

_SAMPLE = {"layers": 2, "blocks": 8, "block_size": 16, "heads": 8, "head_dim": 128, "dtype": "float16"}


@dataclass(frozen=True, repr=False)
class Comparison:
    writer: Layout
    reader: Layout

    @cached_property
    def unlike(self) -> list[str]:
        """The sizes on which the two disagree, apart from the number of blocks."""
        pairs = {"itemsize": (self.writer.itemsize, self.reader.itemsize)}
        for name in ("layer", "kv", "token", "head", "dim"):
            for kv in (1, 0):
                if self.writer.size(name, kv) != self.reader.size(name, kv):
                    pairs[name] = self.writer.size(name, kv), self.reader.size(name, kv)
        return [f"{name} {one} against {other}" for name, (one, other) in pairs.items() if one != other]

    @property
    def same(self) -> bool:
        """Whether every element is at the same byte, in the same dtype."""
        return not self.unlike and not damage.misread(self.writer, self.reader).any()

    def lands(self, **index: int) -> dict[str, int] | None:
        """What the reader takes the writer's element for, or None if it never looks there."""
        offset = self.writer.offset(index)
        try:
            return self.reader.index(offset)
        except IndexError:
            return None

    def damaged(self, tokens: int, *, round_trip: bool = False) -> list[int]:
        """The positions that arrive wrong when a sequence has this many tokens.

        Where the layouts disagree on which bytes make a block, lucky block ids may spare some of them.
        """
        positions, size = np.arange(positive("tokens", tokens)), self.writer.size("token")
        if self.unlike:
            raise ValueError(
                f"no damage is predicted for layouts of different sizes: {', '.join(self.unlike)}"
            )
        if not round_trip:
            return positions[damage.misread(self.writer, self.reader)[positions % size]].tolist()
        filled = np.minimum(tokens - positions // size * size, size)
        return positions[self._carried_by[positions % size] > filled].tolist()

    def hides(self, tokens: int, *, round_trip: bool = False) -> bool:
        """Whether a test with this many tokens would pass."""
        return not self.damaged(tokens, round_trip=round_trip)

    @cached_property
    def verdicts(self) -> list[str]:
        """The outcome in sentences."""
        if self.unlike:
            return [f"They disagree on sizes ({', '.join(self.unlike)}), so no damage is predicted."]
        if self.same:
            return ["At these sizes they put every element at the same byte, so nothing is damaged."]
        wrong = damage.misread(self.writer, self.reader)
        right = int(wrong.argmax())
        direct = f"tests of at most {_tokens(right)} pass" if right else "no token count hides the damage"
        trip = f"Copied from pool to pool through {self.reader.name} on both sides"
        return [f"Read directly as {self.reader.name}: {direct}.", f"{trip}: {self._round_trip()}."]

    @cached_property
    def _carried_by(self) -> np.ndarray:
        return damage.carried_by(self.writer, self.reader)

    def _round_trip(self) -> str:
        size = self.writer.size("token")
        counts = np.arange(1, size + 1)
        hiding = counts[np.maximum.accumulate(self._carried_by) <= counts].tolist()
        if len(hiding) == size:
            return "the errors cancel at every token count, and only what was in transit is scrambled"
        if size not in hiding:
            but = f"only these counts hide it: {str(hiding)[1:-1]}" if hiding else "no token count hides it"
            return f"they disagree on which bytes make a block, so {but}"
        example = next(
            size + count for count in (size // 3, *counts.tolist()) if count and count not in hiding
        )
        harmed = self.damaged(example, round_trip=True)
        also = f", as does a last block of {', '.join(map(str, hiding[:-1]))}" if hiding[:-1] else ""
        return (
            "the errors cancel in full blocks, "
            f"so {size}, {2 * size}, {3 * size}, ... tokens hide the damage{also}. "
            f"Any other count damages the last block: {example} tokens lose {len(harmed)}, "
            f"from position {harmed[0]}"
        )

    def _samples(self) -> Iterator[dict[str, int]]:
        """One step along each of the writer's axes in memory."""
        for kv in range(min(max(len(self.writer.parts), len(self.reader.parts)), self.writer.size("kv"))):
            start = {"kv": kv} if kv else {}
            places = dict.fromkeys(AXES, 1)
            for axis in reversed(self.writer.axes_of(kv)):
                if axis.size > 1 and not (kv and axis.name == "kv"):
                    yield start | {axis.name: places[axis.name]}
                places[axis.name] *= axis.size

    def __repr__(self) -> str:
        lines = table([("written as", str(self.writer)), ("read as", str(self.reader))])
        rows = [("the writer's", "is at byte", "which the reader takes for", "and it looks at byte")]
        for index in self._samples():
            found, there = self.lands(**index), "-"
            if all(value < self.reader.size(name, index.get("kv", 0)) for name, value in index.items()):
                there = f"{self.reader.offset(index):,}"
            if there != f"{self.writer.offset(index):,}":
                taken = "nothing" if found is None else _element(self.reader, found)
                rows.append((_element(self.writer, index), f"{self.writer.offset(index):,}", taken, there))
        if len(rows) > 1:
            lines += ["Where elements land (an axis that is not named is at 0):", *table(rows)]
        return "\n".join([f"{self.writer.name} against {self.reader.name}", *lines, *self.verdicts])

    def _repr_html_(self) -> str:
        from kvscope.widgets.layouts import comparison_html

        return comparison_html(self)


def compare(writer: Layout | str, reader: Layout | str, **sizes: Any) -> Comparison:
    """Compare the layout that bytes are in with the one that they are taken to be in.

    A name takes the sizes given here, else those of the other side, else 16 tokens of 8 heads of 128.
    """
    for side in (writer, reader):
        if not isinstance(side, Layout | str):
            raise TypeError(f"compare takes two layouts or their names, not {type(side).__name__}")
        if isinstance(side, Layout) and (not set(AXES) >= {a.name for a in side.axes} or side.size("kv") > 2):
            raise ValueError(f"compare needs axes among {', '.join(AXES)}, and a kv of 2 at most; got {side}")
    full = [side for side in (writer, reader) if isinstance(side, Layout)]
    if len(full) == 2 and sizes:
        raise TypeError(f"{', '.join(sizes)} can only size a layout that is given by name")
    sizes = (_sizes_of(full[0]) if full else _SAMPLE) | sizes
    return Comparison(*(named_layout(s, **sizes) if isinstance(s, str) else s for s in (writer, reader)))


def _sizes_of(layout: Layout) -> dict[str, Any]:
    axes = {"layers": "layer", "blocks": "block", "block_size": "token", "heads": "head", "head_dim": "dim"}
    return {"dtype": layout.dtype} | {name: layout.size(axis) for name, axis in axes.items()}


def _element(layout: Layout, index: Mapping[str, int]) -> str:
    kv = index.get("kv", 0)
    half = [layout.parts[min(kv, len(layout.parts) - 1)] or "KV"[kv]] if layout.size("kv") > 1 else []
    return " ".join([*half, *(f"{name} {index[name]}" for name in AXES if name != "kv" and index.get(name))])


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count != 1)}"

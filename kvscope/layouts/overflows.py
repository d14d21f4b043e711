"""Where a kernel that keeps its offsets in 32 bits starts to address the wrong bytes."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from kvscope.layouts.layout import Layout
from kvscope.layouts.text import table

_BASES = {"half": ("layer", "kv"), "layer": ("layer",), "pool": ()}
"""What a kernel's pointer may point at, and the axes that it has then already stepped over."""
_HEADINGS = ("from one layer's K or V", "from one layer", "from the whole pool")
_UNITS = ("elements", "bytes")


@dataclass(frozen=True, repr=False)
class Overflow:
    layout: Layout

    def first_block(self, *, unit: str = "elements", signed: bool = True, base: str = "half") -> int | None:
        """The first block with an offset that does not fit, or None if the whole pool is in reach."""
        room, outer = self._room(unit, signed, base)
        block = max((room - outer) // self.layout.axis("block").stride + 1, 0)
        return block if block < self.layout.size("block") else None

    def safe_blocks(self, *, unit: str = "elements", signed: bool = True, base: str = "half") -> int:
        """The most blocks that a pool like this can have. Strides outside the block axis grow with them."""
        room, outer = self._room(unit, signed, base)
        stride = self.layout.axis("block").stride
        return max((room + stride) // (stride + Fraction(outer, self.layout.size("block"))), 0)

    def _room(self, unit: str, signed: bool, base: str) -> tuple[int, int]:
        """The bytes in reach beyond one block's inside, and how many the axes outside the block take."""
        for name, value, choices in (("unit", unit, _UNITS), ("base", base, _BASES)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        layout = self.layout
        axes = layout.axes_of(0 if base == "half" else layout.size("kv") - 1)
        reach = [0 if axis.name in _BASES[base] else (axis.size - 1) * axis.stride for axis in axes]
        at = axes.index(layout.axis("block"))
        limit = (2 ** (31 if signed else 32) - 1) * (layout.itemsize if unit == "elements" else 1)
        return limit - sum(reach[at + 1 :]), sum(reach[:at])

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("offset in", *_HEADINGS)]
        for unit, signed in product(_UNITS, (True, False)):
            cells = []
            for base in _BASES:
                block = self.first_block(unit=unit, signed=signed, base=base)
                safe = self.safe_blocks(unit=unit, signed=signed, base=base)
                cells.append(f"safe to {safe:,} blocks" if block is None else f"overflows at block {block:,}")
            rows.append((f"{'int32' if signed else 'uint32'} {unit}", *cells))
        layout = self.layout
        title = f"32-bit offsets into {layout.name}, {layout.size('block'):,} blocks of {layout.dtype}:"
        return "\n".join([title, *table(rows)])


def overflow(layout: Layout) -> Overflow:
    """The first block at which each kind of 32-bit offset overflows."""
    if not isinstance(layout, Layout):
        raise TypeError(f"overflow takes a Layout, such as named_layout gives, not {type(layout).__name__}")
    if len(layout.digits("block")) != 1:
        raise ValueError(f"overflow needs exactly one block axis, which {layout} does not have")
    return Overflow(layout)

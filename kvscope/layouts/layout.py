"""A layout: the map between an element's logical index and its byte offset."""

from collections import deque
from collections.abc import Iterable, Mapping
from math import prod
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

AXES = ("layer", "kv", "block", "token", "head", "dim")
"""A pool's logical axes. `kv` is 0 for keys and 1 for values; `token` counts within a block."""

_Positive = Annotated[int, Meta(gt=0)]


class Axis(Struct, frozen=True, omit_defaults=True):
    """One axis in memory. Its stride is in bytes. With a `part`, such as "K", no other part has it."""

    name: str
    size: _Positive
    stride: _Positive
    part: str | None = None


class Layout(Struct, frozen=True):
    """Named axes, given in any order. `axes` has them in memory order, outermost first.

    A name that repeats is one logical axis split into digits, the most significant first. Where keys and
    values differ, the axes that they share come first and then each part's own, in the order of `kv`.
    """

    name: str
    dtype: str
    itemsize: _Positive
    axes: tuple[Axis, ...]

    def __post_init__(self) -> None:
        parts: dict[str | None, list[Axis]] = {None: []}
        for axis in self.axes:
            parts.setdefault(axis.part, []).append(axis)
        force_setattr(self, "axes", tuple(axis for axes in parts.values() for axis in _in_memory_order(axes)))

    @property
    def parts(self) -> tuple[str | None, ...]:
        """The parts' names, or just None if all values of `kv` share their axes."""
        return tuple(dict.fromkeys(axis.part for axis in self.axes if axis.part is not None)) or (None,)

    def axes_of(self, kv: int) -> tuple[Axis, ...]:
        """The axes that address keys (0) or values (1)."""
        part = self.parts[min(kv, len(self.parts) - 1)]
        return tuple(axis for axis in self.axes if axis.part in (None, part))

    def digits(self, name: str, kv: int = 0) -> tuple[Axis, ...]:
        """The axes that make up one logical axis."""
        return tuple(axis for axis in self.axes_of(kv) if axis.name == name)

    def size(self, name: str, kv: int = 0) -> int:
        """The length of a logical axis, which is 1 if the layout lacks it."""
        return prod(axis.size for axis in self.digits(name, kv))

    def axis(self, name: str) -> Axis:
        """The outermost axis of this name."""
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise ValueError(f"layout {self.name} has no axis {name!r}; it has {', '.join(self.order)}")

    @property
    def tensor_axes(self) -> tuple[Axis, ...]:
        """The axes of a tensor that holds the pool. What keys and values do not share is one flat axis."""
        shared = [axis for axis in self.axes if axis.part is None]
        if len(shared) == len(self.axes):
            return self.axes
        if shared and shared[-1].name == "kv":
            shared.pop()  # the parts follow each other, and need not be equally long
        flat = self.nbytes - _reach(shared)
        return (*shared, Axis("flat", flat // self.itemsize, self.itemsize))

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.tensor_axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.tensor_axes)

    @property
    def strides(self) -> tuple[int, ...]:
        """Strides in elements, as torch counts them."""
        return tuple(axis.stride // self.itemsize for axis in self.tensor_axes)

    @property
    def nbytes(self) -> int:
        return self.itemsize + _reach(self.axes_of(self.size("kv") - 1))

    def offset(self, index: Mapping[str, int]) -> int:
        """The byte offset of an element. An axis that is left out counts as 0."""
        total, kv = 0, max(index.get("kv", 0), 0)
        for name, value in index.items():
            self.axis(name)
            size = self.size(name, kv)
            if not 0 <= value < size:
                raise IndexError(f"{name}={value} is outside 0..{size - 1}")
            total += self.along(name, value, kv)
        return total

    def along(self, name: str, index: Any, kv: int = 0) -> Any:
        """What one axis adds to an offset, for an index or an array of them."""
        total = 0
        for axis in reversed(self.digits(name, kv)):
            index, digit = divmod(index, axis.size)
            total += digit * axis.stride
        return total

    def index(self, offset: int) -> dict[str, int]:
        """The element that holds the byte at `offset`."""
        for kv in range(len(self.parts)):
            axes, rest, digits = self.axes_of(kv), offset, {}
            for axis in sorted(axes, key=_outermost_first):
                digits[axis] = max(min(rest // axis.stride, axis.size - 1), 0)
                rest -= digits[axis] * axis.stride
            index: dict[str, int] = {}
            for axis in axes:
                index[axis.name] = index.get(axis.name, 0) * axis.size + digits[axis]
            if 0 <= rest < self.itemsize and (len(self.parts) == 1 or index.get("kv") == kv):
                return index
        raise IndexError(f"byte {offset} belongs to no element of this {self.nbytes}-byte pool")

    def __str__(self) -> str:
        groups = []
        for part in dict.fromkeys(axis.part for axis in self.axes):
            axes = (f"{axis.name} {axis.size} x {axis.stride} B" for axis in self.axes if axis.part == part)
            groups.append((f"{part}: " if part else "") + ", ".join(axes))
        return f"{self.name}, {self.dtype} ({'; '.join(groups)})"


def _outermost_first(axis: Axis) -> tuple[int, bool]:
    return -axis.stride, axis.size == 1


def _in_memory_order(axes: list[Axis]) -> list[Axis]:
    """The digits of a split axis keep their own order, since that says what each is worth."""
    digits: dict[str, deque[Axis]] = {}
    for axis in axes:
        digits.setdefault(axis.name, deque()).append(axis)
    return [digits[axis.name].popleft() for axis in sorted(axes, key=_outermost_first)]


def _reach(axes: Iterable[Axis]) -> int:
    """The offset of the last element."""
    return sum((axis.size - 1) * axis.stride for axis in axes)

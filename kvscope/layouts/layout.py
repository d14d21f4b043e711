"""A layout: the map between an element's logical index and its byte offset."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

AXES = ("layer", "kv", "block", "token", "head", "dim")
"""A pool's logical axes. `kv` is 0 for keys and 1 for values; `token` counts within a block."""

_Positive = Annotated[int, Meta(gt=0)]


class Axis(Struct, frozen=True):
    """One axis. Its stride is in bytes."""

    name: str
    size: _Positive
    stride: _Positive


class Layout(Struct, frozen=True):
    """Named axes in memory order, outermost first."""

    name: str
    dtype: str
    itemsize: _Positive
    axes: tuple[Axis, ...]

    def axis(self, name: str) -> Axis:
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise ValueError(f"layout {self.name} has no axis {name!r}; it has {', '.join(self.order)}")

    @property
    def order(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def strides(self) -> tuple[int, ...]:
        """Strides in elements, as torch counts them."""
        return tuple(axis.stride // self.itemsize for axis in self.axes)

    @property
    def nbytes(self) -> int:
        return self.itemsize + sum((axis.size - 1) * axis.stride for axis in self.axes)

    def offset(self, index: Mapping[str, int]) -> int:
        """The byte offset of an element. An axis that is left out counts as 0."""
        total = 0
        for name, value in index.items():
            axis = self.axis(name)
            if not 0 <= value < axis.size:
                raise IndexError(f"{name}={value} is outside 0..{axis.size - 1}")
            total += value * axis.stride
        return total

    def index(self, offset: int) -> dict[str, int]:
        """The element that holds the byte at `offset`."""
        index, rest = {}, offset
        for axis in self.axes:
            index[axis.name], rest = divmod(rest, axis.stride)
        if rest >= self.itemsize or any(not 0 <= index[axis.name] < axis.size for axis in self.axes):
            raise IndexError(f"byte {offset} belongs to no element of this {self.nbytes}-byte pool")
        return index

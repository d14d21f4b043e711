"""The one place where Triton kernels turn a logical index into an address."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from kvscope.layouts import Axis, Layout

if TYPE_CHECKING:
    import triton.language as tl


class Steps(NamedTuple):
    """For each axis `(stride,)`, or `(inner stride, inner size, outer stride)` if it is split."""

    layer: tuple[Any, ...]
    block: tuple[Any, ...]
    token: tuple[Any, ...]
    head: tuple[Any, ...]
    dim: tuple[Any, ...]


class Strides(NamedTuple):
    """A layout as kernels take it, in elements. `parts` has one entry, or two if keys and values differ.

    The lengths of these tuples are known when a kernel compiles, so a plain layout pays for neither.
    """

    kv: int
    parts: tuple[Steps, ...]


def kernel_strides(layout: Layout) -> Strides:
    from triton.language import constexpr

    def elements(axis: Axis) -> Any:
        # Triton only learns whether an argument is a multiple of 16, and a pack of 8 is aligned too.
        stride = axis.stride // layout.itemsize
        return constexpr(stride) if stride < 16 else stride

    def step(name: str, kv: int) -> tuple[Any, ...]:
        *outer, inner = layout.digits(name, kv)
        return (elements(inner), constexpr(inner.size), elements(outer[0])) if outer else (elements(inner),)

    parts = (Steps(*(step(name, kv) for name in Steps._fields)) for kv in range(len(layout.parts)))
    return Strides(layout.axis("kv").stride // layout.itemsize, tuple(parts))


def element_offset(
    stride: tl.tuple,
    layer: tl.tensor,
    kv: tl.tensor,
    block: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    """The offset in elements. The indices broadcast against each other."""
    offset = _within(stride.parts[0], layer, block, token, head, dim)
    if len(stride.parts) == 2:
        offset = tl.where(kv == 0, offset, _within(stride.parts[1], layer, block, token, head, dim))
    return offset + tl.cast(kv, tl.int64) * stride.kv


def _within(
    steps: tl.tuple, layer: tl.tensor, block: tl.tensor, token: tl.tensor, head: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    return (
        _along(steps.layer, layer)
        + _along(steps.block, block)
        + _along(steps.token, token)
        + _along(steps.head, head)
        + _along(steps.dim, dim)
    )


def _along(step: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Triton passes a stride under 2**31 as 32 bits, so each index is widened before it is multiplied."""
    if len(step) == 1:
        offset = tl.cast(index, tl.int64) * step[0]
    else:
        offset = tl.cast(index % step[1], tl.int64) * step[0] + tl.cast(index // step[1], tl.int64) * step[2]
    return offset

"""The one place where Triton kernels turn a logical index into an address."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import triton.language as tl


def element_offset(
    stride: tl.tuple, plane: tl.tensor, block: tl.tensor, token: tl.tensor, head: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    """The offset in elements, where `plane` is 2 * layer + kv. The indices broadcast against each other.

    Triton passes a stride under 2**31 as 32 bits, so each index is widened before it is multiplied.
    """
    return (
        tl.cast(plane // 2, tl.int64) * stride.layer
        + tl.cast(plane % 2, tl.int64) * stride.kv
        + tl.cast(block, tl.int64) * stride.block
        + tl.cast(token, tl.int64) * stride.token
        + tl.cast(head, tl.int64) * stride.head
        + tl.cast(dim, tl.int64) * stride.dim
    )

"""Between the host pool, which may have any layout, and entries, which all have the same order."""

import torch

from kvscope.kernels.pages import Pages
from kvscope.layouts import Layout


class Connector:
    """`values` are the first slots of a block, as (layer, kv, token, head, dim)."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages

    def gather(self, block: int, tokens: int) -> torch.Tensor:
        """What goes into an entry."""
        return read_block(self.pages, block, tokens)

    def scatter(self, block: int, values: torch.Tensor) -> None:
        """Put what came out of an entry into the pool."""
        write_block(self.pages, block, values)

    def scatter_layout(self) -> Layout | None:
        """The layout that `scatter` insists on, if it does. The trace holds it against the pool's."""
        return None

    def pack(self, block: int, tokens: int) -> bytes:
        return self.gather(block, tokens).contiguous().view(torch.uint8).numpy().tobytes()

    def unpack(self, block: int, data: bytes) -> None:
        sizes = self.pages.sizes
        values = torch.frombuffer(bytearray(data), dtype=self.pages.tensor.dtype)
        self.scatter(block, values.view(sizes.layer, sizes.kv, -1, sizes.head, sizes.dim))

    def size(self, tokens: int) -> int:
        """The bytes of so many slots."""
        sizes = self.pages.sizes
        return sizes.layer * sizes.kv * tokens * sizes.head * sizes.dim * self.pages.layout.itemsize


def read_block(pages: Pages, block: int, tokens: int) -> torch.Tensor:
    return pages.read(block * pages.sizes.token + torch.arange(tokens, device="cpu"))


def write_block(pages: Pages, block: int, values: torch.Tensor) -> None:
    for half, given in zip(pages.halves, values.unbind(1), strict=True):
        slots = half[:, block, : given.shape[1]]
        slots.copy_(given.reshape(slots.shape))

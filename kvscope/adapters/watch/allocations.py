"""Noticing that a pool was reallocated. A watch knows memory by its address, and misses the new one."""

from collections import Counter
from collections.abc import Sequence

import torch

from kvscope.adapters.watch.cells import Region


class Allocations:
    """The pools' memory as the block begins."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._pools = {region.tensor: region.pool for region in regions}
        self._before = self._survey()

    def replaced(self) -> list[str]:
        """The pools whose memory has moved since, or that the program has let go of."""
        now = self._survey()
        return sorted({pool for tensor, pool in self._pools.items() if self._before[tensor] != now[tensor]})

    def _survey(self) -> dict[torch.Tensor, int | None]:
        """Each tensor's address, or None if no tensor but the watch's own has its storage."""
        with torch._C.DisableTorchFunction():
            ours = Counter(tensor.untyped_storage() for tensor in self._pools)
            return {
                tensor: tensor.data_ptr() if _tensors_on(tensor) > ours[tensor.untyped_storage()] else None
                for tensor in self._pools
            }


def _tensors_on(tensor: torch.Tensor) -> int:
    """How many tensors share its storage. The storage's Python object counts as a user too."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1

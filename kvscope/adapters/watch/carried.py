"""`pool[dst] = pool[src]` is two operations with a temporary between. Joined, they are a copy."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from kvscope.adapters.watch.operations import LIFTS, Schema, Work, is_move
from kvscope.adapters.watch.selections import Selection


@dataclass
class Carried:
    """The result of the latest read, for as long as a copy in its place would be ordered just the same."""

    read: Work
    stream: Hashable | None
    tensor: torch.Tensor
    synced: bool = False

    def holds(self, tensor: Any) -> bool:
        return (
            isinstance(tensor, torch.Tensor)
            and tensor.dtype == self.tensor.dtype
            and self.shares(tensor)
            and Selection.of(tensor).squeezed() == Selection.of(self.tensor).squeezed()
        )

    def shares(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() is self.tensor.untyped_storage()

    def join(self, work: Work, schema: Schema, bound: dict[str, Any], stream: Hashable | None) -> None:
        """Make `work` a copy, if all that it does is to store the temporary."""
        alike = stream is None or (stream == self.stream and not self.synced)
        stores = len(work.touches) == 1 and work.touches[0].writes and schema.name not in LIFTS
        value = next((bound[name] for name in ("src", "source", "values") if name in bound), None)
        if alike and stores and is_move(schema, bound) and self.holds(value):
            work.moves, work.touches = [(self.read.touches[0], work.touches[0])], []
            self.read.anonymous = True

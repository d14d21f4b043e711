"""`pool[dst] = pool[src].to(device)` is several operations with temporaries between. Joined, they are a copy.

Only tensors that torch has just made are followed. A user's own buffer may be filled behind torch's back.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch

from kvscope.adapters.watch.operations import LIFTS, Call, Touch, Work, is_move
from kvscope.adapters.watch.selections import Selection, narrowing


class Cargo(NamedTuple):
    """What a temporary holds: element for element, what `source` selects."""

    read: Work
    source: Touch
    place: Selection
    dtype: torch.dtype
    syncs: int  # how many there had been


class Carried:
    def __init__(self) -> None:
        self.cargo: WeakKeyDictionary[torch.UntypedStorage, Cargo] = WeakKeyDictionary()
        self.syncs = 0
        self._latest: Work | None = None

    def holds(self, tensors: Iterable[torch.Tensor]) -> bool:
        return any(
            tensor.layout is torch.strided and tensor.untyped_storage() in self.cargo for tensor in tensors
        )

    def lift(self, call: Call, work: Work, result: Any) -> None:
        """After an operation on a pool."""
        if call.name in LIFTS and len(work.touches) == 1 and not call.written:
            work.open, self._latest = True, work
            self._keep(result, work, work.touches[0])

    def follow(self, call: Call, result: Any) -> None:
        """After an operation on no pool."""
        if call.name in ("clone", "_to_copy", "_pin_memory") and (found := self._find(call.args[0])):
            self._keep(result, found.read, found.source)
        self.forget(call.written)

    def join(self, call: Call, work: Work, stream: Hashable | None) -> None:
        """Make `work` a copy, if all that it does is to store a temporary."""
        if not (call.schema and is_move(call.schema, call.bound)) or call.name in LIFTS:
            return
        value = next((call.bound[name] for name in ("src", "source", "values") if name in call.bound), None)
        if len(work.touches) == 1 and work.touches[0].writes and (found := self._find(value)):
            work.moves, work.touches = [(found.source, work.touches[0])], []
            # A host that stores it with no sync has not waited for it, and races as a direct copy would.
            work.staged = stream is not None or self.syncs != found.syncs
            found.read.anonymous = True

    def overwrite(self, work: Work) -> None:
        """A temporary stands for its source only until that changes."""
        for view in (touch.view for touch in work.all if touch.writes):
            for storage, cargo in list(self.cargo.items()):
                if isinstance(view, str) or view.meets(cast(Selection, cargo.source.view)):
                    del self.cargo[storage]

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout is torch.strided:
                self.cargo.pop(tensor.untyped_storage(), None)

    def release(self) -> None:
        """Let the latest read be emitted. It was held back in case it was no request's, but a copy's."""
        if latest := self._latest:
            latest.open, self._latest = False, None

    def _keep(self, result: torch.Tensor, read: Work, source: Touch) -> None:
        if type(result) is torch.Tensor and result.layout is torch.strided and result.numel():
            cargo = Cargo(read, source, Selection.of(result), result.dtype, self.syncs)
            self.cargo[result.untyped_storage()] = cargo

    def _find(self, tensor: Any) -> Cargo | None:
        """The cargo of a temporary, or of a slice or a transposition of one."""
        if not (isinstance(tensor, torch.Tensor) and self.holds([tensor])):
            return None
        cargo = self.cargo[tensor.untyped_storage()]
        narrow = tensor.dtype == cargo.dtype and narrowing(cargo.place, Selection.of(tensor))
        if not narrow:
            return None
        return cargo._replace(source=replace(cargo.source, pick=partial(_then, cargo.source.pick, narrow)))


def _then(pick: Any, narrow: Any, view: Selection, indices: Any) -> Any:
    return narrow(pick(view, indices) if pick else view)

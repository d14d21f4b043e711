"""Noticing that a pool is used where no access is recorded: on another thread, or in a custom operator."""

import threading
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from kvscope.adapters.watch.operations import Call, tensors_in
from kvscope.analysis.words import quoted

if TYPE_CHECKING:
    from kvscope.adapters.watch.tap import Tap

__kvscope_plumbing__ = True

OTHER_THREAD = "Another thread"

# Methods that touch no element. `__get__` stands for attributes, such as `shape`.
_METADATA = {
    *("__get__", "__len__", "size", "stride", "dim", "numel", "nelement", "element_size", "storage_offset"),
    *("is_contiguous", "is_pinned", "is_floating_point", "get_device", "record_stream"),
}


class Bystander(TorchFunctionMode):
    """While it is entered, any use of a pool's elements is a gap. `who` begins that gap's sentence."""

    def __init__(self, tap: "Tap", who: str) -> None:
        super().__init__()
        self.tap, self.who = tap, who

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if self.tap.journals and not self.tap.muted and name not in _METADATA:
            in_place = (name.endswith("_") and name != "__getitem__") or kwargs.keys() & {"out", "inplace"}
            is_view = not in_place and any(map(self.tap.regions, tensors_in([result])))
            if not is_view:
                self.saw([*args, *kwargs.values()])
        return result

    def saw(self, arguments: list[Any]) -> None:
        for regions in filter(None, map(self.tap.regions, tensors_in(arguments))):
            pool = quoted(regions[0].pool)
            self.tap.incomplete(f"{self.who} used the pool {pool}, and was not followed.", regions)


def run_operator(tap: "Tap", call: Call) -> Any:
    """Run a custom operator that is given no pool. It may still find one, through a global."""
    with torch._C._EnableTorchFunction(), Bystander(tap, f'The operator "{call.function.overloadpacket}"'):
        # A plain call would itself go to the mode, which is then off for all that runs inside.
        return torch._C._dispatch_call_boxed(call.function._handle, *call.args, **call.kwargs)


def follow_new_threads(tap: "Tap") -> AbstractContextManager[object]:
    """torch's modes hold for one thread, and can be entered only from it. So each new one gets its own."""
    start = threading.Thread.start

    def start_followed(thread: Any) -> None:
        run = thread.run

        def run_followed() -> None:
            del thread.run
            with Bystander(tap, OTHER_THREAD):
                run()

        if tap.here:
            thread.run = run_followed
        start(thread)

    return patch.object(threading.Thread, "start", start_followed)

"""The two places where torch lets a tool see calls. Both hold for one thread only."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kvscope.adapters.watch.cells import Region
from kvscope.adapters.watch.cpu import CpuDevice
from kvscope.analysis.words import quoted

if TYPE_CHECKING:
    from kvscope.adapters.watch.tap import Tap

__kvscope_plumbing__ = True

_LOOKS = ("tolist", "__repr__", "__format__")
_ADDRESSES = ("data_ptr", "untyped_storage")
_ESCAPES = (*_ADDRESSES, "numpy", "__array__", "__dlpack__")
_NAMES = {getattr(torch.Tensor, name): name for name in ("cpu", "to", *_LOOKS, *_ESCAPES)}


class Operators(TorchDispatchMode):
    """Every operation that reaches a kernel."""

    def __init__(self, tap: "Tap") -> None:
        super().__init__()
        self.tap = tap

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is off anyway, and shielding each call from it is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.tap.operate(self, func, args, kwargs or {})


class Methods(TorchFunctionMode):
    """The tensor methods that reach memory, or would sync, without any such operation."""

    def __init__(self, tap: "Tap") -> None:
        super().__init__()
        self.tap = tap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tap, kwargs = _NAMES.get(func), self.tap, kwargs or {}
        if name is None or tap.muted:
            return func(*args, **kwargs)
        regions = tap.regions(args[0])
        if regions and name in _LOOKS:
            tap.look(args[0])
        elif name in _ESCAPES and not regions:
            with tap.aside():
                tap.carried.forget(args[:1])
        elif name in _ESCAPES:
            self._hand_out(name, regions)
        run = partial(func, *args, **kwargs)
        if isinstance(tap.device, CpuDevice) and name not in _ADDRESSES:
            return tap.device.method(name, run, regions)
        return run()

    def _hand_out(self, method: str, regions: list[Region]) -> None:
        pool, at = regions[0].pool, self.tap.at()
        sentence = f"At {at}, `{method}` hands out the memory of {quoted(pool)} to code outside torch."
        for journal in self.tap.watching(regions):
            if method == "untyped_storage":  # mostly asked for its size
                journal.recording.unobserved(sentence)
            elif method == "data_ptr":
                journal.raw_addresses.setdefault(pool, sentence)
            else:
                journal.recording.incomplete(sentence)

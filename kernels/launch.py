"""How a kernel reaches its device. Triton is imported by the first launch on a GPU, and never on a CPU."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch

Thunk = Callable[[], None]
Submit = Callable[[Thunk], None]


def run_now(thunk: Thunk) -> None:
    thunk()


def has_triton() -> bool:
    return find_spec("triton") is not None


def has_matrix_units(device: torch.device) -> bool:
    """Whether a 16-bit `tl.dot` uses them. Triton does not use a T4's."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def dispatch(
    submit: Submit, device: torch.device, triton: Callable[..., None], twin: Callable[..., None], *args: Any
) -> None:
    """Submit one of two functions with the same parameters, whichever suits `device`."""
    submit(partial(triton if _uses_triton(device) else twin, *args))


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`. Triton's tiles come in no other size."""
    return 1 << (least - 1).bit_length()


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


class Kernel:
    """A Triton kernel whose module can be imported without Triton.

    Triton compiles a variant for each mix of integers that are 1 or multiples of 16, and of pointers that
    are 16-byte aligned. Parameters named in `varying` change between launches, and are left out of that.
    """

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        self._function = function
        self._varying = varying

    @cached_property
    def jitted(self) -> Any:
        if not has_triton():
            raise RuntimeError("kvscope needs Triton to run on CUDA, and it is not installed; use the CPU")
        return _jit(self._function, do_not_specialize=self._varying)

    def launch(self, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        """Launch on the current stream of the first argument's device."""
        if all(grid):
            # Triton launches on the current device, wherever its arguments are. From 3.9 it also warns
            # unless it is told whether to fuse multiply-adds.
            with torch.cuda.device_of(args[0]):
                self.jitted[grid](*args, **constants, enable_fp_fusion=True)


def kernel(*, varying: tuple[str, ...]) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, varying=varying)


def _uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _jit(function: Callable[..., Any], **options: Any) -> Any:
    """`triton.jit` for a copy of `function` that sees `tl`, and its module's integers and functions."""
    import triton
    import triton.language as tl

    scope = {"__name__": function.__module__, "tl": tl}
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int):
            scope[name] = tl.constexpr(value)
        elif isinstance(value, FunctionType):
            scope[name] = _jit(value)
    copy = FunctionType(function.__code__, scope)
    copy.__annotations__ = {
        name: tl.constexpr for name, hint in function.__annotations__.items() if hint == "tl.constexpr"
    }
    return triton.jit(copy, **options)

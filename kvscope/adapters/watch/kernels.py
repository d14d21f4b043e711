"""Kernels whose insides cannot be seen: the user says once which argument holds their slots."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvscope.adapters.watch.operations import Declared, Touch, Work, as_tensor, tensors_in
from kvscope.adapters.watch.selections import Selection

Arguments = str | Mapping[str, str] | None


@dataclass(frozen=True)
class Declaration:
    reads: Arguments
    writes: Arguments
    blocks: bool
    lengths: str | None
    layer: str | None
    copy: bool


_declarations: WeakKeyDictionary[Any, Declaration] = WeakKeyDictionary()


def declare(
    kernel: Any,
    *,
    reads: Arguments = None,
    writes: Arguments = None,
    unit: str = "slot",
    lengths: str | None = None,
    layer: str | None = None,
    copy: bool = False,
) -> None:
    """Say, for every watch, which slots a Triton kernel or a custom torch operator touches.

    `reads` and `writes` name the argument that holds the slots, or with `unit="block"` the blocks. That holds
    for each pool that the kernel is given; a dict {pool argument: slots argument} tells them apart. `lengths`
    names the count of tokens in each row of what it reads, and `layer` the number of the layer that it works
    on. With `copy=True`, it moves what it reads to what it writes.
    """
    key, names = _identify(kernel)
    if unit not in ("slot", "block"):
        raise ValueError(f'unit must be "slot" or "block", not {unit!r}')
    if not (reads and writes if copy else reads or writes):
        raise ValueError("a copy needs both reads= and writes=" if copy else "give reads=, writes= or both")
    for given in reads, writes, lengths, layer:
        for name in given.values() if isinstance(given, Mapping) else [given] * (given is not None):
            if name not in names:
                raise ValueError(f"{key.__name__} has no argument {name!r}; it has {', '.join(names)}")
    _declarations[key] = Declaration(reads, writes, unit == "block", lengths, layer, copy)


def declaration_of(key: Any) -> Declaration | None:
    return _declarations.get(key)


def triton_classes() -> list[type]:
    """Every launch goes through the `run` of one of these, also under autotuning."""
    if find_spec("triton") is None:
        return []
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    return [JITFunction, InterpretedFunction]


def plan(
    declaration: Declaration,
    bound: dict[str, Any],
    pooled: Callable[[torch.Tensor], Any],
    names: set[str],
    at: str,
) -> tuple[Work, list[str]]:
    """A launch's accesses, and the pool arguments that the declaration leaves out."""
    pools = {name: list(filter(pooled, tensors_in([value]))) for name, value in bound.items()}
    left = {name for name, tensors in pools.items() if tensors}
    layer = bound.get(declaration.layer or "")
    if isinstance(layer, torch.Tensor):
        raise TypeError(f"the layer, {declaration.layer!r}, must be a number and not a tensor")
    how = Declared(declaration.blocks, layer)

    def touches(arguments: Arguments, writes: bool) -> Iterator[Touch]:
        given = dict.fromkeys(pools, arguments) if isinstance(arguments, str) else arguments or {}
        lengths = [] if writes or declaration.copy or not declaration.lengths else [declaration.lengths]
        for pool, index in given.items():
            left.discard(pool)
            if any(bound.get(name) is None for name in (index, *lengths)):
                continue
            indices = [as_tensor(bound[name]) for name in (index, *lengths)]
            if pool in pools:
                yield from (Touch(writes, Selection.of(tensor), indices, how) for tensor in pools[pool])
            elif pool in names:
                yield Touch(writes, pool, indices, how)

    reads, writes = list(touches(declaration.reads, False)), list(touches(declaration.writes, True))
    if declaration.copy and len(reads) == len(writes):
        return Work(at, moves=list(zip(reads, writes, strict=True))), sorted(left)
    return Work(at, reads + writes, anonymous=declaration.copy), sorted(left)


def _identify(kernel: Any) -> tuple[Any, list[str]]:
    """What a launch is known by, and its arguments' names."""
    operator = getattr(kernel, "_opoverload", kernel)  # torch.library.custom_op wraps one
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0])
    if isinstance(operator, torch._ops.OpOverload):
        return operator.overloadpacket, [argument.name for argument in operator._schema.arguments]
    if not hasattr(kernel, "arg_names"):
        raise TypeError(f"expected a @triton.jit kernel or a torch.ops operator, not {kernel!r}")
    while hasattr(kernel, "arg_names"):  # autotuners and heuristics wrap it
        kernel = kernel.fn
    return kernel, list(inspect.signature(kernel).parameters)


def may_index(bound: dict[str, Any]) -> bool:
    """Whether an operator is given integers, and so may touch only some of its tensors' elements."""
    numbers = (v for value in bound.values() for v in (value if isinstance(value, list) else [value]))
    return any(type(number) is int for number in numbers) or not all(
        tensor.is_floating_point() for tensor in tensors_in(bound.values())
    )

"""Pickling for a rank's process, which cannot import what a notebook cell or a function has defined.

Such classes and functions go by value, with the globals that they use. These bytes pass only between a
process and its own children, which run the same interpreter.
"""

import dis
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any


def pack(value: object) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise TypeError(
            f"this cannot be sent to the ranks' processes: {error}. A part takes along the globals that its "
            "methods use; if it needs that object, define the part in a module that the ranks can import"
        ) from None
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._globals: dict[int, dict[str, Any]] = {}  # so that functions of one module still share theirs

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, staticmethod | classmethod):
            return type(value), (value.__func__,)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        if not isinstance(value, type | FunctionType) or _importable(value):
            return NotImplemented
        # Each is made empty and then filled, since a class and its methods refer to each other.
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in ("__dict__", "__weakref__")}
            members["__qualname__"] = value.__qualname__
            return type(value), (value.__name__, value.__bases__, {}), members, None, None, _fill_class
        scope = self._globals.setdefault(id(value.__globals__), {"__name__": value.__module__})
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = {}
        for number, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):  # not yet assigned
                cells[number] = cell.cell_contents
        state = (used, cells, value.__defaults__, value.__kwdefaults__)
        return _new_function, (marshal.dumps(value.__code__), scope), state, None, None, _fill_function


def _importable(value: type | FunctionType) -> bool:
    if value.__module__ in ("__main__", "builtins"):
        return value.__module__ == "builtins"
    try:
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    except (KeyError, AttributeError):
        return False


def _names(code: CodeType) -> Iterator[str]:
    """The globals that code loads. Its other names are attributes, which a global may happen to share."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _new_function(data: bytes, scope: dict[str, Any]) -> FunctionType:
    code = marshal.loads(data)
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    used, cells, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for number, value in cells.items():
        function.__closure__[number].cell_contents = value


def _fill_class(kind: type, members: dict[str, Any]) -> None:
    for name, value in members.items():
        setattr(kind, name, value)

"""Running a student's class so that an exception or an endless loop ends in one plain sentence.

The limit is kept by a trace function, since Windows has no alarm signal. It travels with the class, so it
also holds in a pipeline's processes.
"""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from time import monotonic
from traceback import walk_tb
from types import FrameType, FunctionType
from typing import Any

__kvscope_plumbing__ = True

TICKS, CALLS = 2_000_000, 1_000
"""What a class may use in one run: instructions of its own, and calls from the engine."""
SECONDS = 20
"""The longest that one call may take."""


class PartError(Exception):
    """Its text is for the student, and reaches the check as the trace's `error` line."""


class _Spent(BaseException):
    """Not an Exception, so that a student's `except` does not swallow it."""


class _Watch:
    def __init__(self, methods: Iterable[FunctionType]) -> None:
        # By the method's name: a class that is sent to another process loses the name of its cell.
        self.sources = {one.__name__: linecache.getlines(one.__code__.co_filename) for one in methods}
        self.ticks, self.calls = TICKS, CALLS
        self.deadline: float | None = None

    def wrap(self, method: FunctionType) -> Callable[..., Any]:
        def enter(frame: FrameType, *_: object) -> Any:
            if frame.f_globals is not method.__globals__:
                return None
            frame.f_trace_opcodes = True  # `while True: pass` never begins a new line
            return self._tick

        @wraps(method)
        def watched(*args: Any, **options: Any) -> Any:
            name = method.__name__
            if self.deadline is not None:  # one of its methods calls another
                return method(*args, **options)
            self.calls -= 1
            if self.calls < 0:
                raise PartError(
                    f"Your {name} never let the run finish: the engine asked it again and again, and got no "
                    "further. Does it refuse something that it should allow?"
                )
            previous, self.deadline = sys.gettrace(), monotonic() + SECONDS
            sys.settrace(enter)
            try:
                return method(*args, **options)
            except PartError:
                raise
            except _Spent as error:
                stopped = f"was stopped{self._line(error, method)}. Is that an endless loop?"
                raise PartError(f"Your {name} never let the run finish, and {stopped}") from None
            except (Exception, SystemExit) as error:
                raised = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise PartError(f"Your {name} failed{self._line(error, method)}, with {raised}") from None
            finally:
                sys.settrace(previous)
                self.deadline = None

        return watched

    def _tick(self, *_: object) -> Any:
        self.ticks -= 1
        if self.ticks < 0 or (self.deadline and monotonic() > self.deadline):
            raise _Spent
        return self._tick

    def _line(self, error: BaseException, method: FunctionType) -> str:
        for frame, number in reversed(list(walk_tb(error.__traceback__))):
            if frame.f_globals is method.__globals__ and frame.f_code.co_name in self.sources:
                text = "".join(self.sources[frame.f_code.co_name][number - 1 : number]).strip()
                return f" at line {number}" + (f" ({text})" if text else "")
        return ""


def own_methods(part: type) -> dict[str, FunctionType]:
    """Those that `part` does not inherit from kvscope."""
    own = [base for base in reversed(part.__mro__) if not base.__module__.startswith("kvscope.")]
    return {name: value for base in own for name, value in vars(base).items() if inspect.isfunction(value)}


def guarded(part: type, base: type, withheld: Iterable[str]) -> type:
    """`part`, watched for one run. The engine's own version of each `withheld` method is out of its reach."""

    def refusal(name: str) -> Callable[..., None]:
        def refuse(*args: Any, **options: Any) -> None:
            raise PartError(
                f"That leaves {name} to the engine's own code, which is right. Write it yourself."
            )

        return refuse

    methods = own_methods(part)
    watch = _Watch(methods.values())
    without = type(base.__name__, (base,), {name: refusal(name) for name in withheld})
    wrapped: dict[str, Any] = {name: watch.wrap(method) for name, method in methods.items()}
    return type(part.__name__, (part, without), {**wrapped, "__module__": part.__module__})

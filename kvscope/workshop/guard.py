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

LINES, CALL_COST, SECONDS = 400_000, 40, 30
"""What a class may spend on one run. A right solution needs under a tenth of it."""


class PartError(Exception):
    """Its text is for the student, and reaches the check as the trace's `error` line."""


class _Spent(BaseException):
    """Not an Exception, so that a student's `except` does not swallow it."""


class _Watch:
    def __init__(self, methods: Iterable[FunctionType]) -> None:
        self.sources = {m.__code__.co_filename: linecache.getlines(m.__code__.co_filename) for m in methods}
        self.left = LINES
        self.deadline: float | None = None

    def wrap(self, method: FunctionType) -> Callable[..., Any]:
        @wraps(method)
        def watched(*args: Any, **options: Any) -> Any:
            def enter(frame: FrameType, *_: object) -> Any:
                return self._tick if frame.f_globals is method.__globals__ else None

            self.left -= CALL_COST  # the loop may be the engine's, which keeps asking and gets nowhere
            self.deadline = self.deadline or monotonic() + SECONDS
            previous = sys.gettrace()
            sys.settrace(enter)
            try:
                return method(*args, **options)
            except PartError:
                raise
            except _Spent as error:
                raise PartError(
                    f"Your {method.__name__} never let the run finish, and was stopped{self._line(error)}. "
                    "Does it loop for ever, or give an answer that makes the engine ask again and again?"
                ) from None
            except (Exception, SystemExit) as error:
                raised = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise PartError(f"Your {method.__name__} failed{self._line(error)}, with {raised}") from None
            finally:
                sys.settrace(previous)

        return watched

    def _tick(self, *_: object) -> Any:
        self.left -= 1
        if self.left < 0 or monotonic() > (self.deadline or 0):
            raise _Spent
        return self._tick

    def _line(self, error: BaseException) -> str:
        for frame, number in reversed(list(walk_tb(error.__traceback__))):
            if (lines := self.sources.get(frame.f_code.co_filename)) is not None:
                text = "".join(lines[number - 1 : number]).strip()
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

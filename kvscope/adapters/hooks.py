"""Wrapping a method of someone else's object, so that it behaves as before whatever the hooks do."""

from collections.abc import Callable
from functools import wraps
from traceback import walk_tb
from types import MethodType
from typing import Any, Protocol

__kvscope_plumbing__ = True


class Overseer(Protocol):
    """Says whether hooks still run, and is told what goes wrong in them and between them."""

    stopped: str | None

    def fail(self, error: BaseException) -> None: ...

    def engine_raised(self, error: BaseException) -> None: ...


def wrap(
    owner: Any,
    method: str,
    before: Callable[..., Any] | None,
    after: Callable[..., object] | None,
    overseer: Overseer,
    counts: Callable[..., bool] = lambda error, *args: True,
) -> Callable[[], None]:
    """Put hooks around a method of an instance or a class. Returns what takes them off again.

    `counts(error, *args)` says whether the overseer is to hear of an error that the method raises.
    """
    original = getattr(owner, method, None)
    if not callable(original):
        kind = owner if isinstance(owner, type) else type(owner)
        raise ValueError(f"{kind.__module__}.{kind.__qualname__} has no method {method!r}")
    own = vars(owner).get(method)
    # Its class may be patched later, and that must still take effect.
    inherited = not (own or isinstance(owner, type)) and getattr(original, "__self__", None) is owner

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        memo = None
        if before and not overseer.stopped:
            try:
                memo = before(*args, **kwargs)
            except BaseException as error:
                overseer.fail(error)
        try:
            run = MethodType(getattr(type(owner), method), owner) if inherited else original
            result = run(*args, **kwargs)
        except BaseException as error:
            reporter = overseer if counts(error, *args) else None
            if reporter is not None and _reporters_passed(error, overseer) == 1:
                overseer.engine_raised(error)
            raise
        if after and not overseer.stopped:
            try:
                after(memo, result, *args, **kwargs)
            except BaseException as error:
                overseer.fail(error)
        return result

    def unhook() -> None:
        # Under someone else's wrapper ours has to stay, and it does nothing.
        if vars(owner).get(method) is hooked:
            setattr(owner, method, own) if own else delattr(owner, method)

    setattr(owner, method, hooked)
    return unhook


def _reporters_passed(error: BaseException, overseer: Overseer) -> int:
    """Read from its traceback: a later exception may get its `id`, and to keep it would keep its frames."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__) if frame.f_globals is globals())
    return sum(frame.f_locals.get("reporter") is overseer for frame in frames)

"""Wrapping a method of someone else's object, so that it behaves as before whatever the hooks do."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any, Protocol
from uuid import uuid4

__kvscope_plumbing__ = True


class HookUser(Protocol):
    """A recording. It says whether hooks still run, and is told what goes wrong in them and between them."""

    stopped: str | None

    def fail(self, error: BaseException) -> None: ...

    def engine_raised(self, error: BaseException) -> None: ...

    def on_close(self, action: Callable[[], object]) -> None: ...


_marks: "weakref.WeakKeyDictionary[HookUser, str]" = weakref.WeakKeyDictionary()
"""The attribute that each recording sets on an exception that it has been told of."""


@dataclass
class _Hooks:
    recording: HookUser
    before: Callable[..., Any] | None
    after: Callable[..., object] | None
    counts: Callable[..., bool]

    def report(self, error: BaseException) -> None:
        """Once, however many hooks it passes. To remember the exception would keep its frames alive."""
        mark = _marks.setdefault(self.recording, f"kvscope_{uuid4().hex}")
        if mark not in vars(error):
            vars(error)[mark] = True
            self.recording.engine_raised(error)


@dataclass
class _Patch:
    owner: Any
    method: str
    wrapper: Callable[..., Any]
    replaced: Any  # None if the owner only inherited the method
    withdrawn: bool = False

    def lift(self) -> None:
        """A wrapper that lies under another has to wait until that one is lifted."""
        if not self.withdrawn or vars(self.owner).get(self.method) is not self.wrapper:
            return
        if self.replaced is None:
            delattr(self.owner, self.method)
            return
        setattr(self.owner, self.method, self.replaced)
        if isinstance(below := getattr(self.replaced, "kvscope_patch", None), _Patch):
            below.lift()


def replace(owner: Any, method: str, wrapper: Any) -> Callable[[], None]:
    """Put a function in a method's place. Returns what undoes that, which does not keep `owner` alive."""
    wrapper.kvscope_patch = _Patch(owner, method, wrapper, vars(owner).get(method))
    setattr(owner, method, wrapper)
    reference = weakref.ref(wrapper.kvscope_patch)

    def withdraw() -> None:
        if patch := reference():
            patch.withdrawn = True
            patch.lift()

    return withdraw


def wrap(
    owner: Any,
    method: str,
    before: Callable[..., Any] | None,
    after: Callable[..., object] | None,
    recording: HookUser,
    counts: Callable[..., bool] = lambda error, *args: True,
) -> Callable[[], None]:
    """Put hooks around a method of an instance or a class. Returns what takes them off again.

    `counts(error, *args)` says whether the recording is to hear of an error that the method raises.
    An instance keeps its hooks alive. A class, which would keep them and their engine for ever, does not:
    its hooks last only as long as the result does.
    """
    original, on_class = getattr(owner, method, None), isinstance(owner, type)
    if not callable(original):
        kind = owner if on_class else type(owner)
        raise ValueError(f"{kind.__module__}.{kind.__qualname__} has no method {method!r}")
    # Its class may be patched later, and that must still take effect.
    inherited = not (on_class or method in vars(owner)) and getattr(original, "__self__", None) is owner
    kept = _Hooks(recording, before, after, counts)
    find: Callable[[], _Hooks | None] = weakref.ref(kept) if on_class else lambda: kept

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        run = MethodType(getattr(type(owner), method), owner) if inherited else original
        if (hooks := find()) is None:
            return run(*args, **kwargs)
        memo, recording = None, hooks.recording
        if hooks.before and not recording.stopped:
            try:
                memo = hooks.before(*args, **kwargs)
            except BaseException as error:
                recording.fail(error)
        try:
            result = run(*args, **kwargs)
        except BaseException as error:
            if hooks.counts(error, *args):
                hooks.report(error)
            raise
        if hooks.after and not recording.stopped:
            try:
                hooks.after(memo, result, *args, **kwargs)
            except BaseException as error:
                recording.fail(error)
        return result

    withdraw = replace(owner, method, hooked)
    if not on_class:
        return withdraw
    weakref.finalize(kept, withdraw)

    def unhook(_kept: _Hooks = kept) -> None:
        withdraw()

    return unhook


def hook_command(
    recording: HookUser,
    owner: Any,
    method: str,
    before: Callable[..., Any] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """`recording.hook`, for a method whose errors go back to a client while the engine goes on."""
    recording.on_close(wrap(owner, method, before, after, recording, counts=lambda *_: False))


def record_errors(
    recording: HookUser, owner: Any, method: str, ours: Callable[..., bool] = lambda *args: True
) -> None:
    """Record what a method raises. An interrupt or an exit there only stops the engine."""

    def counts(error: BaseException, *args: Any) -> bool:
        return isinstance(error, Exception) and ours(*args)

    recording.on_close(wrap(owner, method, None, None, recording, counts))

"""What the workshop's notebooks import: their lessons, and a small view."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvscope.workshop.basics import CountingTiers as CountingTiers
    from kvscope.workshop.course import board as board
    from kvscope.workshop.course import lesson as lesson
    from kvscope.workshop.course import prompt as prompt

# Lazy, since `kvscope lab --check` lives here and must report a torch that cannot be imported.
_HOMES = {"CountingTiers": "basics", "board": "course", "lesson": "course", "prompt": "course"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(_HOMES)

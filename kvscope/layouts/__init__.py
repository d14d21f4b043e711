"""Pool layouts as data: the one description that kernels, checks and the stride pane all read.

The tools for triage load on first use, so that opening a trace does not wait for numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvscope.layouts.layout import AXES, Axis, Layout

if TYPE_CHECKING:
    from kvscope.layouts.catalog import CATALOG
    from kvscope.layouts.comparison import compare
    from kvscope.layouts.identification import identify
    from kvscope.layouts.named import named_layout
    from kvscope.layouts.overflows import overflow

__all__ = ["AXES", "CATALOG", "Axis", "Layout", "compare", "identify", "named_layout", "overflow"]

_HOMES = {
    "CATALOG": "catalog",
    "compare": "comparison",
    "identify": "identification",
    "named_layout": "named",
    "overflow": "overflows",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Pool layouts as data: the one description that kernels, checks and the stride pane all read."""

from kvscope.layouts.layout import AXES, Axis, Layout
from kvscope.layouts.named import ORDERS, named_layout

__all__ = ["AXES", "ORDERS", "Axis", "Layout", "named_layout"]

"""Pool layouts as data: the one description that kernels, checks and the stride pane all read."""

from kvscope.layouts.catalog import CATALOG
from kvscope.layouts.layout import AXES, Axis, Layout
from kvscope.layouts.named import named_layout

__all__ = ["AXES", "CATALOG", "Axis", "Layout", "named_layout"]

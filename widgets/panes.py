"""One pane of a debugger, as a widget of its own."""

import anywidget
import ipywidgets
import traitlets

from kvscope.widgets.page import widget_module


class Pane(anywidget.AnyWidget):
    """Shares its debugger's cursor and selection. Set `controls` to False to leave out the step buttons."""

    _esm = widget_module()
    key = traitlets.Unicode().tag(sync=True)
    pane = traitlets.Unicode().tag(sync=True)
    controls = traitlets.Bool(True).tag(sync=True)
    # Referring to the debugger makes a front end that loads widgets on demand load that one too.
    debugger = traitlets.Instance(ipywidgets.Widget).tag(sync=True, **ipywidgets.widget_serialization)

    def __repr__(self) -> str:
        return f"<kvscope {self.pane} pane>" if self.pane else ""

"""Jupyter keeps every open widget for ever. This one is open only while some cell shows it."""

from typing import Any

import anywidget
import ipywidgets
from IPython import get_ipython

from kvscope import live


def close_widget(widget: ipywidgets.Widget) -> None:
    """With its layout, which is a widget too."""
    if widget.comm is not None:
        widget.layout.close()
        ipywidgets.Widget.close(widget)
        del widget._trait_values["layout"]
        widget._model_id = None


def _after_cell(result: Any) -> None:
    for watcher in [*live.watchers]:
        if isinstance(watcher, Transient):
            watcher.after_cell(result)
    cell = cell_of(result)
    for widget in [*_connected]:
        if widget._shown_now:
            widget._cells.add(cell)
        elif cell:
            widget._cells.discard(cell)  # running a cell again has cleared its outputs
        widget._shown_now = False
        if not widget._cells:
            widget.disconnect()


def cell_of(result: Any) -> str:
    return getattr(getattr(result, "info", None), "cell_id", None) or ""


class Transient(anywidget.AnyWidget):
    def __init__(self, **traits: Any) -> None:
        self._cells: set[str] = set()
        self._shown_now = False
        super().__init__(**traits)
        shell = get_ipython()
        if shell and _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)

    def open(self) -> None:
        """`Widget.__init__` calls this. The browser is told of the widget only once it needs `model_id`."""

    @property
    def model_id(self) -> str:
        if self.comm is None:
            super().open()
            _connected.add(self)
            self.on_connect()
        self._shown_now = True
        return str(self.comm.comm_id)

    def on_connect(self) -> None:
        """Called once the browser has been told of the widget."""

    def after_cell(self, result: Any) -> None:
        """Called after each cell, while the widget is among `live.watchers`."""

    def disconnect(self) -> None:
        _connected.discard(self)
        close_widget(self)


_connected: set[Transient] = set()

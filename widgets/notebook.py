"""A debugger's outputs in a notebook, kept current so that the saved notebook steps with no kernel."""

from typing import Any

from IPython import get_ipython
from IPython.display import display, update_display

from kvscope.widgets.page import data_html, view_html

_FALLBACK = "This kvscope view needs JavaScript. Trust the notebook, or run the cell again."


def expression_for(trace: Any, source: Any, path: str | None) -> str | None:
    """Python that gives this trace in the notebook, for the code that a view copies."""
    shell = get_ipython()
    for name, value in list(shell.user_ns.items()) if shell else ():
        if name.startswith("_") or not name.isidentifier():
            continue
        if value is trace:
            return str(name)
        if value is source and source is not None:
            return f"{name}.trace"
        if type(value).__module__ == "kvscope.widgets.debugger" and getattr(value, "trace", None) is trace:
            return f"{name}.trace"
    return None if path is None else f"kvscope.load({path!a})"


def _split(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The window is large and seldom changes, so it gets an output of its own."""
    return [{"_window": data["_window"]}, {name: data[name] for name in data if name != "_window"}]


class Outputs:
    """Widget outputs do not survive reopening a notebook, and HTML does. The widget is only the link."""

    def __init__(self, key: str, panes: list[str] | None) -> None:
        self._panes = panes
        self._key = key
        self._saved: list[dict[str, Any]] = []

    @property
    def shown(self) -> bool:
        return bool(self._saved)

    def show(self, data: dict[str, Any], text: str, link: Any) -> None:
        self._saved = _split(data)
        for number, part in enumerate(self._saved):
            display(self._bundle(part), raw=True, display_id=f"{self._key}-{number}")
        display({"text/html": view_html(self._key, _FALLBACK, self._panes), "text/plain": text}, raw=True)
        display(link)

    def save(self, data: dict[str, Any]) -> None:
        for number, (part, saved) in enumerate(zip(_split(data), self._saved, strict=False)):
            if part != saved:
                self._saved[number] = part
                update_display(self._bundle(part), raw=True, display_id=f"{self._key}-{number}")

    def _bundle(self, part: dict[str, Any]) -> dict[str, str]:
        return {"text/html": data_html(self._key, part), "text/plain": ""}

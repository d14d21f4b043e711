"""A debugger's outputs in a notebook, kept current so that the saved notebook steps with no kernel."""

from typing import Any

from IPython.display import display, update_display

from kvscope.widgets.page import data_html, view_html

_FALLBACK = "This kvscope view needs JavaScript. Trust the notebook, or run the cell again."


def _split(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The window is large and seldom changes, so it gets an output of its own."""
    return [{"_window": data["_window"]}, {name: data[name] for name in data if name != "_window"}]


class Outputs:
    """Widget outputs do not survive reopening a notebook, and HTML does. The widget is only the link."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._saved: list[dict[str, Any]] = []

    def show(self, data: dict[str, Any], text: str, link: Any) -> None:
        self._saved = _split(data)
        for number, part in enumerate(self._saved):
            display(self._bundle(part), raw=True, display_id=f"{self._key}-{number}")
        display({"text/html": view_html(self._key, _FALLBACK), "text/plain": text}, raw=True)
        display(link)

    def save(self, data: dict[str, Any]) -> None:
        for number, (part, saved) in enumerate(zip(_split(data), self._saved, strict=False)):
            if part != saved:
                self._saved[number] = part
                update_display(self._bundle(part), raw=True, display_id=f"{self._key}-{number}")

    def _bundle(self, part: dict[str, Any]) -> dict[str, str]:
        return {"text/html": data_html(self._key, part), "text/plain": ""}

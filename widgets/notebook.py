"""A debugger's outputs in a notebook, kept current so that the saved notebook steps with no kernel."""

from typing import Any

from IPython.display import display, update_display

from kvscope.widgets.page import data_html, view_html

_FALLBACK = "This kvscope view needs JavaScript. Trust the notebook, or run the cell again."


class Outputs:
    """Widget outputs do not survive reopening a notebook, and HTML does. The widget is only the link."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._saved: dict[str, Any] | None = None

    def show(self, data: dict[str, Any], text: str, link: Any) -> None:
        self._saved = data
        display(self._data(), raw=True, display_id=self._key)
        display({"text/html": view_html(self._key, _FALLBACK), "text/plain": text}, raw=True)
        display(link)

    def save(self, data: dict[str, Any]) -> None:
        if self._saved is not None and data != self._saved:
            self._saved = data
            update_display(self._data(), raw=True, display_id=self._key)

    def _data(self) -> dict[str, str]:
        return {"text/html": data_html(self._key, self._saved or {}), "text/plain": ""}

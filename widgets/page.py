"""The view's JavaScript and CSS as one script, and as HTML that needs no kernel and no network."""

import json
import re
from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

PANES = ("blocks", "tree", "timeline", "strides")

_STATIC = Path(__file__).parent / "static"
_SHEETS = ("style", "controls", "toolbar", "blocks", "tree", "timeline", "strides")
_IMPORT = re.compile(r'^import \{([^}]*)\} from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:async )?(?:function|const|class) (\w+))", re.MULTILINE)


def check_panes(panes: Iterable[str] | None) -> list[str] | None:
    if panes is None:
        return None
    names = [panes] if isinstance(panes, str) else list(dict.fromkeys(panes))
    if not names or any(name not in PANES for name in names):
        raise ValueError(f"panes takes one or more of {', '.join(PANES)}; got {panes!r}")
    return names


def _literal(value: Any) -> str:
    """JSON that cannot end the script element that it stands in."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


@cache
def _modules(entry: str) -> str:
    """Statements that define `modules`. A notebook cannot fetch modules, so each becomes a function."""
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        source = (_STATIC / f"{name}.js").read_text("utf-8")
        for _, needed in _IMPORT.findall(source):
            if needed not in modules:
                add(needed)
        body = _EXPORT.sub("", _IMPORT.sub(r"const {\1} = modules.\2;", source))
        modules[name] = (
            f"modules.{name} = (() => {{\n{body}\nreturn {{{', '.join(_EXPORT.findall(source))}}};\n}})();"
        )

    add(entry)
    return "\n".join(["const modules = {};", *modules.values()])


@cache
def _style() -> str:
    return "".join((_STATIC / f"{name}.css").read_text("utf-8") for name in _SHEETS)


def _script() -> str:
    """Statements that define `app`."""
    return f"{_modules('app')}\nconst app = modules.app; app.addStyle({_literal(_style())});"


def widget_module() -> str:
    return f"{_script()}\nexport default app.widget;"


def data_html(key: str, data: dict[str, Any]) -> str:
    """An invisible output with what the view shows, so that it can be replaced without redrawing the view."""
    saved = f"(globalThis.kvscopeSaved ??= {{}})[{_literal(key)}] ??= {{}}"
    return f"<script>Object.assign({saved}, {_literal(data)});</script>"


def view_html(key: str, fallback: str, panes: list[str] | None = None) -> str:
    """The view that draws what `data_html` gave under the same key: all its panes, or those named."""
    place = "document.currentScript.previousElementSibling"
    start = f"app.mountSaved({place}, {_literal(key)}, {_literal(panes)});"
    program = f'(() => {{\n"use strict";\n{_script()}\n{start}\n}})();'
    return f"<div>{escape(fallback)}</div><script>{program}</script>"


def figure_html(module: str, data: dict[str, Any], fallback: str) -> str:
    """An output that a module's `mount` draws from `data` alone."""
    start = f"modules.{module}.mount(document.currentScript.previousElementSibling, {_literal(data)});"
    program = f'(() => {{\n"use strict";\n{_modules(module)}\n{start}\n}})();'
    return f"<style>{_style()}</style><div><pre>{escape(fallback)}</pre></div><script>{program}</script>"

"""`%load_ext kvscope`, and the `%%kvscope` cell magic."""

import ast
import threading
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand, output_can_be_silenced
from IPython.display import display

from kvscope import live
from kvscope.widgets.debugger import Debugger, debug

MOST_VIEWS = 4


class _Cell:
    """Opens a view for each engine or recorder as soon as it does something."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.views: list[Debugger] = []
        self.skipped = False
        self._namespace = namespace
        self._name = name
        self._thread = threading.current_thread()

    def on_activity(self, source: Any) -> None:
        # A listener that an earlier cell left running is not this cell's doing.
        if threading.current_thread() is not self._thread or any(view.follows(source) for view in self.views):
            return
        if len(self.views) == MOST_VIEWS:
            self.skipped = True
            return
        self.views.append(debug(source))
        if self._name:
            self._namespace[self._name] = self.views[0]
        display(self.views[-1])


def _execute(shell: Any, cell: str) -> Any:
    """Run a cell's body and return its last value. `shell.run_cell` would swallow its exceptions."""
    source = "\n" + shell.transform_cell(cell)  # for the magic's own line, so that line numbers match
    name = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1, raw_code=source)
    body = shell.transform_ast(ast.parse(source, name)).body
    last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
    exec(compile(ast.Module(body, []), name, "exec"), shell.user_global_ns, shell.user_ns)
    return last and eval(compile(ast.Expression(last), name, "eval"), shell.user_global_ns, shell.user_ns)


def load_ipython_extension(shell: Any) -> None:
    @no_var_expand
    @output_can_be_silenced
    def kvscope(line: str, cell: str) -> Any:
        """Run the cell, and show each engine that it uses, live. `%%kvscope NAME` names the first view."""
        name = line.strip()
        if name and not name.isidentifier():
            raise UsageError(f"%%kvscope takes a variable name for the view, or nothing; got {name!r}")
        watcher = _Cell(shell.user_ns, name)
        live.watchers.add(watcher)
        try:
            result = _execute(shell, cell)
        finally:
            live.watchers.discard(watcher)
        if not watcher.views:
            print("kvscope: no engine or recorder did anything in this cell, so there is nothing to show.")
        if watcher.skipped:
            print(f"kvscope: only {MOST_VIEWS} engines are shown; kvscope.debug(engine) shows another.")
        return result

    shell.register_magic_function(kvscope, "cell")


def unload_ipython_extension(shell: Any) -> None:
    del shell.magics_manager.magics["cell"]["kvscope"]

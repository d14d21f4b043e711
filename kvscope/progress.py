"""A progress bar for a terminal or a notebook."""

import sys
from typing import Any


def progress_bar(what: str, unit: str, *, total: int | None = None, wanted: bool = True) -> Any:
    """It is text even in a notebook, where a widget would read "model not found" once that is reopened."""
    from tqdm import tqdm

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    in_notebook = hasattr(shell, "kernel")
    shown = wanted and (in_notebook or sys.stderr.isatty())
    stream = sys.stdout if in_notebook else sys.stderr  # a notebook shows stderr in red
    return tqdm(total=total, desc=what, unit=unit, leave=False, disable=not shown, file=stream)

"""The source line behind an event.

A module that only passes operations on sets `__kvscope_plumbing__ = True`, and its callers get the credit.
"""

import sys
from functools import lru_cache
from pathlib import Path
from types import FrameType

__kvscope_plumbing__ = True

PUBLIC_PACKAGES = ("kvscope", "vllm", "sglang")
"""Their files are named from the package's folder on, and exports keep that."""


def caller(libraries: tuple[str, ...] = ()) -> str:
    """The nearest line outside plumbing and these top-level packages, as "file:line"."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        "__kvscope_plumbing__" in frame.f_globals
        or (libraries and frame.f_globals.get("__name__", "").partition(".")[0] in libraries)
    ):
        frame = frame.f_back
    return _place(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=4096)
def _place(filename: str, line: int) -> str:
    # Traces get shared, so they name no more of a path than is needed to find the file.
    path = Path(filename)
    for package in PUBLIC_PACKAGES:
        home = getattr(sys.modules.get(package), "__file__", None)
        if home and path.is_relative_to(folder := Path(home).parent):
            return f"{package}/{path.relative_to(folder).as_posix()}:{line}"
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(filename)
    return f"{cell[1] if cell else path.name}:{line}"

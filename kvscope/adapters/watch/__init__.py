"""The user's own torch code as a source of traces. Start reading at `watching.py`, then `tap.py`."""

from kvscope.adapters.watch.watching import watch

__all__ = ["watch"]

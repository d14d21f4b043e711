"""A hybrid model that needs no download: the built-in weights, with two layers' attention windowed."""

import os
from dataclasses import replace

from kvscope.engine.engine import Engine
from kvscope.engine.models import Model

BUILTIN_WINDOW = "builtin-window"
WINDOWS = (16, None, 16, None)


class WindowedEngine(Engine):
    """An engine that also knows the model "builtin-window"."""

    def _load(self, model: str | os.PathLike[str] | None) -> Model:
        if model != BUILTIN_WINDOW:
            return super()._load(model)
        builtin = super()._load(None)
        builtin.network.windows = list(WINDOWS)
        return replace(builtin, name=BUILTIN_WINDOW)

"""The random workloads, on the built-in weights with some layers windowed."""

from random import Random
from unittest.mock import patch

from workloads import random_settings, run_workload

import kvscope
from kvscope.engine.windows.split import span

SHAPES = [(6, None, 6, None), (None, 9, 9, 9), (16, None, None, None), (3, None, 11, None), (1, 1, None, 1)]


def engine_with(windows):
    class Hybrid(kvscope.Engine):
        def _load(self, model):
            loaded = super()._load(model)
            loaded.network.windows = list(windows)
            return loaded

    return Hybrid


def run_hybrid(seed, **overrides):
    """As `run_workload`. The window pool ranges from the least that one request needs to room for several."""
    rng, windows = Random(f"window:{seed}"), SHAPES[seed % len(SHAPES)]
    least = span(windows, overrides.get("block_size") or random_settings(Random(seed))["block_size"])
    options = {
        "window_blocks": rng.choice([least, least + 1, 2 * least, 3 * least, 6 * least, None]),
        "attention": rng.choice(["paged", "gather"]),
    }
    with patch.object(kvscope, "Engine", engine_with(windows)):
        return run_workload(seed, **options | overrides)


def copies(trace):
    return {(copy.src, copy.dst, copy.reason) for _, copy in trace.events("copy")}

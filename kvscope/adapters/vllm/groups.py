"""vLLM's cache groups. They draw on one set of blocks, and each is a pool of its own in the log."""

import re
from dataclasses import dataclass
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.layouts import layout_of
from kvscope.log import events as ev

__kvscope_plumbing__ = True

KINDS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "local",
}
"""The managers that keep position p in entry p // block_size of a table."""


@dataclass(eq=False)
class Group:
    number: int
    manager: Any
    kind: str
    reach: int  # the tokens of a window or of a local chunk
    layers: list[int]
    heads: list[int]
    suffix: str = ""

    def __post_init__(self) -> None:
        self.size: int = self.manager.block_size

    def name(self, tier: str) -> str:
        return tier + self.suffix

    def first_read(self, position: int) -> int:
        """The first position that the token at `position` attends to."""
        if self.kind == "window":
            return max(0, position + 1 - self.reach)
        return position - position % self.reach if self.reach else 0

    def slots(self, blocks: list[int]) -> list[int]:
        return [slot for block in blocks for slot in range(block * self.size, (block + 1) * self.size)]


def declare(scheduler: Any, recording: Recording) -> list[Group]:
    """Declare a device pool for each group that can be modelled, and say which cannot."""
    cache = scheduler.kv_cache_manager
    configs = scheduler.kv_cache_config.kv_cache_groups
    groups = []
    for number, manager in enumerate(cache.coordinator.single_type_managers):
        kind = next(base.__name__ for base in type(manager).__mro__ if base.__module__.startswith("vllm."))
        config = configs[number]
        # By 0.36, a group has a spec for each layer, and its window has moved to the manager.
        specs = getattr(config, "kv_cache_specs", None)
        spec = next(iter(specs.values()), None) if specs is not None else config.kv_cache_spec
        params = config.manager_config.params if specs is not None else manager
        replayed = getattr(params, "bounded_replay", False) or getattr(params, "rebuilt_by_replay", False)
        if kind not in KINDS or replayed or manager.block_pool is not cache.block_pool:
            recording.incomplete(f"Cache group {number} ({kind}) was not followed.")
            continue
        reach = getattr(params, "sliding_window", 0) or getattr(params, "attention_chunk_size", 0)
        heads = list(range(getattr(spec, "num_kv_heads", 1)))
        group = Group(number, manager, KINDS[kind], reach, _numbers(config.layer_names), heads)
        group.suffix = f".{number}-{group.kind}" if len(configs) > 1 else ""
        groups.append(group)
        pool, blocks = group.name("gpu"), cache.block_pool.num_gpu_blocks
        layout, ndim = layout_of(scheduler, config.layer_names, spec)
        if layout is None:
            recording.unobserved(f"The layout of {pool} is unknown: no tensor in reach is of a known kind.")
        sink = [cache.block_pool.null_block.block_id]
        recording.emit(ev.Pool(pool, blocks, group.size, "device", group.layers, heads, sink, layout, ndim))
    return groups


def _numbers(layer_names: list[str]) -> list[int]:
    found = (re.search(r"\d+", name) for name in layer_names)
    return sorted({int(number[0]) if number else place for place, number in enumerate(found)}) or [0]

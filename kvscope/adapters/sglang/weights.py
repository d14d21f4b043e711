"""Updates of the model's weights. An adapter gets a new `lora_id` each time it is loaded."""

from typing import Any

from kvscope.adapters.hooks import hook_command
from kvscope.adapters.sglang.cache import Cache

__kvscope_plumbing__ = True

LOADERS = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
)
"""Each returns whether it succeeded, and a message."""


def follow(scheduler: Any, cache: Cache) -> None:
    runner = scheduler.tp_worker.model_runner

    def changed(updater: Any) -> None:
        if updater is runner.weight_updater:
            for pool in cache.pools:
                cache.backlog.add(pool.outdate)

    def loaded(_: None, result: tuple[bool, str], updater: Any, *args: Any, **kwargs: Any) -> None:
        if result[0]:
            changed(updater)

    def ending(updater: Any, *, run_post_load: bool) -> None:
        if run_post_load:  # a trainer wrote straight into the tensors
            changed(updater)

    kind = type(runner.weight_updater)  # its instances are frozen
    for method in LOADERS:
        hook_command(cache.recording, kind, method, after=loaded)
    hook_command(cache.recording, kind, "end_weight_update", before=ending)

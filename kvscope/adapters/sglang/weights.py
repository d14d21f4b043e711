"""Updates of the model's weights. An adapter gets a new `lora_id` each time it is loaded."""

from typing import Any

from kvscope.adapters.engines import Weights, listen
from kvscope.adapters.recording import Recording
from kvscope.adapters.sglang.cache import allocator_of

__kvscope_plumbing__ = True

LOADERS = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
)
"""Each returns whether it succeeded, and a message."""


def follow(scheduler: Any, recording: Recording) -> None:
    tree = scheduler.tree_cache

    def holds_kv() -> bool:
        pools = [allocator_of(tree)]
        if tree.cache_controller:
            pools.append(tree.cache_controller.mem_pool_host)
        return any(pool.available_size() < pool.size for pool in pools)

    def loaded(_: None, result: tuple[bool, str], *args: Any, **kwargs: Any) -> None:
        if result[0]:
            weights.changed()

    def ending(updater: Any, *, run_post_load: bool) -> None:
        if run_post_load:  # a trainer wrote straight into the tensors
            weights.changed()

    def running(batch: Any, *args: Any, **kwargs: Any) -> None:
        if batch.reqs:
            weights.runs()

    weights = Weights(recording, holds_kv)
    kind = type(scheduler.tp_worker.model_runner.weight_updater)  # its instances are frozen
    for method in LOADERS:
        listen(recording, kind, method, after=loaded)
    listen(recording, kind, "end_weight_update", before=ending)
    recording.hook(tree, "reset", after=lambda *_: weights.flushed())
    recording.hook(scheduler, "run_batch", before=running)

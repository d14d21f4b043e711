"""What the scheduler never hears of: errors in the workers, new weights, and the engine's shutdown.

A scheduler has no link to its EngineCore, so these hooks go on classes, and ask whose call it is.
"""

import sys
from typing import Any

from kvscope.adapters.engines import listen, record_errors
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.observer import Observer
from kvscope.adapters.vllm.requests import adapter_of

__kvscope_plumbing__ = True

CORE, CLIENT = "vllm.v1.engine.core", "vllm.v1.engine.core_client"
STEPPING = (
    (CORE, "EngineCore", "step"),
    (CORE, "EngineCore", "step_with_batch_queue"),
    (CORE, "EngineCoreProc", "run_busy_loop"),
    (CORE, "DPEngineCoreProc", "run_busy_loop"),
    (CLIENT, "InprocClient", "get_output"),
)
"""Whatever goes wrong in a worker is raised in one of these."""

NEW_WEIGHTS = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")
"""The workers' methods that change the model."""


def follow(observer: Observer, core: Any) -> None:
    """`core` is the scheduler's EngineCore, or None."""
    scheduler, recording, weights = observer.scheduler, observer.recording, observer.weights

    def ours(obj: Any, *_: Any) -> bool:
        return getattr(getattr(obj, "engine_core", obj), "scheduler", None) is scheduler

    for module, name, method in STEPPING:
        if kind := _class(module, name):
            record_errors(recording, kind, method, ours)
    if hasattr(core, "step_fn"):  # a method that was bound before its class was hooked
        record_errors(recording, core, "step_fn")

    def called(obj: Any, method: Any, *_: Any, **__: Any) -> None:
        if ours(obj) and method in NEW_WEIGHTS:
            weights.changed()

    def added(obj: Any, lora_request: Any) -> None:
        if ours(obj) and lora_request.load_inplace:
            weights.changed(adapter_of(lora_request))

    def removed(obj: Any, lora_id: int) -> None:
        for adapter in weights.used:
            if ours(obj) and isinstance(adapter, tuple) and adapter[0] == lora_id:
                weights.changed(adapter)

    if kind := _class(CORE, "EngineCore"):
        listen(recording, kind, "collective_rpc", called)
        listen(recording, kind, "add_lora", added)
        listen(recording, kind, "remove_lora", removed)


def close_at_shutdown(scheduler: Any, recording: Recording) -> None:
    """vLLM kills its engine a few seconds after asking it to stop, and the workers are stopped first."""

    def close(core: Any) -> None:
        if getattr(core, "scheduler", None) is scheduler:
            recording.close()

    if kind := _class(CORE, "EngineCore"):
        recording.hook(kind, "shutdown", before=close)


def _class(module: str, name: str) -> Any:
    """None if vLLM has not imported it, as in a script that drives a scheduler by hand."""
    return getattr(sys.modules.get(module), name, None)

"""What the scheduler never hears of: errors in the workers, new weights, and the engine's shutdown.

A scheduler has no link to its EngineCore. If only the scheduler was given, as in a server, these hooks go
on classes, and ask whose call it is.
"""

import sys
from collections.abc import Callable
from typing import Any

from kvscope.adapters.hooks import hook_command, record_errors
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.observer import Observer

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

    def called(method: Any, *_: Any, **__: Any) -> None:
        if method in NEW_WEIGHTS:
            weights.changed()

    def added(lora_request: Any) -> None:
        if lora_request.load_inplace:
            weights.changed(lora_request.lora_int_id)

    def removed(lora_id: int) -> None:
        weights.changed(lora_id)

    commands: dict[str, Callable[..., None]] = {
        "collective_rpc": called,
        "add_lora": added,
        "remove_lora": removed,
    }
    if core is not None:
        for method in "step", "step_with_batch_queue", "step_fn", "post_step", "run_busy_loop":
            if hasattr(core, method):
                record_errors(recording, core, method)
        for method, hook in commands.items():
            hook_command(recording, core, method, hook)
        return

    def ours(obj: Any, *_: Any) -> bool:
        return getattr(getattr(obj, "engine_core", obj), "scheduler", None) is scheduler

    def if_ours(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda obj, *args, **kwargs: hook(*args, **kwargs) if ours(obj) else None

    for module, name, method in STEPPING:
        if kind := _class(module, name):
            record_errors(recording, kind, method, ours)
    if kind := _class(CORE, "EngineCore"):
        for method, hook in commands.items():
            hook_command(recording, kind, method, if_ours(hook))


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

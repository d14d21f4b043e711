"""vLLM, as its scheduler sees it. docs/vllm.md says what is observed and what is inferred."""

import sys
from collections.abc import Callable
from typing import Any

from kvscope.adapters.engines import hooking, is_a, record_new
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.observer import TESTED, Observer

__kvscope_plumbing__ = True


def attach(obj: Any, recording: Recording) -> None:
    """Record an `LLM`, an `LLMEngine`, an `EngineCore` or a `Scheduler`, from between two of its steps."""
    scheduler = _scheduler(obj)
    with hooking("vllm", TESTED):
        recording.rank = scheduler.parallel_config.data_parallel_index
        Observer(scheduler, recording)


def install(start: Callable[[], Recording]) -> None:
    """Record every scheduler that this process makes from now on."""
    # Not EngineCore: in a server, its constructor is already running when it loads the plugins.
    with hooking("vllm", TESTED):
        from vllm.v1.core.sched.scheduler import Scheduler

    record_new([Scheduler], start, _attach_until_shutdown)


def _attach_until_shutdown(scheduler: Any, recording: Recording) -> None:
    """vLLM kills its engine a few seconds after asking it to stop, and the workers are stopped first."""

    def close(core: Any) -> None:
        if getattr(core, "scheduler", None) is scheduler:
            recording.close()

    attach(scheduler, recording)
    if module := sys.modules.get("vllm.v1.engine.core"):
        recording.hook(module.EngineCore, "shutdown", before=close)


def _scheduler(obj: Any) -> Any:
    inner = obj
    # LLM, LLMEngine, its client, EngineCore
    for part in "llm_engine", "engine_core", "engine_core", "scheduler":
        inner = getattr(inner, part, inner)
    if hasattr(inner, "kv_cache_manager") and hasattr(inner, "schedule"):
        return inner
    if is_a(inner, "EngineCoreClient"):
        raise ValueError(
            f"this {type(obj).__name__} has its scheduler in another process. Run the program under "
            "`kvscope record -o FILE -- COMMAND` or, for an LLM, set VLLM_ENABLE_V1_MULTIPROCESSING=0 first"
        )
    raise TypeError(f"attach takes vLLM's LLM, LLMEngine, EngineCore or Scheduler, not {type(obj).__name__}")

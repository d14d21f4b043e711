"""vLLM, as its scheduler sees it. docs/vllm.md says what is observed and what is inferred."""

import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm.observer import Observer

__kvscope_plumbing__ = True


def attach(obj: Any, recording: Recording) -> None:
    """Record an `LLM`, an `LLMEngine`, an `EngineCore` or a `Scheduler`, from between two of its steps."""
    Observer(_scheduler(obj), recording)


def install(start: Callable[[], Recording]) -> None:
    """Record every scheduler that this process makes from now on."""
    # Not EngineCore: in a server, its constructor is already running when it loads the plugins.
    from vllm.v1.core.sched.scheduler import Scheduler

    construct = Scheduler.__init__

    @wraps(construct)
    def recorded(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        construct(scheduler, *args, **kwargs)
        try:
            recording = start()
        except Exception:
            logging.getLogger("kvscope").exception("kvscope: cannot record this vLLM, which goes on as usual")
            return
        with recording.guard():
            recording.rank = scheduler.parallel_config.data_parallel_index
            attach(scheduler, recording)
            _close_at_shutdown(scheduler, recording)

    Scheduler.__init__ = recorded


def _close_at_shutdown(scheduler: Any, recording: Recording) -> None:
    """vLLM kills its engine a few seconds after asking it to stop, and the workers are stopped first."""

    def close(core: Any) -> None:
        if getattr(core, "scheduler", None) is scheduler:
            recording.close()

    if module := sys.modules.get("vllm.v1.engine.core"):
        recording.hook(module.EngineCore, "shutdown", before=close)


def _scheduler(obj: Any) -> Any:
    inner = obj
    # LLM, LLMEngine, its client, EngineCore
    for part in "llm_engine", "engine_core", "engine_core", "scheduler":
        inner = getattr(inner, part, inner)
    if hasattr(inner, "kv_cache_manager") and hasattr(inner, "schedule"):
        return inner
    if any(kind.__name__ == "EngineCoreClient" for kind in type(inner).__mro__):
        raise ValueError(
            f"this {type(obj).__name__} has its scheduler in another process. Run the program under "
            "`kvscope record -o FILE -- COMMAND` or, for an LLM, set VLLM_ENABLE_V1_MULTIPROCESSING=0 first"
        )
    raise TypeError(f"attach takes vLLM's LLM, LLMEngine, EngineCore or Scheduler, not {type(obj).__name__}")

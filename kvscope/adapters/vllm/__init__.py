"""vLLM, as its scheduler sees it. docs/vllm.md says what is observed and what is inferred."""

from collections.abc import Callable
from typing import Any

from kvscope.adapters.engines import hooking, is_a, record_new
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm import core
from kvscope.adapters.vllm.observer import TESTED, Observer

__kvscope_plumbing__ = True


def attach(obj: Any, recording: Recording) -> None:
    """Record an `LLM`, an `LLMEngine`, an `EngineCore` or a `Scheduler`, from between two of its steps."""
    scheduler, owner = _scheduler(obj)
    with hooking("vllm", TESTED):
        recording.rank = scheduler.parallel_config.data_parallel_index
        core.follow(Observer(scheduler, recording), owner)


def install(start: Callable[[], Recording]) -> None:
    """Record every scheduler that this process makes from now on."""
    # Not EngineCore: in a server, its constructor is already running when it loads the plugins.
    with hooking("vllm", TESTED):
        from vllm.v1.core.sched.scheduler import Scheduler

    record_new([Scheduler], start, _attach_until_shutdown)


def _attach_until_shutdown(scheduler: Any, recording: Recording) -> None:
    attach(scheduler, recording)
    core.close_at_shutdown(scheduler, recording)


def _scheduler(obj: Any) -> tuple[Any, Any]:
    """The scheduler, and the EngineCore that has it, if that was given."""
    inner = obj
    # LLM, LLMEngine, its client, EngineCore
    for part in "llm_engine", "engine_core", "engine_core":
        inner = getattr(inner, part, inner)
    owner, inner = (inner, inner.scheduler) if hasattr(inner, "scheduler") else (None, inner)
    if hasattr(inner, "kv_cache_manager") and hasattr(inner, "schedule"):
        return inner, owner
    if is_a(inner, "EngineCoreClient"):
        raise ValueError(
            f"this {type(obj).__name__} has its scheduler in another process. Run the program under "
            "`kvscope record -o FILE -- COMMAND` or, for an LLM, set VLLM_ENABLE_V1_MULTIPROCESSING=0 first"
        )
    raise TypeError(f"attach takes vLLM's LLM, LLMEngine, EngineCore or Scheduler, not {type(obj).__name__}")

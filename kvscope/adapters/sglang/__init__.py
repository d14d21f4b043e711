"""Recording SGLang. docs/sglang.md says what is seen, what is inferred, and what is not observed."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kvscope.adapters.engines import hooking, is_a, record_new, version
from kvscope.adapters.hooks import record_errors
from kvscope.adapters.recording import Recording
from kvscope.adapters.sglang import weights
from kvscope.adapters.sglang.batches import Batches
from kvscope.adapters.sglang.cache import Cache, allocator_of, refusal
from kvscope.adapters.sglang.calls import Calls
from kvscope.adapters.sglang.host import Host

__kvscope_plumbing__ = True

TESTED = ("1.0.1",)


def attach(obj: Any, recording: Recording) -> None:
    """Record a Scheduler, or a cache that is driven without one."""
    tree = _followed(obj)
    with hooking("sglang", TESTED):
        _hook(obj, tree, recording)


def _hook(obj: Any, tree: Any, recording: Recording) -> None:
    allocator, scheduled = allocator_of(tree), tree is not obj
    group = "ranks"
    if scheduled:
        recording.rank, group = _place(obj)
    settings = {
        "version": version("sglang"),
        "cache": type(tree).__name__,
        "core": type(getattr(tree, "tree_core", tree)).__name__,
        "allocator": type(allocator).__name__,
        "page_size": tree.page_size,
        "tokens": allocator.size,
        "scheduler": scheduled,
    }
    recording.begin("sglang", settings, TESTED)
    for what in _unfollowed(tree, obj if scheduled else None):
        recording.incomplete(f"{what} was not followed.")

    if scheduled:
        # A recording may begin inside the loop, too late for a hook on it.
        for method in "run_event_loop", "ingest_requests":
            record_errors(recording, obj, method)
    cache = Cache(tree, recording, group, batched=scheduled)
    source = Batches(obj, cache) if scheduled else Calls(cache)
    if scheduled:
        weights.follow(obj, cache)
    if tree.cache_controller:
        Host(cache)
    elif hasattr(tree, "init_hicache"):
        recording.hook(tree, "init_hicache", after=lambda *args, **kwargs: Host(cache))

    def close() -> None:
        if recording.raised:
            cache.backlog.drain()  # the device may never answer again
        elif not recording.stopped:
            cache.settle()
            if source.idle():
                cache.end()
            cache.backlog.drain(wait=True)

    recording.on_close(close)


def _unfollowed(tree: Any, scheduler: Any) -> Iterator[str]:
    """The caches that are in use besides that of full attention."""
    if tree.supports_swa():
        yield "The sliding-window pool"
    if tree.supports_mamba():
        yield "The pool of recurrent (Mamba) state"
    if scheduler and scheduler.draft_worker is not None and scheduler.spec_algorithm.has_draft_kv():
        yield "The draft model's KV"
    if scheduler and scheduler.uocr_runtime is not None:
        yield "The KV that Unlimited-OCR copies between a document's windows"


def install(start: Callable[[], Recording]) -> None:
    """Record every scheduler that this process makes from now on, and every cache made without one."""
    with hooking("sglang", TESTED):
        from sglang.srt.mem_cache.radix_cache import RadixCache
        from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    kinds = [RadixCache, UnifiedRadixCache]
    # A scheduler's process starts in this module. No other should pay for importing it.
    if module := sys.modules.get("sglang.srt.managers.scheduler"):
        kinds.append(module.Scheduler)
    # A cache with no allocator is one that a scheduling policy keeps of waiting prompts.
    record_new(kinds, start, _attach_until_stopped, lambda obj: obj.token_to_kv_pool_allocator is not None)


def _attach_until_stopped(obj: Any, recording: Recording) -> None:
    """Ctrl-C ends a server's schedulers wherever they are, even in a hook. That leaves no gap."""

    def stop(*args: Any) -> None:
        recording.stopped = recording.stopped or "the server was stopped"
        signal.default_int_handler(*args)

    attach(obj, recording)
    on_main_thread = threading.current_thread() is threading.main_thread()
    if (
        is_a(obj, "Scheduler")
        and on_main_thread
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        signal.signal(signal.SIGINT, stop)


def _followed(obj: Any) -> Any:
    """The cache. Raises ValueError if it is of a kind that cannot be followed."""
    tree = _cache_of(obj)
    with hooking("sglang", TESTED):
        cause = refusal(tree)
    if cause:
        raise ValueError(cause)
    return tree


def _cache_of(obj: Any) -> Any:
    if is_a(obj, "Scheduler"):
        return obj.tree_cache
    if is_a(obj, "BasePrefixCache"):
        return obj
    if is_a(obj, "EngineBase", "Runtime", "TokenizerManager"):
        raise ValueError(
            f"this {type(obj).__name__} has its scheduler in another process. "
            "Run the program under `kvscope record -o FILE -- COMMAND`"
        )
    raise TypeError(
        f"attach takes SGLang's Scheduler, UnifiedRadixCache or RadixCache, not {type(obj).__name__}"
    )


def _place(scheduler: Any) -> tuple[int, str]:
    """A rank that no other process of the server has, and the group that serves the same requests."""
    from sglang.srt.runtime_context import get_parallel

    at = get_parallel()
    replica = at.dp_rank or 0
    world = replica // at.attn_dp_size  # attention replicas share one world, and have its ranks
    # Decisions are compared by their number, so ranks that were attached at different batches must not be.
    since = f" from batch {scheduler.forward_ct}" if scheduler.forward_ct else ""
    return (world * at.pp_size + at.pp_rank) * at.tp_size + at.tp_rank, f"replica {replica}{since}"

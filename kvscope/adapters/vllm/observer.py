"""The hooks on the scheduler itself: steps, and the life of a request."""

import sys
from types import FrameType
from typing import Any

from kvscope.adapters.engines import version
from kvscope.adapters.recording import Recording
from kvscope.adapters.vllm import offload
from kvscope.adapters.vllm.blocks import EXTERNAL, Blocks, ids
from kvscope.adapters.vllm.groups import declare
from kvscope.adapters.vllm.requests import Requests, Tracked
from kvscope.adapters.vllm.steps import Steps
from kvscope.adapters.vllm.tier import IN_FLIGHT
from kvscope.adapters.vllm.weights import Weights
from kvscope.log import events as ev

__kvscope_plumbing__ = True

TESTED = ("0.36.0", "0.30.0", "0.25.1")


class Observer:
    def __init__(self, scheduler: Any, recording: Recording) -> None:
        self.scheduler, self.recording = scheduler, recording
        recording.begin("vllm", _settings(scheduler), TESTED)
        recording.name(IN_FLIGHT)  # so that no request gets this name
        groups = declare(scheduler, recording)
        self.requests = Requests(scheduler, recording)
        for request_id in scheduler.requests:
            self.requests[request_id]
        connector, self.weights = scheduler.connector, Weights(recording)
        offloads = offload.modelled(connector)
        self.blocks = Blocks(scheduler, recording, groups, self.requests, self.weights, offloads)
        self.tier, self.emit = self.blocks.tier, self.blocks.emit
        if scheduler.vllm_config.model_config.is_diffusion:
            recording.incomplete("A diffusion model's reads and writes were not followed.")
            groups = []
        self.steps = Steps(scheduler, self.tier, groups, self.requests)
        self.offload = None
        if offloads:
            self.offload = offload.Offload(connector, recording, self.blocks)
        elif connector is not None:
            self.emit(ev.Pool(EXTERNAL, 0, scheduler.block_size, "external"))
            recording.incomplete(
                f'The connector "{type(connector).__name__}" was not followed. Its hits are adopted blocks.'
            )
        if scheduler.num_lookahead_tokens:
            recording.incomplete("The draft model's KV was not followed.")

        recording.on_close(self._end)
        hook = recording.hook
        hook(scheduler, "add_request", after=self._added)
        hook(scheduler, "schedule", before=self._begin, after=self._scheduled)
        hook(scheduler, "update_from_output", before=self._reported, after=self._updated)
        hook(scheduler, "_preempt_request", before=self._preempted)
        hook(scheduler, "_update_request_as_session", before=self._paused, after=self._continued)
        hook(scheduler, "_free_request", before=self._finished)
        hook(
            scheduler,
            "_free_blocks",
            after=lambda _, __, request: self.requests.pop(request.request_id, None),
        )

    def _added(self, _: None, __: None, request: Any) -> None:
        if request.request_id in self.scheduler.requests:
            self.requests[request.request_id]

    def _begin(self, *_: Any, **__: Any) -> None:
        self.tier.flush()  # in case the last `schedule` raised
        self.recording.step()
        if self.offload:
            self.tier.hold_back()

    def _scheduled(self, _: None, output: Any, *__: Any, **___: Any) -> None:
        for new in output.scheduled_new_reqs:
            self.blocks.admit(self.requests[new.req_id])
        if self.offload:
            self.offload.before_forward(output.kv_connector_metadata)
        self.weights.scheduled(output, self.scheduler.requests)
        self.steps.scheduled(output)
        if self.offload:
            self.offload.after_forward()

    def _reported(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self.offload:
            self.offload.reported(model_runner_output.kv_connector_output)
        self.steps.verified(scheduler_output, model_runner_output)
        return scheduler_output

    def _updated(self, output: Any, *_: Any, **__: Any) -> None:
        self.steps.sampled(output)

    def _preempted(self, request: Any, *_: Any, **__: Any) -> None:
        tracked = self.requests[request.request_id]
        tracked.admitted = False
        self.emit(*tracked.abandon_drafts(), ev.Preempt(tracked.name, self._in_need()))

    def _in_need(self) -> str | None:
        """The request for which `schedule` is making room. Only its local variable says."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "schedule":
            frame = frame.f_back
        return self.requests.names.get(frame.f_locals.get("request", self)) if frame else None

    def _paused(self, session: Any, update: Any) -> int:
        self.emit(*self.requests[session.request_id].catch_up())
        return int(session.num_computed_tokens)

    def _continued(self, computed: int, _: Any, session: Any, update: Any) -> None:
        """More input for a streaming request replaces the tokens that have no KV yet."""
        tracked = self.requests[session.request_id]
        self.emit(*tracked.abandon_drafts(), *tracked.rollback(computed), *tracked.catch_up())
        if update.mm_features:
            self._hand_over(tracked)

    def _hand_over(self, tracked: Tracked) -> None:
        """A log's request cannot gain media, so a new one takes over its tokens and blocks."""
        key, former = tracked.request.request_id, tracked.name
        tracked.name, tracked.tables = self.recording.name(key), {}
        self.emit(self.requests.declare(tracked))
        for group in self.blocks.groups.values():
            blocks = ids(group.manager.req_to_blocks.get(key, ()))
            self.tier.change(ev.Hold, group, blocks, tracked.name)
            self.tier.change(ev.Release, group, blocks, former)
        self.emit(ev.Finish(former))

    def _finished(self, request: Any, *_: Any, **__: Any) -> None:
        tracked, reason = self.requests[request.request_id], request.get_finished_reason()
        self.emit(*tracked.abandon_drafts(), *tracked.catch_up(), ev.Finish(tracked.name, str(reason)))

    def _end(self) -> None:
        self.tier.flush()
        self.tier.release_lingering()
        if not self._busy() and not self.recording.raised:
            self.emit(ev.End())

    def _busy(self) -> bool:
        """Whether work is under way that may yet release blocks. Until it ends, no leak can show."""
        if self.scheduler.requests or self.scheduler.deferred_frees:
            return True
        if self.offload:
            return bool(self.offload.loads)  # a store holds no reference
        # The jobs of a connector that is not followed show only by the blocks that they pin.
        return self.scheduler.connector is not None and self.tier.in_flight > 0


def _settings(scheduler: Any) -> dict[str, Any]:
    connector = scheduler.connector
    return {
        "version": version("vllm"),
        "scheduler": type(scheduler).__name__,
        "block_size": scheduler.block_size,
        "blocks": scheduler.kv_cache_config.num_blocks,
        "prefix_caching": scheduler.kv_cache_manager.enable_caching,
        "max_num_seqs": scheduler.scheduler_config.max_num_seqs,
        "max_num_batched_tokens": scheduler.scheduler_config.max_num_batched_tokens,
        "speculative_tokens": scheduler.num_spec_tokens,
        "connector": None if connector is None else type(connector).__name__,
    }

"""Notices when a request reads KV that was computed before the model's or its adapter's weights changed.

A request carries the step of the oldest KV that it has, and passes that on to the blocks that it fills.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from kvscope.adapters.provenance import old_weights_read
from kvscope.adapters.recording import Recording

__kvscope_plumbing__ = True


class Weights:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._step = 1  # the one that is being scheduled, or is next. 0 is all time before the recording
        self._changed: dict[int | None, int] = {}  # by adapter id, with None for the model
        self._reloaded: dict[int, int] = {}  # by adapter id: when a request last asked for `load_inplace`
        self._requests: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._blocks: dict[tuple[str, int], int] = {}  # by tier and number

    def changed(self, adapter: int | None = None) -> None:
        self._changed[adapter] = self._step

    def admitted(self, request: Any) -> None:
        self._requests[request] = self._step

    def takes(self, request: Any, tier: str, blocks: Iterable[int]) -> None:
        steps = [self._blocks.get((tier, block), 0) for block in blocks]
        self._requests[request] = min([self._requests.get(request, 0), *steps])

    def fills(self, request: Any, tier: str, blocks: Iterable[int]) -> None:
        step = self._requests.get(request, 0)
        for block in blocks:
            self._blocks[tier, block] = step

    def scheduled(self, output: Any, requests: dict[str, Any]) -> None:
        for new in output.scheduled_new_reqs:
            if new.lora_request and new.lora_request.load_inplace:
                self._reloaded[new.lora_request.lora_int_id] = self._step
        if self._changed or self._reloaded:
            admitted = {new.req_id for new in output.scheduled_new_reqs}
            for key in output.num_scheduled_tokens:
                self._check(requests[key], key in admitted)
        self._step += 1

    def _check(self, request: Any, admitted: bool) -> None:
        oldest, adapter = self._requests.get(request, 0), request.lora_request
        if oldest < self._changed.get(None, 0):
            old_weights_read(self.recording, "The model's")
        elif adapter:
            changed = self._changed.get(adapter.lora_int_id, 0)
            # A running request with this flag is reloaded anyway, so another such request tells nothing new.
            if admitted or not adapter.load_inplace:
                changed = max(changed, self._reloaded.get(adapter.lora_int_id, 0))
            if oldest < changed:
                old_weights_read(self.recording, "An adapter's")

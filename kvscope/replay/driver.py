"""Driving the engine's cache manager with no model. To the manager, a hash id is a block of one token."""

from collections import Counter
from typing import TYPE_CHECKING, Any, cast

from kvscope.engine.blocks import DEVICE, HOST
from kvscope.engine.manager import CacheManager, source
from kvscope.engine.request import Request
from kvscope.engine.settings import Sampling, Settings
from kvscope.engine.tiers import Tiers
from kvscope.engine.tree import Match
from kvscope.log import events
from kvscope.replay.standins import Copies, Counts
from kvscope.replay.workload import Prompt, Workload
from kvscope.trace import Recorder

if TYPE_CHECKING:
    from kvscope.engine.transfers import Transfers

_SAMPLING = Sampling()


class _Manager(CacheManager):
    served: list[str]  # the pool that each block of the latest hit came from

    def lookup(self, request: Request) -> Match:
        """The last block can hit too: no logits are needed here."""
        match = self.tiers.tree.match(self.key(request), request.sequence)
        self.served = [source(node)[0] for node in match.nodes]
        return match


class Driver:
    """Serves prompts one at a time, and counts what happens."""

    def __init__(self, workload: Workload, settings: Settings, tiers: type[Tiers], recorder: Recorder | None):
        self.workload, self.capacity, self.recorder = workload, settings.device_blocks, recorder
        self.counts, self.copies = Counts(recorder), Copies(recorder)
        parts = cast("Transfers", self.copies), cast(Recorder, self.counts)
        self.manager = _Manager(settings, tiers(settings, *parts), *parts)
        self.hit_tokens = Counter({DEVICE: 0, HOST: 0})
        self.hit_blocks = Counter({DEVICE: 0, HOST: 0})
        self.oversized: list[int] = []  # lines
        self._described = 0

    def serve(self, prompt: Prompt) -> None:
        if len(prompt.blocks) > self.capacity:
            self.oversized.append(prompt.line)
        request = Request(prompt.name, prompt.blocks[: self.capacity], _SAMPLING, {}, str)
        if self.recorder:
            self._record_arrival(self.recorder, request, prompt)
        if not self.manager.admit(request):
            raise RuntimeError(f"{request.name} was refused, though it fits the pool: blocks have leaked")
        self._count(self.manager.served, prompt)
        if self.recorder:
            self._record_prefill(self.recorder, request)
        request.computed = len(request.sequence)
        self.manager.store(request)
        if self.recorder:
            self.recorder.emit(events.Finish(request.name, "stop"))
        self.manager.release(request)

    def _count(self, pools: list[str], prompt: Prompt) -> None:
        size = self.workload.block_size
        for pool in pools:
            self.hit_blocks[pool] += 1
            self.hit_tokens[pool] += size
        if pools:  # the last block may be partial
            self.hit_tokens[pools[-1]] -= max(0, len(pools) * size - prompt.length)

    def _record_arrival(self, recorder: Recorder, request: Request, prompt: Prompt) -> None:
        recorder.current_step = (recorder.current_step or 0) + 1
        recorder.emit(events.Step())
        if new := list(range(self._described, max(prompt.blocks, default=-1) + 1)):
            recorder.emit(events.Vocab(new, [f"#{self.workload.hash_ids[place]}" for place in new]))
            self._described += len(new)
        options = {"input_length": prompt.length, "max_tokens": 0}
        recorder.emit(events.Request(request.name, list(prompt.blocks), options=options))

    def _record_prefill(self, recorder: Recorder, request: Request) -> None:
        """What a model would do with the blocks, so that every hit is checked."""
        name, blocks, hit = request.name, request.blocks[:], request.computed
        if blocks:
            recorder.emit(events.Table(DEVICE, name, 0, blocks))
            if hit < len(blocks):
                recorder.emit(events.Write(DEVICE, name, hit, blocks[hit:], inferred=True))
            recorder.emit(events.Read(DEVICE, name, 0, length=len(blocks), inferred=True))


def start_trace(workload: Workload, pools: dict[str, int], settings: dict[str, Any]) -> Recorder:
    recorder = Recorder()
    units = (
        f"This is a replay with no model. A token here stands for a block of {workload.block_size} tokens."
    )
    recorder.emit(
        events.Config("kvscope replay", settings, public=True),
        events.Note(events.UNOBSERVED, units, public=True),
        *[events.Pool(pool, blocks, 1, pool) for pool, blocks in pools.items() if blocks],
    )
    return recorder

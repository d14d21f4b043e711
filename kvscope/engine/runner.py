"""One step's work on the compute stream: the forward pass, eager or as a padded graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from kvscope.engine.blocks import DEVICE
from kvscope.engine.cache import Cache, Pass
from kvscope.engine.fences import Fences, Place
from kvscope.engine.inputs import Inputs
from kvscope.engine.models import Llama
from kvscope.engine.request import Chunk
from kvscope.engine.sampler import sample
from kvscope.engine.settings import Settings
from kvscope.engine.shadow import ByteShadow
from kvscope.engine.streams import COMPUTE
from kvscope.kernels.launch import Thunk


class Graph(NamedTuple):
    plan: Pass  # also keeps alive the buffers that `replay` addresses
    logits: torch.Tensor
    replay: list[Thunk]


def graph_size(sequences: int) -> int:
    """The batch size that a decode step is padded to: 1, 2, 4, then multiples of 8."""
    return next((size for size in (1, 2, 4) if sequences <= size), -(-sequences // 8) * 8)


class Runner:
    def __init__(self, settings: Settings, network: Llama, cache: Cache, fences: Fences) -> None:
        self.settings = settings
        self.network = network
        self.cache = cache
        self.fences = fences
        self.streams = cache.streams
        self.shadow = ByteShadow(cache)
        self.graphs: dict[int, Graph] = {}

    def launch(self, batch: list[Chunk]) -> Callable[[], list[int]]:
        """Issue a step. The result waits for it, and gives each sequence's next token."""
        size = self.settings.block_size
        changed = [request for request, _, _ in batch if request.uploaded < len(request.blocks)]
        # No copy writes to a block that is in a table, so only entries that are new need a wait to be read.
        reads = [(DEVICE, block) for request in changed for block in request.blocks[request.uploaded :]]
        writes = [(DEVICE, b) for r, start, stop in batch for b in r.blocks[start // size : -(-stop // size)]]
        inherited = {
            r: range(r.uploaded * size, r.computed) for r in changed if r.uploaded * size < r.computed
        }

        with self.streams.backend.on(COMPUTE):
            self.cache.update_tables(changed)
            self.wait_for_copies(reads, writes)
            launch, names = self.streams.new_launch(), [chunk.request.name for chunk in batch]
            plan, logits, thunks = self._prepare(batch, names, launch)
            tokens = sample(logits, batch, self.streams, thunks)
            accesses = self.cache.accesses(plan, names, launch)
            digests = self.shadow.cover(accesses, inherited, thunks) if self.settings.digests else list
            self.cache.recorder.emit(*accesses)
            self.streams.launch(COMPUTE, thunks, launch)
            # Reads need no fence: the host waits for this step before it reuses any block.
            self.fences.record(COMPUTE, [], writes)
            if self._graphed(batch) and len(logits) not in self.graphs:
                replay = list(self.streams.backend.capture(COMPUTE, plan.thunks))
                self.graphs[len(logits)] = Graph(plan, logits, replay)

        def result() -> list[int]:
            self.streams.sync(COMPUTE)
            self.cache.recorder.emit(*digests())
            return tokens()

        return result

    def wait_for_copies(self, reads: list[Place], writes: list[Place]) -> None:
        """Compute must not overtake a copy to or from the blocks that it is about to use."""
        self.fences.wait(COMPUTE, reads, writes)

    def forward(self, plan: Pass, logits: torch.Tensor, max_query: int) -> None:
        """Lay out the model's kernels in `plan`. Nothing runs yet."""
        net, inputs, add = self.network, plan.inputs, plan.thunks.append
        work = net.workspace(len(inputs.tokens))
        add(partial(net.embed, work, inputs.tokens, inputs.positions))
        for layer, window in enumerate(net.windows):
            add(partial(net.project, work, layer))
            self.cache.write(plan, layer, work.key, work.value, inputs.slots)
            self.cache.attend(plan, layer, work.query, work.attended, max_query, net.scale, window)
            add(partial(net.mix, work, layer))
        add(partial(net.score, work, inputs.last, logits))

    def _graphed(self, batch: list[Chunk]) -> bool:
        return self.settings.graphs and all(stop - start == 1 for _, start, stop in batch)

    def _prepare(self, batch: list[Chunk], names: list[str], launch: int) -> Graph:
        """A pass with its inputs filled in, and the kernels that upload them and run it."""
        counts = [stop - start for _, start, stop in batch]
        if self._graphed(batch):
            counts = [1] * graph_size(len(batch))
            if graph := self.graphs.get(len(counts)):
                graph.plan.inputs.fill(batch, self.settings.block_size)
                return graph._replace(replay=[graph.plan.inputs.upload, *graph.replay])
        plan = Pass(Inputs(sum(counts), len(counts), self.streams))
        plan.inputs.fill(batch, self.settings.block_size)
        logits = torch.empty(
            len(counts), self.network.vocab_size, dtype=torch.float32, device=self.streams.device
        )
        try:
            self.forward(plan, logits, max(counts))
        except Exception:
            # The access that a launcher refused is the evidence.
            self.cache.recorder.emit(*self.cache.accesses(plan, names, launch))
            raise
        return Graph(plan, logits, [plan.inputs.upload, *plan.thunks])

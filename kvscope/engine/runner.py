"""One step's work on the compute stream: the forward pass, eager or as a padded graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from kvscope.engine.cache import Cache, Pass
from kvscope.engine.fences import Fences, Place
from kvscope.engine.inputs import Inputs, Locations
from kvscope.engine.models import Llama, Workspace
from kvscope.engine.request import Chunk, Request
from kvscope.engine.sampler import sample
from kvscope.engine.settings import Settings
from kvscope.engine.shadow import ByteShadow
from kvscope.engine.streams import COMPUTE
from kvscope.kernels.launch import Thunk


class Graph(NamedTuple):
    plan: Pass  # also keeps alive the buffers that `replay` addresses
    logits: torch.Tensor
    replay: list[Thunk]


class Rows(NamedTuple):
    """The rows of a workspace that reach attention."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out: torch.Tensor
    longest: int  # the most that one sequence has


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
        self.sampled_logits = torch.empty(0)  # a few for each sequence of the latest step

    def launch(self, batch: list[Chunk]) -> Callable[[], list[int]]:
        """Issue a step. The result waits for it, and gives each sequence's next token."""
        reads: list[Place] = []
        writes: list[Place] = []
        with self.streams.backend.on(COMPUTE):
            inherited = {pool: self._enter(pool, batch, reads, writes) for pool in self.cache.pool_tables}
            self.wait_for_copies(reads, writes)
            launch, names = self.streams.new_launch(), [chunk.request.name for chunk in batch]
            plan, logits, thunks = self._prepare(batch, names, launch)
            tokens, self.sampled_logits = sample(logits, batch, self.streams, thunks)
            accesses = self.cache.accesses(plan, names, launch)
            covered = inherited if self.settings.digests else {}
            digests = [self.shadow.cover(accesses, new, thunks, pool, batch) for pool, new in covered.items()]
            self.cache.recorder.emit(*accesses)
            self.streams.launch(COMPUTE, thunks, launch)
            # Reads need no fence: the host waits for this step before it reuses any block.
            self.fences.record(COMPUTE, [], writes)
            if self._graphed(batch) and len(logits) not in self.graphs:
                replay = list(self.streams.backend.capture(COMPUTE, plan.thunks))
                self.graphs[len(logits)] = Graph(plan, logits, replay)

        def result() -> list[int]:
            self.streams.sync(COMPUTE)
            for collect in digests:
                self.cache.recorder.emit(*collect())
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
        rows = self._rows(work, inputs, max_query)
        for layer in range(net.layers):
            add(partial(net.project, work, layer))
            self.attention(plan, layer, rows)
            add(partial(net.mix, work, layer))
        add(partial(net.score, work, inputs.last, logits))

    def attention(self, plan: Pass, layer: int, rows: Rows) -> None:
        """Store a layer's new keys and values, and attend, by the back end that the settings name."""
        backend = self.paged if self.settings.attention == "paged" else self.gather
        backend(plan, layer, rows, self.locations(plan.inputs).of(self.cache.home(layer)[0]))

    def paged(self, plan: Pass, layer: int, rows: Rows, slots: torch.Tensor) -> None:
        net = self.network
        self.cache.write(plan, layer, rows.key, rows.value, slots)
        self.cache.attend(plan, layer, rows.query, rows.out, rows.longest, net.scale, net.windows[layer])

    def gather(self, plan: Pass, layer: int, rows: Rows, slots: torch.Tensor) -> None:
        net = self.network
        self.cache.write(plan, layer, rows.key, rows.value, slots)
        self.cache.gather(plan, layer, rows.query, rows.out, rows.longest, net.scale, net.windows[layer])

    def locations(self, inputs: Inputs) -> Locations:
        """Where the rows that reach attention are written."""
        return inputs.locations.cut(inputs.attended)

    def _enter(
        self, pool: str, batch: list[Chunk], reads: list[Place], writes: list[Place]
    ) -> dict[Request, range]:
        """Update a pool's tables, and add to the blocks to wait for. Returns newly inherited positions."""
        size, changed, inherited = self.settings.block_size, [], {}
        for request, start, stop in batch:
            table = request.table(pool)
            writes += [(pool, block) for block in table.blocks[start // size : -(-stop // size)]]
            # No copy writes to a block that is in a table, so only new entries need a wait to be read.
            if new := table.blocks[table.uploaded :]:
                changed.append(request)
                reads += [(pool, block) for block in new]
                if positions := range(table.uploaded * size, request.computed):
                    inherited[request] = positions
        self.cache.update_tables(changed, pool)
        return inherited

    def _rows(self, work: Workspace, inputs: Inputs, max_query: int) -> Rows:
        count = inputs.attended
        return Rows(
            work.query[:count], work.key[:count], work.value[:count], work.attended[:count], max_query
        )

    def _inputs(self, counts: list[int]) -> Inputs:
        return Inputs(sum(counts), len(counts), self.streams)

    def _fill(self, inputs: Inputs, batch: list[Chunk]) -> None:
        inputs.fill(batch, self.settings.block_size)

    def _graphed(self, batch: list[Chunk]) -> bool:
        return self.settings.graphs and all(stop - start == 1 for _, start, stop in batch)

    def _prepare(self, batch: list[Chunk], names: list[str], launch: int) -> Graph:
        """A pass with its inputs filled in, and the kernels that upload them and run it."""
        counts = [stop - start for _, start, stop in batch]
        if self._graphed(batch):
            counts = [1] * graph_size(len(batch))
            if graph := self.graphs.get(len(counts)):
                self._fill(graph.plan.inputs, batch)
                return graph._replace(replay=[graph.plan.inputs.upload, *graph.replay])
        plan = Pass(self._inputs(counts))
        self._fill(plan.inputs, batch)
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

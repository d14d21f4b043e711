"""The pools' bytes, and the only path by which a kernel reaches them.

Every access is recorded from the very arrays that its kernel is given, before they are validated.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvscope.engine.blocks import DEVICE
from kvscope.engine.gather import gather_attention
from kvscope.engine.inputs import Inputs
from kvscope.engine.request import Request
from kvscope.engine.streams import COMPUTE, Streams
from kvscope.kernels.attention import paged_attention
from kvscope.kernels.launch import Thunk
from kvscope.kernels.move import move_blocks
from kvscope.kernels.pages import Pages
from kvscope.kernels.write import write_cache
from kvscope.log import events
from kvscope.trace import Recorder
from kvscope.trace.source import caller

__kvscope_plumbing__ = True


@dataclass
class Template:
    """Kernel calls of one pass that differ only in their layer."""

    at: str
    slots: torch.Tensor | None  # of a write; attention goes through the block table
    rows: int
    window: int | None
    pool: str
    layers: list[int] = field(default_factory=list)


@dataclass
class Pass:
    """A forward pass, ready to launch: its kernels, and a template of the accesses that they make.

    A graph's replay runs no Python, so it is recorded from the template and the whole of `inputs`.
    """

    inputs: Inputs
    thunks: list[Thunk] = field(default_factory=list)
    templates: dict[tuple[object, ...], Template] = field(default_factory=dict)

    def note(self, layer: int, slots: torch.Tensor | None, rows: int, window: int | None, pool: str) -> None:
        at = caller()
        key = (at, None if slots is None else (slots.data_ptr(), slots.shape), rows, window, pool)
        self.templates.setdefault(key, Template(at, slots, rows, window, pool)).layers.append(layer)


class Cache:
    def __init__(self, pages: dict[str, Pages], tables: torch.Tensor, streams: Streams, recorder: Recorder):
        self.pages = pages
        self.tables = tables
        self.pool_tables = {DEVICE: tables}  # for each pool that the model's kernels use
        self.block_size = pages[DEVICE].sizes.token
        self.streams = streams
        self.recorder = recorder

    def home(self, layer: int) -> tuple[str, int]:
        """The pool that stores a layer, and the layer's index in it."""
        return DEVICE, layer

    def write(
        self, plan: Pass, layer: int, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor
    ) -> None:
        pool, index = self.home(layer)
        plan.note(layer, slots, len(key), None, pool)
        write_cache(self.pages[pool], index, key, value, slots, submit=plan.thunks.append)

    def attend(
        self,
        plan: Pass,
        layer: int,
        query: torch.Tensor,
        out: torch.Tensor,
        max_query: int,
        scale: float,
        window: int | None,
    ) -> None:
        self._read(paged_attention, plan, layer, query, out, max_query, scale, window)

    def gather(self, plan: Pass, *arguments: Any) -> None:
        """As `attend`, by the other back end."""
        self._read(gather_attention, plan, *arguments)

    def accesses(self, plan: Pass, names: Sequence[str], launch: int) -> list[events.Access]:
        """What launching `plan` does with its inputs as they stand. Sequences past `names` are padding."""
        inputs = plan.inputs
        starts, positions = inputs.staged(inputs.query_starts), inputs.staged(inputs.positions)
        accesses: list[events.Access] = []
        for template in plan.templates.values():
            first, pool = len(accesses), template.pool
            if template.slots is not None:
                slots = inputs.staged(template.slots)
                ends = [*starts[1 : len(names) + 1], max(len(slots), template.rows)]
                if template.rows == ends[-2]:  # no row is padding, so spare slots go with the last request
                    del ends[-2]
                for name, begin, end in zip([*names, None], starts, ends, strict=False):
                    if begin < end:
                        write = events.Write(pool, name, positions[begin] if name else 0, slots[begin:end])
                        write.count = max(0, min(end, template.rows) - begin)
                        accesses.append(write)
            else:
                rows, lengths = inputs.staged(inputs.rows), inputs.staged(inputs.lengths)
                for i, length in enumerate(lengths):
                    if length:
                        queries = starts[i + 1] - starts[i]
                        start = max(0, length - queries + 1 - template.window) if template.window else 0
                        name = names[i] if i < len(names) else None
                        accesses.append(events.Read(pool, name, start, length=length - start, row=rows[i]))
            layers = None if len(template.layers) == self.pages[pool].sizes.layer else template.layers
            for access in accesses[first:]:
                access.stream, access.launch, access.layers, access.at = COMPUTE, launch, layers, template.at
        return accesses

    def update_tables(self, requests: Iterable[Request], pool: str = DEVICE) -> None:
        """Send the device the table entries that it has not seen."""
        tables = self.pool_tables[pool]
        places: list[int] = []
        blocks: list[int] = []
        for request in requests:
            table = request.table(pool)
            change = events.Table(pool, request.name, table.uploaded, table.blocks[table.uploaded :])
            change.row = request.row
            self.recorder.emit(change)
            first = change.row * tables.shape[1] + change.start
            places += range(first, first + len(change.blocks))
            blocks += change.blocks
            table.uploaded = len(table.blocks)
        if places:
            index, values = self.streams.upload([places, blocks])
            self.streams.launch(COMPUTE, [lambda: self._set_entries(tables, index, values)])

    def copy(
        self,
        stream: str,
        src: str,
        dst: str,
        moves: Sequence[tuple[int, int, int]],
        reason: str,
        request: str,
    ) -> None:
        src_blocks, dst_blocks, counts = zip(*moves, strict=True)
        launch = self.streams.new_launch()
        src_slots, dst_slots = self._slots(src_blocks, counts), self._slots(dst_blocks, counts)
        self.recorder.emit(events.Copy(src, src_slots, dst, dst_slots, stream, launch, request, reason))
        thunks: list[Thunk] = []
        with self.streams.backend.on(stream):
            sources, targets, tokens = self.streams.upload([src_blocks, dst_blocks, counts])
            move_blocks(self.pages[src], self.pages[dst], sources, targets, tokens, submit=thunks.append)
            self.streams.launch(stream, thunks, launch)

    def _read(
        self,
        launcher: Callable[..., None],
        plan: Pass,
        layer: int,
        query: torch.Tensor,
        out: torch.Tensor,
        max_query: int,
        scale: float,
        window: int | None,
    ) -> None:
        pool, index = self.home(layer)
        plan.note(layer, None, len(query), window, pool)
        arrays = (self.pool_tables[pool], plan.inputs.rows, plan.inputs.query_starts, plan.inputs.lengths)
        launcher(
            *(self.pages[pool], index, query, out, *arrays),
            max_query=max_query,
            scale=scale,
            window=window,
            submit=plan.thunks.append,
        )

    def _set_entries(self, tables: torch.Tensor, index: torch.Tensor, values: torch.Tensor) -> None:
        tables.view(-1).index_copy_(0, index, values)

    def _slots(self, blocks: Sequence[int], counts: Sequence[int]) -> list[int]:
        size = self.block_size
        return [block * size + i for block, count in zip(blocks, counts, strict=True) for i in range(count)]

"""One rank of a pipeline: an engine with some of the layers, and its own scheduler, tree and tiers."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from msgspec.structs import replace

from kvscope.engine.assembly import combine, resolve_parts
from kvscope.engine.devices import choose_device
from kvscope.engine.engine import Engine
from kvscope.engine.models import Llama, Model, load_model
from kvscope.engine.pipeline.agreement import AgreedStorage, AgreedTiers
from kvscope.engine.pipeline.logs import RankLog
from kvscope.engine.pipeline.mixins import GROUP, MIXINS, StageRunner
from kvscope.engine.pipeline.peers import Peers
from kvscope.engine.pipeline.section import read_section
from kvscope.engine.request import Request
from kvscope.log import events
from kvscope.log.files import StrPath


class Stage(Engine):
    """This process's part of a pipeline under torchrun. Every rank must make the same calls on it.

    `split` is each stage's number of layers. `host_bytes` sizes the host pool in place of `host_blocks`.
    Each rank keeps its trace in the folder `logs`, and gives up on a peer that is silent for `timeout`
    seconds. The rest is as for `Engine`.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        split: Sequence[int] | None = None,
        host_bytes: int | None = None,
        logs: StrPath | None = None,
        timeout: float = 300,
        device: str | torch.device | None = None,
        parts: Iterable[type] = (),
        **options: Any,
    ) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
            raise ValueError(f"timeout={timeout!r} must be a positive number of seconds")
        if host_bytes is not None and (
            not isinstance(host_bytes, int) or host_bytes < 0 or "host_blocks" in options
        ):
            raise ValueError(
                f"host_bytes={host_bytes!r} must be a number of bytes, given in place of host_blocks"
            )
        classes = _with_mixins(parts)
        self.peers = Peers(timeout)
        self._split, self._host_bytes = split, host_bytes
        try:
            super().__init__(model, device=_own_device(device, self.peers.rank), parts=classes, **options)
            self._connect(logs)
        except BaseException:
            self.peers.disconnect(failed=True)
            raise

    def step(self) -> list[Request]:
        try:
            return super().step()
        finally:
            if self._failure:
                self._leave()

    def close(self) -> None:
        """Once it returns, every rank's file in `logs` is whole. A run that failed gets no `end`."""
        if not self.peers.connected:
            return
        try:
            super().close()
            self.peers.recorder = None  # no line may follow `end`
            self.peers.exchange("its close", None)
            self.peers.finish_sends()
        except BaseException as error:
            self.fail(error)
            raise
        self.peers.disconnect(failed=False)

    def fail(self, error: BaseException) -> None:
        """Record an exception from outside a step, and leave the pipeline. The other ranks then raise."""
        if self.peers.connected:
            self._record_failure(error)
            self._leave()

    def __exit__(self, *error: object) -> None:
        if isinstance(error[1], BaseException):
            self.fail(error[1])
        self.close()

    def _load(self, model: StrPath | None) -> Model:
        peers, dtype = self.peers, getattr(torch, self.settings.dtype)
        build = partial(
            read_section, rank=peers.rank, stages=peers.size, split=self._split, settings=self.settings
        )
        loaded = load_model(model, self.device, dtype, build)
        if self._host_bytes is not None:
            blocks = self._host_bytes // self._block_bytes(loaded.network)
            self.settings = replace(self.settings, host_blocks=blocks)
        # Ranks leave this exchange together and then start their recorders, so their times line up.
        peers.choose_transport(self.device)
        peers.finish_sends()
        return loaded

    def _block_bytes(self, network: Llama) -> int:
        values = network.layers * 2 * self.settings.block_size * network.kv_heads * network.head_dim
        return values * network.dtype.itemsize

    def _connect(self, logs: StrPath | None) -> None:
        peers, tiers = self.peers, self.parts.tiers
        for part in (self.parts.runner, tiers, self.parts.storage):
            if isinstance(part, StageRunner | AgreedTiers | AgreedStorage):
                part.peers = peers
        peers.recorder = self.recorder
        peers.log = None if logs is None else RankLog(logs, peers.rank, self.trace)
        self.recorder.current_step = 0  # so that a crash lies a number of steps from this first decision
        self.recorder.emit(events.Group(GROUP, list(range(peers.size))))
        assert isinstance(tiers, AgreedTiers)
        tiers.host.free = deque(islice(tiers.host.free, tiers.capacity(len(tiers.host.free))))
        capacity = {name: len(pool.free) for name, pool in tiers.pools.items()}
        self.recorder.emit(events.Decide(GROUP, "capacity", capacity, public=True))
        peers.finish_sends()
        peers.flush()

    def _leave(self) -> None:
        self.peers.disconnect(failed=True)
        if self.parts.storage:
            self.parts.storage.access.link.close()

    @contextmanager
    def operation(self) -> Iterator[None]:
        with super().operation():
            yield
            self.peers.flush()


def _own_device(name: str | torch.device | None, rank: int) -> torch.device:
    """Ranks take the machine's GPUs in turn, unless one is named."""
    device = choose_device(name, turn=int(os.environ.get("LOCAL_RANK", rank)))
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL works on the current one
    return device


def _with_mixins(parts: Iterable[type]) -> list[type]:
    """The mixins go outside a user's parts, so that they record what those decide."""
    return [
        type(own.__name__, (combine(part, [*MIXINS, own]),), {"__module__": own.__module__})
        for part, own in resolve_parts(parts).items()
        if own is not part or any(issubclass(mixin, part) for mixin in MIXINS)
    ]

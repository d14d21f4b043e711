"""Messages between ranks, each recorded as a host `record` on one side and a `sync` on the other.

All go over gloo, which tells a rank at once that a peer has died. Only the bytes of hidden states take NCCL.
A send never blocks and each message names its kind, so ranks that fall out of step raise and do not hang.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from time import monotonic
from typing import Any, TypeVar, cast

import msgspec
import torch
import torch.distributed as dist

from kvscope.engine.pipeline.logs import RankLog, departure
from kvscope.log import events
from kvscope.trace import Recorder

__kvscope_plumbing__ = True

T = TypeVar("T")


class PeerError(RuntimeError):
    """Another rank has gone, or is silent. The cause lies there."""


class Peers:
    def __init__(self, timeout: float) -> None:
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise RuntimeError(
                    "a Stage is one of the processes that torchrun starts; or use kvscope.Pipeline"
                )
            dist.init_process_group("gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.recorder: Recorder | None = None
        self.log: RankLog | None = None
        self._timeout = timeout
        # A group of its own, since closing its connections is how a rank tells the others that it has failed.
        self._gloo: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._nccl: Any = None
        self._sends: list[tuple[int, Any]] = []
        self._numbers = count(1)

    @property
    def connected(self) -> bool:
        return self._gloo is not None

    def choose_transport(self, device: torch.device) -> None:
        """NCCL needs a GPU for each rank. Ranks that share one pass hidden states through the host."""
        places = self.exchange(
            "device", f"{socket.gethostname()} {device}" if device.type == "cuda" else None
        )
        if None not in places and len(set(places)) == self.size > 1 and dist.is_nccl_available():
            self._nccl = dist.new_group(backend="nccl", timeout=timedelta(seconds=self._timeout))

    def send(self, rank: int, kind: str, value: Any) -> None:
        name = f"{kind} #{next(self._numbers)} from rank {self.rank}"
        self._record(events.Record(name))
        self.flush()
        body = torch.frombuffer(bytearray(msgspec.msgpack.encode((kind, name, value))), dtype=torch.uint8)
        with self._talking(rank):
            for tensor in (torch.tensor([len(body)], device="cpu"), body):
                self._sends.append((rank, dist.isend(tensor, rank, self._gloo)))

    def receive(self, rank: int, kind: str) -> Any:
        self.flush()
        with self._talking(rank):
            size = torch.empty(1, dtype=torch.int64, device="cpu")
            dist.recv(size, rank, self._gloo)
            body = torch.empty(int(size), dtype=torch.uint8, device="cpu")
            dist.recv(body, rank, self._gloo)
        sent, name, value = msgspec.msgpack.decode(body.numpy().data)
        self._record(events.Sync(name))
        if sent != kind:
            raise RuntimeError(
                f"the ranks are out of step: rank {rank} sent {sent}, and rank {self.rank} expected {kind}"
            )
        return value

    def broadcast(self, rank: int, kind: str, value: T) -> T:
        """The `value` of `rank`, on every rank."""
        if rank != self.rank:
            return cast(T, self.receive(rank, kind))
        for other in self.others:
            self.send(other, kind, value)
        return value

    def exchange(self, kind: str, value: T) -> list[T]:
        """Every rank's `value`, in no particular order."""
        self.broadcast(self.rank, kind, value)
        return [value, *(self.receive(other, kind) for other in self.others)]

    def send_hidden(self, hidden: torch.Tensor) -> None:
        """To the next stage. On a GPU, call this and `receive_hidden` on the stream that uses the tensor."""
        data = None if self._nccl else hidden.cpu().view(torch.uint8).numpy().tobytes()
        self.send(self.rank + 1, "hidden states", (hidden.numel(), data))
        if self._nccl:
            dist.send(hidden.view(-1), self.rank + 1, self._nccl)

    def receive_hidden(self, like: torch.Tensor) -> torch.Tensor:
        """As many numbers as the previous stage sent, flat."""
        size, data = self.receive(self.rank - 1, "hidden states")
        if not self._nccl:
            return torch.frombuffer(bytearray(data), dtype=like.dtype)
        hidden = like.new_empty(size)
        dist.recv(hidden, self.rank - 1, self._nccl)
        return hidden

    def finish_sends(self) -> None:
        while self._sends:
            with self._talking(self._sends[0][0]):
                self._sends.pop(0)[1].wait()

    def flush(self) -> None:
        if self.log:
            self.log.flush()

    def disconnect(self, *, failed: bool) -> None:
        if not self.connected:
            return
        if failed:
            self._record(events.Record(departure(self.rank)))
        self.flush()
        self._sends.clear()
        dist.destroy_process_group(self._gloo)
        self._gloo = None
        if self._nccl and failed:
            self._nccl.abort()  # destroying it would wait for a transfer that may never end
        elif self._nccl:
            dist.destroy_process_group(self._nccl)

    def _record(self, event: events.Event) -> None:
        if self.recorder:
            self.recorder.emit(event)

    @contextmanager
    def _talking(self, rank: int) -> Iterator[None]:
        began = monotonic()
        try:
            yield
        except RuntimeError as error:
            # Its frames refer to the group, and would keep the connections open.
            error.__traceback__ = None
            if monotonic() - began >= self._timeout:
                raise PeerError(f"rank {rank} has been silent for {self._timeout:g} s") from None
            self._record(events.Sync(departure(rank)))
            raise PeerError(departure(rank)) from error

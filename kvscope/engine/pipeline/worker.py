"""A rank's process. It does what its parent asks, and ends when its parent does, however that ends."""

import io
import logging
import os
import pickle
import shutil
import threading
from contextlib import redirect_stdout
from queue import SimpleQueue
from traceback import format_exception
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from kvscope.engine.pipeline.stage import Stage
    from kvscope.engine.request import Request

_WARNINGS = logging.StreamHandler(io.StringIO())
"""Nobody reads a rank's stderr, so kvscope's warnings go to the parent along with what is printed."""


class Failure(NamedTuple):
    error: Exception  # itself if its class is built in, so that a bad argument raises what an engine would
    summary: str
    traceback: str
    secondary: bool  # it only noticed that another rank had failed
    fatal: bool


class Answer(NamedTuple):
    value: Any = None
    failure: Failure | None = None
    printed: str = ""


class Worker:
    """Its public methods are the commands."""

    def __init__(self) -> None:
        self.stage: Stage | None = None
        self._followed: list[Request] = []

    def perform(self, command: bytes) -> Answer:
        from kvscope.engine.pipeline.peers import PeerError

        value = failure = None
        with redirect_stdout(io.StringIO()) as printed:
            _WARNINGS.setStream(printed)
            try:
                name, args = pickle.loads(command)
                value = getattr(self, name)(*args)
            except Exception as error:
                fatal = self.stage is None or not self.stage.peers.connected
                summary = f"{type(error).__name__}: {error}"
                plain = type(error)(str(error)) if type(error) in _PLAIN else RuntimeError(summary)
                text = "".join(format_exception(error))
                # A user's part may have wrapped it.
                by_peer = isinstance(error, PeerError) or isinstance(error.__context__, PeerError)
                failure = Failure(plain, summary, text, by_peer, fatal)
        return Answer(value, failure, printed.getvalue())

    def open(self, options: dict[str, Any]) -> None:
        from kvscope.engine.pipeline.stage import Stage

        self.stage, self._followed = None, []
        self.stage = Stage(**options)

    def submit(
        self, prompts: Any, names: Any, identity: Any, sampling: dict[str, Any], one: bool
    ) -> list[Any]:
        from kvscope.engine.intake import as_batch

        assert self.stage
        batch = [prompts] if one else as_batch(prompts)
        requests = self.stage.enqueue(batch, names, identity, sampling)
        self._followed += requests
        return [(request.name, request.prompt, request.sampling, request.identity) for request in requests]

    def advance(self, method: str, *args: Any) -> dict[str, dict[str, Any]]:
        """Step, abort or close."""
        getattr(self.stage, method)(*args)
        followed, self._followed = self._followed, [r for r in self._followed if not r.finished]
        fields = ("tokens", "text", "finish_reason", "cached_tokens", "preemptions", "blocks")
        return {request.name: {field: getattr(request, field) for field in fields} for request in followed}


_PLAIN = (ValueError, TypeError, LookupError, MemoryError, FileExistsError)


def main(rank: int, size: int, scratch: str) -> None:
    # The pipes move aside, so that nothing that a library prints or reads can get into them.
    commands, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    logging.getLogger("kvscope").addHandler(_WARNINGS)
    worker, queue = Worker(), SimpleQueue[bytes]()

    def orphaned() -> None:
        try:
            if worker.stage and worker.stage.peers.connected and worker.stage.peers.log:
                worker.stage.peers.log.seal("the process that started this rank is gone")
            shutil.rmtree(scratch, ignore_errors=True)
        finally:
            os._exit(1)

    def listen() -> None:
        try:
            while True:
                queue.put(pickle.load(commands))
        finally:
            orphaned()

    threading.Thread(target=listen, daemon=True).start()
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", store=dist.FileStore(os.path.join(scratch, "store"), size), rank=rank, world_size=size
    )
    while True:
        answer = worker.perform(queue.get())
        try:
            pickle.dump(answer, answers)
            answers.flush()
        except OSError:
            orphaned()

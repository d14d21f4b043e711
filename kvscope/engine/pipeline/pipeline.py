"""A pipeline from one call: it starts a process for each stage, and is used as an engine is."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from kvscope.engine.interrupts import uninterrupted
from kvscope.engine.pipeline.logs import merge_logs, note_death
from kvscope.engine.pipeline.ranks import RankError, Ranks
from kvscope.engine.pipeline.worker import Failure
from kvscope.engine.request import Request
from kvscope.log.files import StrPath
from kvscope.trace import Trace

if TYPE_CHECKING:
    from kvscope.engine.intake import Prompt


class Reply(Request):
    """A request as the first stage last reported it."""

    def __init__(self, *fields: Any) -> None:
        name, prompt, sampling, identity = fields
        super().__init__(name, prompt, sampling, identity, lambda tokens: self._text)
        self._text = ""

    def update(self, tokens: list[int], text: str, **fields: Any) -> None:
        self.sequence, self._text = self.prompt + tokens, text
        vars(self).update(fields)


class Pipeline:
    """`stages` processes that each run a `Stage`, to which the other options go.

    Close it, or use it in a `with`, to end them. With `ranks` it borrows those processes, and leaves them
    running. If a rank raises or dies, the run ends and the call raises `RankError`.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        stages: int | None = None,
        parts: Iterable[type] = (),
        logs: StrPath | None = None,
        ranks: Ranks | None = None,
        **options: Any,
    ) -> None:
        if ranks and (ranks.in_use or not ranks.alive or stages not in (None, ranks.size)):
            raise ValueError("`ranks` must be alive, in use by no other pipeline, and one for each stage")
        self.ranks = ranks or Ranks(2 if stages is None else stages)
        self.ranks.in_use = True
        self.steps = 0
        self.closed = False
        self._borrowed, self._keep_logs = ranks is not None, logs is not None
        self._logs = os.path.abspath(logs) if logs is not None else tempfile.mkdtemp(dir=self.ranks.scratch)
        self._unfinished: dict[str, Reply] = {}
        self._trace: Trace | None = None
        self._lock = threading.RLock()
        self._opened = False
        try:
            self._ask("open", {"model": model, "parts": list(parts), "logs": self._logs, **options})
        except BaseException:
            self._end()
            raise
        self._opened = True

    @property
    def trace(self) -> Trace:
        """The ranks' traces so far, merged. It does not grow: ask again after more steps."""
        with self._lock:
            if self._trace is None:
                self._trace = merge_logs(self._logs, self.ranks.size)
            return self._trace

    @property
    def requests(self) -> list[Request]:
        """The unfinished requests, oldest first."""
        return list(self._unfinished.values())

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def submit(
        self,
        prompt: Prompt,
        *,
        name: str | None = None,
        identity: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> Request:
        return self._submit(prompt, [name], identity, sampling, True)[0]

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        names: Sequence[str] | None = None,
        identity: dict[str, Any] | None = None,
        **sampling: Any,
    ) -> list[Request]:
        """Submit prompts, and step until they have all finished."""
        batch = list(prompts) if isinstance(prompts, Iterator) else prompts
        requests = self._submit(batch, names, identity, sampling, False)
        while not all(request.finished for request in requests):
            self.step()
        return requests

    def run(self) -> None:
        while self.busy:
            self.step()

    def step(self) -> list[Request]:
        """Take one batch through every stage. Returns the requests that finished."""
        return self._advance("step")

    def abort(self, request: Request | str) -> None:
        self._advance("abort", request if isinstance(request, str) else request.name)

    def close(self) -> None:
        """Abort what is left, end the trace, and end the processes."""
        with self._lock:
            if not self.closed:
                self._advance("close")
                self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pipeline of {self.ranks.size} stages, {self.steps} steps{', closed' * self.closed}>"

    def _submit(self, *arguments: Any) -> list[Request]:
        with self._lock, uninterrupted():
            replies = [Reply(*fields) for fields in self._ask("submit", *arguments)[0]]
            self._unfinished |= {reply.name: reply for reply in replies}
        return list(replies)

    def _advance(self, method: str, *args: Any) -> list[Request]:
        with self._lock, uninterrupted():
            first, *others = self._ask("advance", method, *args)
            self.steps += method == "step" and self.busy
            for rank, progress in enumerate(others, 1):
                # A rank with nothing left to run would leave the others waiting for it.
                if _unfinished(progress) != _unfinished(first):
                    self.ranks.kill()
                    self._crash({rank: f"ranks 0 and {rank} disagree on which requests have finished"})
            for name, fields in first.items():
                self._unfinished[name].update(**fields)
            return [self._unfinished.pop(request.name) for request in self.requests if request.finished]

    def _ask(self, command: str, *args: Any) -> list[Any]:
        if self.closed:
            raise RuntimeError("this pipeline is closed; build a new one")
        self._trace = None
        try:
            values, failures = self.ranks.ask(command, *args)
        except KeyboardInterrupt:
            self._end()
            raise
        if not failures:
            return values
        refusals = [one for one in failures.values() if isinstance(one, Failure) and not one.fatal]
        if len(refusals) == self.ranks.size:
            raise refusals[0].error
        if refusals or len(failures) < self.ranks.size:
            self.ranks.kill()  # some are still in the run, and could not serve another
        self._crash(failures)

    def _crash(self, failures: dict[int, Failure | str]) -> NoReturn:
        for rank, failure in failures.items():
            if isinstance(failure, str) and self._opened:  # before that, a file may be an earlier run's
                note_death(self._logs, rank, failure)
        self._end()
        causes = [rank for rank, one in failures.items() if isinstance(one, str) or not one.secondary]
        rank = next(iter(causes or failures))
        failure = failures[rank]
        if isinstance(failure, str):
            raise RankError(failure, rank, self.trace)
        error = RankError(f"rank {rank} raised {failure.summary}", rank, self.trace)
        raised = error if self._opened else failure.error
        raised.add_note(f"On rank {rank}:\n{failure.traceback}")
        raise raised

    def _end(self) -> None:
        if not self.closed:
            self.closed, self.ranks.in_use = True, False
            self._trace = merge_logs(self._logs, self.ranks.size)
            if not self._keep_logs:
                shutil.rmtree(self._logs, ignore_errors=True)
            if not self._borrowed:
                self.ranks.close()


def _unfinished(progress: dict[str, dict[str, Any]]) -> list[str]:
    return [name for name, fields in progress.items() if fields["finish_reason"] is None]

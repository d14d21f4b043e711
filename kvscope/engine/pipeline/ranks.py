"""The ranks' processes, as their parent sees them: started together, asked together, ended together."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import IO, Any, Self

import cloudpickle

import kvscope
from kvscope.engine.pipeline.worker import Answer, Failure
from kvscope.trace import Trace

GRACE_SECONDS = 3.0
"""How long ranks have to notice that another has failed, and to say so, before they are killed."""


class RankError(RuntimeError):
    """A rank raised or died, which ended the run. `trace` is the merged trace up to there."""

    def __init__(self, message: str, rank: int, trace: Trace) -> None:
        super().__init__(message)
        self.rank = rank
        self.trace = trace


class Ranks:
    """Processes for a `Pipeline`. Starting them takes seconds, so pipelines may use the same ones in turn."""

    def __init__(self, size: int = 2) -> None:
        if not isinstance(size, int) or not 1 <= size <= 64:
            raise ValueError(f"a pipeline has from 1 to 64 stages, not {size!r}")
        self.size = size
        self.in_use = False
        self.scratch = Path(tempfile.mkdtemp(prefix="kvscope-ranks-"))
        self.processes: list[subprocess.Popen[bytes]] = []
        self._answers: SimpleQueue[tuple[int, Answer | None]] = SimpleQueue()
        self._finalizer = weakref.finalize(self, _clean_up, self.processes, self.scratch)
        for rank in range(size):
            self.processes.append(self._start(rank))
            arguments = (rank, self.processes[rank].stdout, self._answers)
            threading.Thread(target=_listen, args=arguments, name="kvscope-rank", daemon=True).start()

    @property
    def alive(self) -> bool:
        return all(process.poll() is None for process in self.processes)

    def ask(self, command: str, *args: Any) -> tuple[list[Any], dict[int, Failure | str]]:
        """Each rank's value, and the failures: a rank's own account, or else how its process ended."""
        message = pickle.dumps(_pack((command, args)))
        try:
            for process in self.processes:
                assert process.stdin
                with suppress(OSError):  # it is dead, and its listener will say so
                    process.stdin.write(message)
                    process.stdin.flush()
            answers = self._collect()
        except BaseException:
            self.kill()  # their answers would be taken for those to the next command
            raise
        failures: dict[int, Failure | str] = {}
        for rank, answer in answers.items():
            if answer is None:
                failures[rank] = self._cause_of_death(rank)
            else:
                print(answer.printed, end="")
                failures |= {rank: answer.failure} if answer.failure else {}
        silent = [rank for rank in range(self.size) if rank not in answers]
        if silent or None in answers.values():
            self.kill()
        failures |= {rank: f"rank {rank} did not answer, and was killed" for rank in silent}
        return [answer.value for _, answer in sorted(answers.items()) if answer], failures

    def kill(self) -> None:
        _kill(self.processes)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self, rank: int) -> "subprocess.Popen[bytes]":
        home = str(Path(kvscope.__file__).parents[1])
        path = [os.path.abspath(entry) for entry in sys.path]
        program = (
            f"import sys; sys.path[:] = {path if home in path else [home, *path]!r}; "
            f"from kvscope.engine.pipeline.worker import main; "
            f"main({rank}, {self.size}, {str(self.scratch)!r})"
        )
        loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
        environment = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.size)), **os.environ}
        environment |= {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "LOCAL_RANK": str(rank),
        }
        with self._output(rank).open("wb") as output:
            # In a session of its own it does not get the terminal's Ctrl-C, which is the parent's to handle.
            return subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                start_new_session=True,
            )

    def _collect(self) -> dict[int, Answer | None]:
        """Answers in order of arrival. None stands for a process that has ended."""
        answers: dict[int, Answer | None] = {}
        deadline = None
        with suppress(Empty):
            while len(answers) < self.size:
                rank, answer = self._answers.get(timeout=deadline and max(0, deadline - monotonic()))
                answers[rank] = answer
                if deadline is None and (answer is None or answer.failure):
                    deadline = monotonic() + GRACE_SECONDS
        return answers

    def _cause_of_death(self, rank: int) -> str:
        process = self.processes[rank]
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        status = process.returncode or 0
        if status < 0:
            return f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})"
        last = self._output(rank).read_text(errors="replace").strip().rpartition("\n")[2]
        return f"rank {rank} exited with status {status}" + (
            f", after printing: {last[:500]}" if last else ""
        )

    def _output(self, rank: int) -> Path:
        return self.scratch / f"output-{rank}"


def _pack(value: object) -> bytes:
    """A rank cannot import what a notebook cell defined, so that goes by value. Only our children get it."""
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"this cannot be sent to the ranks' processes: {error}. A part takes along the globals that its "
            "methods use; if it needs that object, define the part in a module that the ranks can import"
        ) from None


def _listen(rank: int, pipe: IO[bytes], answers: "SimpleQueue[tuple[int, Answer | None]]") -> None:
    with pipe, suppress(EOFError, pickle.UnpicklingError):
        while True:
            answers.put((rank, pickle.load(pipe)))
    answers.put((rank, None))


def _kill(processes: "list[subprocess.Popen[bytes]]") -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()


def _clean_up(processes: "list[subprocess.Popen[bytes]]", scratch: Path) -> None:
    _kill(processes)
    shutil.rmtree(scratch, ignore_errors=True)

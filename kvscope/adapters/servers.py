"""`kvscope record`: run a server whose processes each write a file, and join those when it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, flock
from glob import escape
from pathlib import Path
from secrets import token_hex
from time import monotonic, sleep
from typing import NamedTuple, Self

import msgspec

from kvscope.adapters.plugins import VARIABLE
from kvscope.adapters.recording import Recording
from kvscope.adapters.trimming import discard_drafts
from kvscope.log.streaming import mark_stopped
from kvscope.trace import load
from kvscope.trace.merge import merge

LINGER_SECONDS = 10
"""How long a server's children may take to end after it has."""

_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Order(msgspec.Struct):
    """What each process is told, in an environment variable."""

    path: str
    prompts: bool
    last_steps: int | None
    key: bytes
    lock: str  # a file that each recording process holds a shared lock on
    run: str = msgspec.field(default_factory=lambda: token_hex(3))

    @classmethod
    def parse(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def start(self) -> Recording:
        """The first process writes the file itself, so that it is there even if everything is killed."""
        flock(os.open(self.lock, os.O_RDONLY), LOCK_SH)  # until this process ends
        path = Path(self.path)
        try:
            os.mkdir(f"{self.lock}.first")
        except FileExistsError:
            path = self._part(f"{os.getpid()}-{token_hex(2)}")
        # `record` has made the file already, so that no other recording takes its name.
        return Recording(path, prompts=self.prompts, last_steps=self.last_steps, key=self.key, force=True)

    def files(self) -> list[Path]:
        path = Path(self.path)
        pattern = escape(self._part("\0").name).replace("\0", "*")
        first = [path] if os.path.exists(f"{self.lock}.first") and path.exists() else []
        return first + sorted(path.parent.glob(pattern))

    def await_writers(self) -> bool:
        """Whether every process that records has ended."""
        deadline = monotonic() + LINGER_SECONDS
        with open(self.lock, "r+b") as lock:
            while monotonic() < deadline:
                with suppress(BlockingIOError):
                    flock(lock, LOCK_EX | LOCK_NB)
                    return True
                sleep(0.05)
        return False

    def _part(self, name: str) -> Path:
        return Path(self.path).with_stem(f"{Path(self.path).stem}.{self.run}-{name}")


class Ending(NamedTuple):
    status: int  # as a shell would give it
    stopped: bool  # someone asked the command to end

    @property
    def crashed(self) -> bool:
        """SGLang ends by SIGKILL when it is stopped, so for that signal only a file can say what it lost."""
        return not self.stopped and self.status not in (0, 128 + signal.SIGKILL)


def run(command: Sequence[str], order: Order) -> Ending:
    environment = {**os.environ, VARIABLE: msgspec.json.encode(order).decode()}
    for allowed in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):  # when set, these name the only plugins to load
        if environment.get(allowed) or (allowed in environment and allowed.startswith("VLLM")):
            environment[allowed] = f"{environment[allowed]},kvscope".lstrip(",")
    process = subprocess.Popen(command, env=environment)
    received = []

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        # A terminal gives Ctrl-C to the server too, and a second one would cut its shutdown short.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    former = {number: signal.signal(number, forward) for number in _STOPS}
    try:
        status = process.wait()
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
    status = status if status >= 0 else 128 - status
    return Ending(status, bool(received) or status - 128 in _STOPS)


def _in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    return False


def join(files: Sequence[Path], path: Path, ending: Ending) -> None:
    """Make `path` the whole recording, with how it ended. The files stay until it holds them all."""
    for file in files:
        discard_drafts(file)
        if ending.stopped:
            mark_stopped(file)
    if files == [path] and not ending.crashed:
        return
    trace = load(files[0]) if len(files) == 1 else merge(files)
    if ending.crashed:
        trace.log.notes.append(f"the recorded command failed, with status {ending.status}")
    trace.save(path, force=True)
    for file in files:
        if file != path:
            file.unlink()

"""A Mooncake Store. Its client runs in a child process, since a call that hangs in C++ can only be killed."""

import re
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from threading import Lock

from kvscope.engine.storage.mooncake_client import FAILED, GET, MISSING, OK, PUT, REMOVE

_URL = re.compile(r"mooncake://(?:127\.0\.0\.1|localhost):(\d{1,5})/?(?:\?segment_mb=(\d{1,7}))?", re.ASCII)
_SEGMENT_MB = 256
_START_SECONDS = 60
_EXIT_SECONDS = 2
# The child must import this very copy of kvscope.
_MAIN = (
    "import sys; sys.path[:] = sys.argv[4:]; from kvscope.engine.storage.mooncake_client import serve; "
    "serve(*map(int, sys.argv[1:4]))"
)


class Mooncake:
    """Mooncake's master only keeps an index. Values live in the memory that clients lend: their segments."""

    def __init__(self, url: str) -> None:
        parsed = _URL.fullmatch(url)
        if not parsed or not 0 < int(parsed[1]) < 1 << 16:
            raise ValueError(
                f"storage={url!r} is not valid: use mooncake://127.0.0.1:PORT[?segment_mb=N]. "
                "Mooncake has no authentication, so only a store on this machine is supported"
            )
        if find_spec("mooncake") is None:
            raise ValueError(f"storage={url!r} needs Mooncake: pip install 'kvscope[mooncake]'")
        self._lock = Lock()  # held during a call
        self._pipe, theirs = Pipe()
        with theirs:
            arguments = map(str, (theirs.fileno(), parsed[1], int(parsed[2] or _SEGMENT_MB) << 20))
            self.process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *arguments, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a Ctrl-C is for the engine, which may go on afterwards
            )
        greeting = FAILED + b"it did not answer"
        try:
            with suppress(EOFError):
                if self._pipe.poll(_START_SECONDS):
                    greeting = self._pipe.recv_bytes()
        finally:
            if greeting != OK:
                self.close()
        if greeting != OK:
            raise ValueError(f"Mooncake's client does not start: {greeting[1:].decode()}")

    def put(self, key: str, data: bytes) -> None:
        self._call(PUT, key, data)

    def get(self, key: str, limit: int) -> bytes | None:
        answer = self._call(GET, key)
        return None if answer == MISSING else answer[1 : 1 + limit]

    def remove(self, key: str) -> None:
        self._call(REMOVE, key)

    def close(self) -> None:
        if self._lock.acquire(blocking=False):
            self._pipe.close()  # it then tells the master that its segment is gone, and exits
            self._lock.release()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
        self.process.kill()
        self.process.wait()

    def _call(self, verb: bytes, key: str, data: bytes = b"") -> bytes:
        with self._lock:
            try:
                self._pipe.send_bytes(verb + key.encode())
                self._pipe.send_bytes(data)
                answer = self._pipe.recv_bytes()
            except EOFError:
                answer = FAILED
        if answer.startswith(FAILED):
            raise OSError("the Mooncake Store did not answer")
        return answer

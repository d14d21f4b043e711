"""Where live events come from. A source is served by one thread, and shares its stream under a lock."""

import json
import socket
import threading
import time
from contextlib import AbstractContextManager, closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from queue import Empty, SimpleQueue
from typing import Any, ClassVar
from urllib.parse import urlsplit

import msgspec
import zmq

from kvscope.kvevents import frames, trtllm
from kvscope.kvevents.changes import Batch
from kvscope.kvevents.stream import Stream
from kvscope.log.chunks import TraceError

TICK_SECONDS = 0.2
CATCH_UP_SECONDS = 1.0
REPLY_SECONDS = 2.0
CONNECT_SECONDS = 5.0
CLOSE_SECONDS = 5.0  # enough for two polls of an idle server, which may take 2 s over each
QUEUE = 100_000  # batches, as many as a publisher queues
ROUTE = "/kv_cache_events"

Lock = AbstractContextManager[Any]


class Subscriber(AbstractContextManager["Subscriber"]):
    """One ZeroMQ endpoint of vLLM or SGLang."""

    def __init__(self, endpoint: str, bind: bool, replay: str | None, topic: str) -> None:
        self._replay, self._topic = replay, topic.encode()
        self._heard, self._due = False, 0.0
        if replay is not None:
            _open(zmq.DEALER, replay).close()  # a bad address fails now, and not at the first gap
        self._socket = _open(zmq.SUB, endpoint, bind)
        self._socket.subscribe(self._topic)
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT) if bind else endpoint

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def serve(self, stream: Stream, source: int, lock: Lock) -> None:
        if self._socket.poll(int(TICK_SECONDS * 1000)):
            self._heard = True
            self._receive(stream, source, lock, TICK_SECONDS)
        elif not self._heard and time.monotonic() >= self._due:
            # What is published before the subscription takes hold is lost, and an idle engine shows no gap.
            self._catch_up(stream, source, lock)
            self._due = time.monotonic() + CATCH_UP_SECONDS

    def drain(self, stream: Stream, source: int, lock: Lock) -> None:
        self._receive(stream, source, lock, REPLY_SECONDS)
        self._catch_up(stream, source, lock)

    def _receive(self, stream: Stream, source: int, lock: Lock, seconds: float) -> None:
        def refill(start: int) -> list[Batch]:
            batches, whole = self._fetch(start)
            if not whole:
                stream.lost(
                    "The replay endpoint did not answer in time when it was asked for missed batches."
                )
            return batches

        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._socket.poll(0):
            message = self._socket.recv_multipart()
            with lock:
                try:
                    batch = frames.decode(message)
                except TraceError:  # its text may quote a prompt
                    stream.lost(
                        "Some messages were not KV events as vLLM and SGLang send them, and were skipped."
                    )
                    continue
                if batch:
                    stream.take(batch, source, refill if self._replay else None)

    def _catch_up(self, stream: Stream, source: int, lock: Lock) -> None:
        if self._replay:
            with lock:
                start = stream.expected(source)
            for batch in self._fetch(start)[0]:
                with lock:
                    stream.take(batch, source)

    def _fetch(self, start: int) -> tuple[list[Batch], bool]:
        """The replayed batches, and whether the reply came to its end."""
        batches: list[Batch] = []
        # A socket of its own, so that a late reply to an earlier request cannot mix in.
        with _open(zmq.DEALER, str(self._replay)) as dealer:
            dealer.send_multipart([b"", start.to_bytes(8, "big")])
            while dealer.poll(int(REPLY_SECONDS * 1000)):
                try:
                    batch = frames.decode(dealer.recv_multipart())
                except TraceError:
                    continue  # it will show as a gap
                if batch is None:
                    return batches, True
                if batch.topic is None or batch.topic.startswith(self._topic):
                    batches.append(batch)
        return batches, False


def _open(kind: int, endpoint: str, bind: bool = False) -> zmq.Socket[bytes]:
    opened: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    opened.linger, opened.rcvhwm, opened.ipv6 = 0, QUEUE, "[" in endpoint
    try:
        (opened.bind if bind else opened.connect)(endpoint)
    except zmq.ZMQError as error:
        opened.close()
        advice = "name a host and a port, as in tcp://127.0.0.1:5557"
        if error.errno == zmq.EADDRINUSE:
            advice = "close() an earlier listener or, if the engine has bound it, connect instead"
        verb = "bind" if bind else "connect to"
        raise ValueError(f"cannot {verb} {endpoint}: {zmq.strerror(error.errno or 0)}; {advice}") from None
    return opened


class Poller(AbstractContextManager["Poller"]):
    """A TensorRT-LLM server. Each poll takes the events out of its buffer.

    Some releases answer only once no event has come for 2 s, and a poll that is given up loses all that it
    took. So a poll has no time limit, and waits in a thread of its own, where it cannot hold up closing.
    """

    _polled: ClassVar[set[str]] = set()

    def __init__(self, endpoint: str) -> None:
        address = urlsplit(endpoint)
        if not address.hostname or address.username or address.query:
            raise ValueError(f"cannot poll that address; give one such as http://127.0.0.1:8000{ROUTE}")
        self.endpoint = endpoint
        self._route = address.path.rstrip("/").removesuffix(ROUTE) + ROUTE
        # Unlike urllib, this follows no redirect and uses no proxy: the replies hold prompts.
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        self._connection = kind(address.hostname, address.port or kind.default_port, timeout=CONNECT_SECONDS)
        self._socket: socket.socket | None = None
        self._asking = False
        self._replies: SimpleQueue[tuple[list[Any], str | None]] = SimpleQueue()
        self._decoder = trtllm.Decoder()
        self._server = address.netloc + self._route
        if self._server in self._polled:  # as when a cell is run again
            raise ValueError(
                f"{endpoint} is being polled, and each listener would miss events: close() the first"
            )
        self._polled.add(self._server)

    def __exit__(self, *_: object) -> None:
        self._polled.discard(self._server)
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # ends a poll that is still waiting

    def serve(self, stream: Stream, source: int, lock: Lock) -> None:
        if self._take_reply(stream, source, lock, TICK_SECONDS):
            time.sleep(TICK_SECONDS)

    def drain(self, stream: Stream, source: int, lock: Lock) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for _ in range(2 if self._asking else 1):  # the reply to an earlier poll may lack the last events
            if not self._take_reply(stream, source, lock, max(0.0, deadline - time.monotonic())):
                with lock:
                    stream.lost(
                        "Listening ended before the server answered a poll, so its events are missing."
                    )
                return

    def _take_reply(self, stream: Stream, source: int, lock: Lock, seconds: float) -> bool:
        """Poll, unless a poll is under way. Returns whether its reply came in time."""
        if not self._asking:
            self._asking = True
            threading.Thread(target=lambda: self._replies.put(self._poll()), daemon=True).start()
        try:
            values, trouble = self._replies.get(timeout=seconds)
        except Empty:
            return False
        self._asking = False
        with lock:
            if trouble:
                stream.lost(f"A poll of the server failed: {trouble}.")
            for value in values:
                try:
                    batch = self._decoder.decode(value)
                except TraceError:
                    stream.lost("Some items were not KV events as TensorRT-LLM sends them, and were skipped.")
                else:
                    stream.take(batch, source)
        return True

    def _poll(self) -> tuple[list[Any], str | None]:
        try:
            with closing(self._connection) as connection:
                connection.connect()
                self._socket = connection.sock
                connection.sock.settimeout(None)
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host may vanish
                connection.request("POST", self._route)
                response = connection.getresponse()
                if response.status != 200:
                    return [], f"it answered with status {response.status}"
                return msgspec.json.decode(response.read(), type=list), None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return [], "its reply was not a JSON array"
        except (OSError, HTTPException) as error:
            return [], json.dumps(getattr(error, "strerror", None) or type(error).__name__)

"""KV events: hearing them from a publisher on loopback, and reading a capture of them."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
import zmq

import kvscope
from benchmarks.harness import Run
from benchmarks.interfaces import Feature, Floor, kernel, time_feature

BLOCKS, RESIDENT = 8, 500  # in a batch; batches that stay cached
SETUP = "import kvscope\nfrom benchmarks.sections.listen import hear"
SUBSCRIBER = Floor(
    "a bare subscriber that decodes",
    "subscribe(endpoint, batches) == batches",
    """
import msgspec, zmq
def subscribe(endpoint, batches):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(endpoint)
        socket.subscribe(b"")
        return sum(bool(msgspec.msgpack.decode(socket.recv_multipart()[2])) for _ in range(batches))
""",
)
CAPTURE = Feature(
    "check a capture",
    "kvscope.load(path).check()",
    "result.summary['blocks_stored'] == stored",
    Floor(
        "decoding its MessagePack",
        "sum(bool(decode(frames[2])) for frames in decode(open(path, 'rb').read())) == batches",
        "from msgspec.msgpack import decode",
    ),
    ["check", "{path}", "--json"],
    '"blocks_stored": {stored}',
)


class Publisher(NamedTuple):
    endpoint: str
    replay: str
    sent: threading.Event


def messages(batches: int) -> Iterator[list[bytes]]:
    """As vLLM sends them. Each stores a prompt, and removes an old one."""
    rng = Random(0)
    for number in range(batches):
        hashes = list(range(number * BLOCKS, (number + 1) * BLOCKS))
        stored = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": None, "lora_id": None}
        events = [stored | {"token_ids": rng.choices(range(50_000), k=16 * BLOCKS), "block_size": 16}]
        if number >= RESIDENT:
            events.append(
                {"type": "BlockRemoved", "block_hashes": [h - RESIDENT * BLOCKS for h in hashes[::-1]]}
            )
        payload = [number / 50, [event | {"medium": "GPU"} for event in events], 0]
        yield [b"kv", number.to_bytes(8, "big"), msgspec.msgpack.encode(payload)]


@contextmanager
def publishing(batches: list[list[bytes]]) -> Iterator[Publisher]:
    """Sends every batch to each new subscriber, as fast as it can."""
    sent, done = threading.Event(), threading.Event()

    def serve() -> None:
        while not done.is_set():
            ready = zmq.select([socket, router], [], [], 0.1)[0]
            if socket in ready and socket.recv().startswith(b"\x01"):
                for frames in batches:
                    socket.send_multipart(frames)
                sent.set()
            if router in ready:
                client, _, start = router.recv_multipart()
                for frames in [*batches[int.from_bytes(start) :], [b"", b"\xff" * 8, b""]]:
                    router.send_multipart([client, b"", *frames])

    with zmq.Context() as context, context.socket(zmq.XPUB) as socket, context.socket(zmq.ROUTER) as router:
        socket.xpub_verbose = True
        for each in socket, router:
            each.sndhwm, each.linger = 0, 0
        addresses = [
            f"tcp://127.0.0.1:{each.bind_to_random_port('tcp://127.0.0.1')}" for each in (socket, router)
        ]
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield Publisher(addresses[0], addresses[1], sent)
        finally:
            done.set()
            thread.join()


def hear(endpoint: str, out: str, batches: int) -> Any:
    with kvscope.listen(endpoint, out) as listener:
        while listener.summary()["batches"] < batches and not listener.stopped:
            time.sleep(0.002)
    return listener


def command(publisher: Publisher, out: Path) -> str:
    """Ctrl-C comes once all is sent. The command then takes what is left, if need be by replay."""
    publisher.sent.clear()
    arguments = ["-m", "kvscope", "listen", publisher.endpoint, "--replay", publisher.replay, "-o", out]
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        assert child.stdout
        first = child.stdout.readline()  # by then it handles signals
        publisher.sent.wait(120)
        child.send_signal(signal.SIGINT)
        return first + child.stdout.read()


def measure(run: Run) -> None:
    path, out = run.folder / "capture.msgpack", run.folder / "heard.kvtrace"
    with kernel(run) as cell:
        for count in run.size((50, 5000), (20,)):
            batches = list(messages(count))
            path.write_bytes(msgspec.msgpack.encode(batches))
            timed = partial(
                time_feature, run, cell, case=f"{count:,} batches", setup=SETUP, small=count < 100
            )
            names = {"batches": count, "stored": count * BLOCKS}
            timed(CAPTURE, path=str(path), **names)
            with publishing(batches) as publisher:
                feature = Feature(
                    "listen",
                    "hear(endpoint, out, batches)",
                    "result.summary()['blocks_stored'] == stored and not result.flaws",
                    SUBSCRIBER,
                    partial(command, publisher, out),
                    "Heard {batches:,} batches and missed 0: {stored:,} blocks stored",
                )
                timed(feature, endpoint=publisher.endpoint, out=str(out), **names)

"""Listening, to stand-ins on 127.0.0.1 that can lose, repeat and garble messages."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import zmq
from kvwire import counts, final, held, message, removed, said, sample, stored, trt_events, until

import kvscope
from kvscope import live
from kvscope.kvevents import sources


class Publisher:
    """XPUB tells when a subscription has taken hold, so no test has to sleep."""

    def __init__(self, context, old=False):
        self.socket, self.router = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        self.replay = f"tcp://127.0.0.1:{self.router.bind_to_random_port('tcp://127.0.0.1')}"
        self.buffer, self.old, self.requests = [], old, 0

    def bind(self):
        return f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"

    def subscribed(self):
        assert self.socket.poll(120_000)
        self.socket.recv()

    def send(self, *messages):
        for frames in messages:
            self.buffer.append(frames)
            self.socket.send_multipart(frames)

    def serve(self, done):
        while not done.is_set():
            if self.router.poll(20):
                client, _, start = self.router.recv_multipart()
                for frames in [*(m for m in self.buffer if m[1] >= start), [b"", b"\xff" * 8, b""]]:
                    self.router.send_multipart([client, b"", *frames[self.old :]])
                self.requests += 1


@pytest.fixture
def publish():
    context, done = zmq.Context(), threading.Event()
    with ExitStack() as stack:
        stack.callback(context.destroy, 0)

        def publish(**options):
            publisher = Publisher(context, **options)
            thread = threading.Thread(target=publisher.serve, args=[done])
            thread.start()
            stack.callback(thread.join)
            return publisher

        yield publish
        done.set()


def hear(listener, batches):
    until(lambda: listener.summary()["batches"] >= batches)


@pytest.mark.parametrize("old", [False, True])
def test_replay_gives_history_gaps_and_a_lost_end(publish, opened, old):
    messages, engine = sample("vllm-0.36.0-sched-bs16")[:-1], publish(old=old)
    engine.buffer += messages[:10]
    with kvscope.listen(engine.bind(), replay=engine.replay, prompts=True) as listener:
        engine.subscribed()
        hear(listener, 10)
        for frames in messages[8:10]:
            engine.socket.send_multipart(frames)
        engine.send(*messages[10:20])
        engine.buffer += messages[20:30]
        engine.send(*messages[30:50])
        hear(listener, 50)
        engine.buffer += messages[50:]
    assert (counts(listener.trace), listener.flaws) == ((96, 65), [])
    assert final(listener.trace).nodes == final(opened(messages)).nodes
    assert listener.resident() == {"GPU": 31}


def test_what_replay_cannot_fill_is_a_gap(publish):
    engine = publish()
    with kvscope.listen(engine.bind(), replay=engine.replay) as listener:
        engine.subscribed()
        engine.send(message(0, stored([1])))
        hear(listener, 1)
        engine.buffer.append(message(4, stored([2])))
        engine.send(message(5, stored([3])))
        hear(listener, 3)
        assert "gap of 3 batches (1 to 3)" in said(listener.trace)


def test_silent_replay(publish, monkeypatch):
    monkeypatch.setattr(sources, "REPLY_SECONDS", 0.05)
    engine, mute = publish(), publish()
    with kvscope.listen(engine.bind(), replay=mute.bind()) as listener:
        engine.subscribed()
        engine.send(message(7, stored([1])))
        hear(listener, 1)
    assert all(words in said(listener.trace) for words in ("did not answer", "starts at batch 7"))


def test_restart(publish):
    engine = publish()
    with kvscope.listen(engine.bind(), replay=engine.replay, prompts=True) as listener:
        engine.subscribed()
        engine.send(*(message(n, stored([n])) for n in range(3)))
        hear(listener, 3)
        engine.buffer = [message(0, stored([7]), at=500.0)]
        engine.send(message(1, stored([8], 7), at=501.0))
        hear(listener, 5)
    assert (list(final(listener.trace).nodes), listener.summary()["restarts"]) == (["7", "8"], 1)


def test_bind_topic_and_noise(publish):
    engine = publish()
    with kvscope.listen("tcp://127.0.0.1:0", bind=True, topic="kv") as listener:
        engine.socket.connect(listener.endpoints[0])
        engine.subscribed()
        engine.send(message(0, stored([5, 6]), topic=b"other"), [b"kv", b"SECRET"], message(0, stored([1])))
        hear(listener, 1)
    assert counts(listener.trace) == (1, 0)
    assert "were skipped" in said(listener.trace)
    assert "SECRET" not in said(listener.trace)


@pytest.mark.parametrize("ranks", [(0, 1), (None, None), (0, 0)])
def test_ranks(publish, ranks):
    engines = [publish(), publish()]
    with kvscope.listen([engine.bind() for engine in engines]) as listener:
        for number, (engine, rank) in enumerate(zip(engines, ranks, strict=True), 1):
            engine.subscribed()
            engine.send(message(0, stored([1, 2][:number]), rank=rank))
            hear(listener, number)
    assert final(listener.trace).resident == {"GPU": 1, "GPU@1": 2}


def test_private_by_default(publish, tmp_path):
    event = stored([918273, 918274], None, [564738, 2, 564739, 4], cache_salt="SALTED", lora_name="TUNED")
    texts = []
    for name, prompts in (("a", False), ("b", False), ("c", True)):
        engine, path = publish(), tmp_path / f"{name}.jsonl"
        with kvscope.listen(engine.bind(), path, prompts=prompts, key=tmp_path / "key") as listener:
            engine.subscribed()
            engine.send(message(0, event, removed([918274])))
            hear(listener, 1)
        texts.append([word in path.read_text() for word in ("918273", "564738", "SALTED", "TUNED")])
    assert texts == [[False] * 4, [False] * 4, [True] * 4]
    first, second = (final(kvscope.load(tmp_path / f"{name}.jsonl")).nodes for name in "ab")
    assert (first, len(first)) == (second, 1)


def test_last_steps_keep_what_is_cached(publish, tmp_path):
    engine, path = publish(), tmp_path / "last.kvtrace"
    with kvscope.listen(engine.bind(), path, last_steps=3) as listener:
        engine.subscribed()
        engine.send(*sample("vllm-0.36.0-sched-bs16")[:-1])
        hear(listener, 58)
    trace = kvscope.load(path)
    assert (len(list(trace.events("step"))), held(final(trace)).total()) == (3, 31)
    assert "no slots" in said(trace)


def test_views_hear_of_the_last_batch(publish):
    class View:
        stores = 0

        def on_activity(self, source):
            self.stores = len(list(source.trace.events("store")))

    engine, view = publish(), View()
    live.watchers.add(view)
    with kvscope.listen(engine.bind()):
        engine.subscribed()
        engine.send(message(0, stored([1, 2])))
        until(lambda: view.stores == 2)


def test_bad_arguments_make_no_file(publish, tmp_path):
    taken, path = publish().bind(), tmp_path / "new"
    for endpoint, options, cause in (
        ("127.0.0.1:5557", {}, "as in tcp://"),
        ("tcp://*:5557", {}, "name a host"),
        (taken, {"bind": True}, "in use"),
        (taken, {"replay": "nowhere"}, "cannot connect to nowhere"),
        (taken, {"replay": [taken, taken]}, "one replay endpoint for each"),
        ([taken, taken], {}, "several that differ"),
        ("http://", {}, "cannot poll"),
        (taken.replace("tcp", "http"), {"bind": True}, "is polled"),
    ):
        with pytest.raises(ValueError, match=cause):
            kvscope.listen(endpoint, path, **options)
        assert not path.exists()
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        kvscope.listen(taken, path)
    assert path.read_text() == "mine"


@contextmanager
def trtllm(replies):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = replies.pop(0) if replies else (200, "[]")
            if callable(body):
                body = body()
            self.send_response(status if self.path == "/kv_cache_events" else 404)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("route", ["", "/kv_cache_events"])
def test_polling(route):
    events = trt_events()
    replies = [
        (200, json.dumps(events[:3])),
        (503, ""),
        (200, "<html>"),
        (200, json.dumps([{}, *events[3:]])),
    ]
    with trtllm(replies) as address, kvscope.listen(address + route) as listener:
        hear(listener, len(events))
        with pytest.raises(ValueError, match="is being polled"):
            kvscope.listen(address)
    assert final(listener.trace).resident == {"GPU": 1, "CPU": 1}
    assert all(words in said(listener.trace) for words in ("status 503", "not a JSON array", "were skipped"))


def test_a_busy_server_may_take_any_time_to_answer(monkeypatch):
    for limit in [name for name in vars(sources) if name.endswith("_SECONDS") and name != "CLOSE_SECONDS"]:
        monkeypatch.setattr(sources, limit, 0.2)
    asked, events = threading.Event(), trt_events()

    def slowly():
        asked.set()
        time.sleep(1)
        return json.dumps(events[:3])

    replies = [(200, slowly), (200, json.dumps(events[3:]))]
    with trtllm(replies) as address, kvscope.listen(address) as listener:
        assert asked.wait(120)  # so it is closed in the middle of that poll
    assert (listener.summary()["batches"], listener.flaws) == (len(events), [])


def test_closing_does_not_wait_for_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(sources, "CLOSE_SECONDS", 0.1, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        listener = kvscope.listen(f"http://127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as connection:
            connection.settimeout(20)
            assert connection.recv(4) == b"POST"
            began = time.monotonic()
            listener.close()
            assert time.monotonic() - began < 20
            while connection.recv(1024):  # until the poll hangs up
                pass
    assert any("before the server answered" in gap for gap in listener.trace.check().gaps)


def command(*arguments):
    line = [sys.executable, "-m", "kvscope", "listen", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_command(publish, tmp_path, ending):
    engine, path = publish(), tmp_path / "heard.kvtrace"
    with command(engine.bind(), "-o", path, "--replay", engine.replay) as process:
        engine.subscribed()
        engine.send(*sample("sglang-1.0.1-radix-page16"))
        process.send_signal(ending)
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "Heard 23 batches and missed 0: 109 blocks stored, 87 removed." in output
    assert counts(kvscope.load(path)) == (109, 87)


def test_command_that_hears_nothing(publish, tmp_path):
    with command(publish().bind(), "-o", tmp_path / "none", "--seconds", 0.1) as process:
        assert "--bind" in process.communicate()[1]
    assert "No KV event arrived" in said(kvscope.load(tmp_path / "none"))

"""Whatever happens to a store, the result is a recorded miss and a right reply."""

import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from storage.runs import ALICE, BOB, ask, check_run, ends, failed_puts, make, workers

import kvscope
from kvscope.engine.runner import Runner
from kvscope.engine.storage.clocks import Clock
from kvscope.engine.storage.stores import Folder


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGES = {
    "deleted": (lambda path, _: path.unlink(), "missing"),
    "emptied": (lambda path, _: path.write_bytes(b""), "truncated"),
    "cut short": (lambda path, _: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
    "a pipe": (lambda path, _: make_pipe(path), "truncated"),
    "too long": (lambda path, _: path.write_bytes(path.read_bytes() + b"\0"), "corrupt"),
    "a bit of the tag": (lambda path, _: flip(path, 0), "corrupt"),
    "a bit of the put's name": (lambda path, _: flip(path, 40), "corrupt"),
    "a bit of a value": (lambda path, _: flip(path, -1), "corrupt"),
    "another entry": (shutil.copyfile, "corrupt"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, name):
    damage, reason = DAMAGES[name]
    engine, request = ask(tmp_path)
    nodes, keys = engine.parts.manager.lookup(request).nodes, engine.parts.storage.access.keys
    first, second = (tmp_path / f"{keys.of(node, 4)}.kv" for node in nodes[:2])
    damage(*((first, second) if damage is shutil.copyfile else (second, first)))
    engine, request = ask(tmp_path)
    assert (request.cached_tokens, ends(engine)) == (4, [reason])
    miss = engine.trace.why_miss(request.name)
    assert miss.cause == "not-fetched"
    assert f"ended at position 4 ({reason})" in miss.lines[0].text
    engine, request = ask(tmp_path)
    assert (request.cached_tokens, engine.trace.why_miss(request.name).cause) == (12, "complete")


@pytest.mark.parametrize(
    "location", ["~no-such-user/kv", "a\0b", "mooncake:127.0.0.1:1", Path("mooncake://127.0.0.1:1")]
)
def test_a_mistyped_store_is_refused_and_creates_nothing(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"^storage="):
        make(location)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "code"),
    [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)],
    ids=["read-only", "full"],
)
def test_a_folder_that_cannot_be_written_still_serves(tmp_path, monkeypatch, call, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    ask(tmp_path)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(call, fail)
    engine, request = ask(tmp_path)
    assert request.cached_tokens == 12
    assert failed_puts(engine) > 0
    assert set(tmp_path.iterdir()) == before


def test_two_engines_at_once_on_one_folder(tmp_path):
    def serve(engine):
        with engine:
            return engine.generate([ALICE, BOB, ALICE])

    engines = [make(tmp_path, layout=layout, max_batch=1) for layout in ("NHD", "x-packed")]
    with ThreadPoolExecutor(2) as threads:
        for engine, requests in zip(engines, threads.map(serve, engines), strict=True):
            check_run(engine, requests)
            assert failed_puts(engine) == 0
    assert kvscope.merge([engine.trace for engine in engines]).findings == []


def interrupting(times):
    """A clock that gets Ctrl-C when the engine first waits, and then opens its `gate`."""

    class Interrupting(Clock):
        left, gate = times, threading.Event()

        def sleep(self, finished):
            while self.left:
                self.left -= 1
                signal.raise_signal(signal.SIGINT)
            self.gate.set()
            super().sleep(finished)

    return Interrupting


def hold_back(monkeypatch, verb, gate):
    real = getattr(Folder, verb)
    monkeypatch.setattr(Folder, verb, lambda *args: gate.wait(60) and real(*args))


def test_ctrl_c_during_a_prefetch_leaves_the_engine_usable(tmp_path, monkeypatch):
    ask(tmp_path)
    clock = interrupting(1)
    hold_back(monkeypatch, "get", clock.gate)
    with make(tmp_path, parts=[clock]) as engine:
        request = engine.submit(ALICE)
        with pytest.raises(KeyboardInterrupt):
            engine.run()
        engine.run()
    check_run(engine, [request])
    assert request.cached_tokens == 12


def test_an_abort_during_a_prefetch_drops_its_gets(tmp_path, monkeypatch):
    ask(tmp_path)
    gate, keys, real = threading.Event(), [], Folder.get
    monkeypatch.setattr(Folder, "get", lambda *args: keys.append(args[1]) or real(*args))
    hold_back(monkeypatch, "get", gate)
    with make(tmp_path) as engine:
        engine.abort(engine.submit(ALICE))
        gate.set()
        (request,) = engine.generate(ALICE)
    check_run(engine, [request])
    assert (request.cached_tokens, ends(engine)) == (12, ["complete"])
    assert len(keys) <= 1 + 3  # of the aborted request's three, only one that had begun


def test_a_second_ctrl_c_during_the_puts_of_a_hand_off_leaks_no_block(tmp_path, monkeypatch):
    clock = interrupting(2)
    hold_back(monkeypatch, "put", clock.gate)
    with make(tmp_path, parts=[clock], prefetch="best-effort") as engine, pytest.raises(KeyboardInterrupt):
        engine.hand_off(ALICE)
    assert engine.trace.findings == []
    assert len(list(tmp_path.iterdir())) == 4


def test_close_does_not_wait_again_for_a_call_that_was_given_up(tmp_path, monkeypatch):
    gate = threading.Event()
    hold_back(monkeypatch, "get", gate)
    monkeypatch.setattr("kvscope.engine.storage.link._GRACE", 0)
    engine, patience = make(tmp_path, storage_timeout=0.5), []
    engine.generate(ALICE, max_tokens=1)
    worker = engine.parts.storage.access.link._worker
    with monkeypatch.context() as patch:
        patch.setattr(worker, "join", patience.append)
        engine.close()
    gate.set()
    worker.join()
    assert patience == [0]


def test_a_folder_that_vanishes_in_mid_run(tmp_path):
    ask(tmp_path / "store", BOB)
    with make(tmp_path / "store") as engine:
        alice = engine.submit(ALICE)
        engine.step()
        (tmp_path / "store").rename(tmp_path / "gone")
        bob = engine.submit(BOB)
        engine.run()
    check_run(engine, [alice, bob])
    assert ends(engine) == ["missing", "unreachable"]
    assert failed_puts(engine) > 0


@pytest.mark.parametrize("latency", [None, 1])
def test_a_store_that_hangs_is_given_up_once(tmp_path, monkeypatch, latency):
    gate, calls = threading.Event(), []
    monkeypatch.setattr(Folder, "get", lambda *_: calls.append(gate.wait(60)))
    monkeypatch.setattr(Folder, "close", lambda _: gate.set())
    before = workers()
    with make(tmp_path, prefetch="wait", storage_timeout=0.1, storage_latency=latency) as engine:
        requests = engine.generate([ALICE, BOB])
    check_run(engine, requests)
    assert ends(engine) == ["unreachable"] * 2
    assert (calls, list(tmp_path.iterdir())) == ([True], [])
    assert workers() <= before


def test_a_store_that_fails_slowly_is_left_alone(tmp_path, monkeypatch):
    def fail(*_):
        calls.append(time.sleep(0.3))
        raise OSError

    calls = []
    monkeypatch.setattr(Folder, "get", fail)
    with make(tmp_path) as engine:
        engine.generate([ALICE, BOB], max_tokens=1)
    assert (len(calls), ends(engine)) == (1, ["unreachable"] * 2)


def test_a_step_that_fails_puts_nothing(tmp_path):
    class Failing(Runner):
        def launch(self, batch):
            return lambda: 1 / 0  # by then its blocks are in the tree, and were never computed

    with make(tmp_path, parts=[Failing]) as engine, pytest.raises(ZeroDivisionError):
        engine.generate(ALICE)
    assert list(engine.trace.events("store"))
    assert list(tmp_path.iterdir()) == []


def client(engine):
    return engine.parts.storage.access.link._worker.store.process


@pytest.mark.parametrize("blow", ["kill the master", "freeze the master", "kill the client"])
def test_mooncake_fails_in_mid_run(master, blow):
    before = workers()
    with make(master.url, prefetch="wait", storage_timeout=1) as engine:
        alice = engine.submit(ALICE)
        engine.step()
        if blow == "kill the master":
            master.kill()
        elif blow == "freeze the master":
            master.process.send_signal(signal.SIGSTOP)
        else:
            client(engine).kill()
        began = time.monotonic()
        bob = engine.submit(BOB)
        engine.run()
    assert time.monotonic() - began < 8
    check_run(engine, [alice, bob])
    assert ends(engine)[1] == "unreachable"
    assert failed_puts(engine) > 0
    assert client(engine).returncode is not None
    assert workers() <= before


def test_mooncake_is_down_from_the_start(master):
    master.kill()
    engine, _ = ask(master.url, storage_timeout=0.3)
    assert ends(engine) == ["unreachable"]


def test_values_go_with_the_mooncake_client_that_held_them(master):
    with make(master.url) as prefill:
        (ticket,) = prefill.hand_off(ALICE)
        processes = [psutil.Process(process.pid) for process in (master.process, client(prefill))]
        sockets = [
            one for process in processes for one in process.net_connections() if one.status == "LISTEN"
        ]
        assert len(sockets) == 4
        assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
        client(prefill).kill()
        client(prefill).wait()
    with make(master.url, storage_timeout=1) as decode:
        request = decode.take_over(ticket)
        decode.run()
    check_run(decode, [request])
    assert (request.cached_tokens, ends(decode)) == (0, ["unreachable"])


def test_a_corrupt_mooncake_entry_is_replaced(master):
    with make(master.url) as engine:  # its client holds the entries
        access = engine.parts.storage.access
        key = access.keys.child(access.keys.root("{}"), engine.model.tokenizer.encode(ALICE)[:4])
        access.link._worker.store.put(key, bytes(10_000))
        engine.hand_off(ALICE)
        other, request = ask(master.url)
    assert (ends(engine), ends(other), request.cached_tokens) == (["corrupt"], ["complete"], 12)

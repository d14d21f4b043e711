"""Whatever happens to a store, the result is a recorded miss and a right reply."""

import os
import shutil
import signal
import threading
import time

import psutil
import pytest
from storage.runs import ALICE, BOB, ask, check_run, ends, failed_puts, make, workers

from kvscope.engine.runner import Runner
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
    assert ask(tmp_path)[1].cached_tokens == 12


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

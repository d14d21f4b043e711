"""`listen` against each engine's own cache and ZeroMQ publisher."""

import json
import socket
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import environments
import pytest
from publisher_common import BLOCK_SIZE, prompts

import kvscope


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def counts(listener):
    summary = listener.trace.check().summary
    return [summary["blocks_stored"], summary["blocks_removed"]]


@pytest.mark.parametrize("name", ["vllm-0.36.0", pytest.param("sglang-1.0.1", marks=pytest.mark.full)])
def test_listening(name):
    if not environments.installed(name):
        pytest.skip(f"needs: python tests/engines/environments.py {name}")
    script = Path(__file__).with_name(f"publisher_{name.split('-')[0]}.py")
    endpoint, replay = free_endpoint(), free_endpoint()
    with (
        TemporaryDirectory() as folder,  # a socket's path must be short
        subprocess.Popen(
            [environments.python(name), script, endpoint, replay, f"ipc://{folder}/kv"],
            env=environments.environ(name),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as engine,
    ):
        reports = (json.loads(line[1:]) for line in engine.stdout if line.startswith("@"))
        early = next(reports)
        with (
            kvscope.listen(endpoint, bind=True, replay=replay, topic="kv", prompts=True) as whole,
            kvscope.listen(f"ipc://{folder}/kv") as late_comer,
        ):
            until(lambda: whole.summary()["batches"] > early["batches"] and late_comer.summary()["batches"])
            print(file=engine.stdin, flush=True)
            late = next(reports)
            until(lambda: whole.summary()["batches"] == late["batches"])
            until(lambda: counts(late_comer) == late["counts"])

    assert all(early["counts"] + late["counts"])
    assert counts(whole) == [a + b for a, b in zip(early["counts"], late["counts"], strict=True)]
    assert (whole.resident(), whole.flaws) == ({"GPU": late["resident"]}, [])
    assert "starts at batch" in late_comer.flaws[0]
    assert not late_comer.trace.findings

    paths = {}
    for _, store in whole.trace.events("store"):
        if store.tokens:
            salt, before = paths[store.parent] if store.parent else (store.identity.get("salt"), ())
            paths[store.node] = salt, (*before, *store.tokens)
    assert set(paths.values()) == {
        (salt, tuple(prompt[:end]))
        for prompt, salt in prompts()
        for end in range(BLOCK_SIZE, len(prompt) + 1, BLOCK_SIZE)
    }

"""The whole of vLLM, as a user would run it: an LLM, and a server."""

import json
import signal
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection

import environments
import pytest

import kvscope

NAME = "vllm-0.36.0"
pytestmark = [pytest.mark.full, pytest.mark.skipif(not environments.installed(NAME), reason=f"needs {NAME}")]


def assert_clean(trace, hits):
    report = trace.check()
    assert report.verdict == "clean", str(report)
    assert sum(sum(lookup.hits.values()) for _, lookup in trace.events("lookup")) == hits > 0
    assert list(trace.events("end"))
    ((_, pool),) = trace.events("pool")
    assert (pool.layout.name, pool.layout.nbytes) == ("vllm-cpu", 30 * 17 * 32 * 3 * 2 * 64 * 4)


def test_an_llm_is_clean_and_says_the_same(tmp_path):
    environments.run(NAME, "vllm_engine.py", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["recorded"] == results["plain"]
    assert_clean(kvscope.load(tmp_path / "engine.kvtrace"), results["plain"]["hits"])
    assert "kvscope record" in results["refusal"]
    crashed = kvscope.load(tmp_path / "crash.kvtrace").check()
    assert (crashed.verdict, crashed.summary["errors"]) == ("incomplete", 1)


def complete(server, port, prompt):
    """The reply, once the server is up."""
    while server.poll() is None:
        with suppress(ConnectionRefusedError):
            client = HTTPConnection("127.0.0.1", port)
            body = json.dumps({"prompt": prompt, "max_tokens": 2, "temperature": 0})
            client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            reply = json.load(client.getresponse())
            client.close()
            return reply
        time.sleep(0.5)
    pytest.fail("the server ended")


def test_a_server_is_recorded_until_ctrl_c(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = "serve", "--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"
    command = environments.command(NAME, "vllm_engine.py", *options, record=tmp_path / "served.kvtrace")
    with subprocess.Popen(command, env=environments.environ(NAME) | {"VLLM_PLUGINS": ""}) as server:
        try:
            replies = [complete(server, port, "A few shared words. " * 14 + end) for end in ("One", "Two")]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    hits = replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert_clean(kvscope.load(tmp_path / "served.kvtrace"), hits)

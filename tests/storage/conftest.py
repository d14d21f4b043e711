import os
import socket
import subprocess
import time
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

import pytest


class Master:
    """A real `mooncake_master`, on two free ports of loopback."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as rpc, socket.create_server(("127.0.0.1", 0)) as metrics:
            self.port, metrics_port = rpc.getsockname()[1], metrics.getsockname()[1]
        self.url = f"mooncake://127.0.0.1:{self.port}?segment_mb=32"
        program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
        flags = ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}"]
        flags += ["--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}"]
        self.process = subprocess.Popen(
            [program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def await_start(self):
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        pytest.fail("mooncake_master did not start; it needs libibverbs1, libcurl4 and libnuma1")

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def master():
    if find_spec("mooncake") is None:
        pytest.skip("needs the mooncake extra")
    if missing := [f"lib{name}" for name in ("ibverbs", "curl", "numa") if not find_library(name)]:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"Mooncake needs the system's {', '.join(missing)}; see docs/storage.md")
    master = Master()
    try:
        master.await_start()
        yield master
    finally:
        master.kill()

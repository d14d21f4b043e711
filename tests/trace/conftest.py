import json
from pathlib import Path

import pytest

from kvscope.trace import Recorder


@pytest.fixture
def lines():
    """A small log with a race in its last two lines."""
    return [
        {"op": "pool", "pool": "gpu", "blocks": 4, "block_size": 2},
        {"op": "pool", "pool": "cpu", "blocks": 4, "block_size": 2, "tier": "host"},
        {"op": "request", "request": "ré", "tokens": [7, 8], "identity": {"scale": -1.5e-7, "on": True}},
        {"op": "alloc", "pool": "cpu", "blocks": [0], "holder": "ré"},
        {"op": "write", "pool": "cpu", "slots": [0, 1], "request": "ré", "start": 0, "stream": None},
        {"op": "alloc", "pool": "gpu", "blocks": [1], "holder": "ré"},
        {"op": "copy", "stream": "in", "src": "cpu", "src_slots": [0, 1], "dst": "gpu", "dst_slots": [2, 3]},
        {"op": "read", "stream": "compute", "pool": "gpu", "slots": [2, 3], "request": "ré", "start": 0},
    ]


@pytest.fixture
def write(tmp_path):
    """Writes bytes, or lines as an event log, and returns the path."""

    def write(content, name="run.jsonl"):
        if not isinstance(content, bytes):
            content = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in content).encode()
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.fixture
def rec():
    """A recorder with two pools of eight blocks of two slots."""
    rec = Recorder()
    rec.pool("gpu", blocks=8, block_size=2)
    rec.pool("cpu", blocks=8, block_size=2, tier="host")
    return rec


@pytest.fixture(scope="session")
def saved():
    """A run of the real engine, as format version 1 saved it. Never remake it: it stands for users' files."""
    return Path(__file__).parents[1] / "data" / "version-1.kvtrace"

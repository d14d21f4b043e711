import sys
from pathlib import Path

import msgspec
import pytest

import kvscope

sys.path.append(str(Path(__file__).parent))


@pytest.fixture
def opened(tmp_path):
    """Loads bytes, or a list of messages, from a file whose name says nothing."""

    def opened(content):
        path = tmp_path / "capture"
        path.write_bytes(content if isinstance(content, bytes) else msgspec.msgpack.encode(content))
        return kvscope.load(path)

    return opened

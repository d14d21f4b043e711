"""The process that holds a Mooncake client. It serves one engine, over a pipe, until that is closed."""

import os
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from kvscope.engine.storage.loopback import check_listeners, confine

PUT, GET, REMOVE = b"P", b"G", b"R"
OK, MISSING, FAILED = b"+", b"?", b"!"

_BUFFER_BYTES = 64 << 20  # no entry can be larger
_SETTINGS = {"MC_STORE_CLIENT_METRIC": "0", "MC_STORE_CLIENT_SETUP_RETRIES": "2"}


def serve(descriptor: int, port: int, segment_bytes: int) -> None:
    pipe = Connection(descriptor)
    os.environ.update(_SETTINGS)
    try:
        import mooncake.store

        confine(os.path.dirname(mooncake.store.__file__))
    except (ImportError, OSError) as error:
        pipe.send_bytes(FAILED + str(error).encode())
        return
    pipe.send_bytes(OK)

    client, connected = mooncake.store.MooncakeDistributedStore(), False
    with suppress(EOFError, OSError):
        while True:
            header, data = pipe.recv_bytes(), pipe.recv_bytes()
            if not connected:  # a master that is down is a miss like any other, and may yet come up
                client = mooncake.store.MooncakeDistributedStore()
                sizes, master = (segment_bytes, _BUFFER_BYTES), f"127.0.0.1:{port}"
                connected = client.setup("127.0.0.1", "P2PHANDSHAKE", *sizes, "tcp", "", master) == 0
                check_listeners()
            pipe.send_bytes(_answer(client, header[:1], header[1:].decode(), data) if connected else FAILED)
    client.close()


def _answer(client: Any, verb: bytes, key: str, data: bytes) -> bytes:
    """Mooncake's calls return 0 for success, and do not raise."""
    if verb == PUT:
        return FAILED if client.put(key, data) else OK
    if verb == REMOVE:
        return FAILED if client.remove(key, True) else OK
    found = client.is_exist(key)  # a get gives b"" for a missing key and for an error alike
    if found == 0:
        return MISSING
    value = client.get(key) if found == 1 else b""
    return OK + value if value else FAILED

"""Keeping a native library's servers on 127.0.0.1, in a Linux process that runs nothing else.

Mooncake's client listens on two ports of every interface, whatever address it is given, and one of them
reads and writes its memory for anyone who asks. No setting changes that, so its `bind` is redirected.
"""

import ctypes
import ipaddress
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

# By family: where a sockaddr holds its address, and loopback in that form.
_LOOPBACK = {
    socket.AF_INET: (4, ipaddress.ip_address("127.0.0.1").packed),
    socket.AF_INET6: (8, ipaddress.ip_address("::ffff:127.0.0.1").packed),
}
_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True)
_callbacks: list[object] = []  # the libraries point at these for as long as the process lives


def confine(folder: str) -> None:
    """Make the libraries loaded from `folder` bind to loopback where they ask for every interface."""
    real = ctypes.cast(ctypes.CDLL(None).bind, ctypes.c_void_p).value or 0

    @_Bind
    def bind(descriptor: int, pointer: int, length: int) -> int:
        address = bytearray(ctypes.string_at(pointer, length))
        family = int.from_bytes(address[:2], sys.byteorder)
        for known, (start, loopback) in _LOOPBACK.items():
            field = slice(start, start + len(loopback))
            if family == known and not any(address[field]):
                address[field] = loopback
        return int(_Bind(real)(descriptor, bytes(address), length))

    _callbacks.append(bind)
    # A library calls libc through a table of addresses, which lies among its writable pages.
    redirected = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, *_, path = line.split(maxsplit=5)
        if access.startswith("rw") and path.startswith(os.path.realpath(folder) + os.sep):
            low, high = (int(end, 16) for end in span.split("-"))
            words = (ctypes.c_void_p * ((high - low) // ctypes.sizeof(ctypes.c_void_p))).from_address(low)
            for index in [index for index, word in enumerate(words[:]) if word == real]:
                words[index] = ctypes.cast(bind, ctypes.c_void_p)
                redirected += 1
    if not redirected:
        raise OSError("this build of it cannot be kept from listening on every interface")


def check_listeners() -> None:
    """Raises OSError if this process listens anywhere but on loopback."""
    allowed = {loopback for _, loopback in _LOOPBACK.values()}
    for name in os.listdir("/proc/self/fd"):
        address = None
        with suppress(OSError):  # most are not sockets
            probe = socket.socket(fileno=int(name))
            try:
                if probe.family in _LOOPBACK and probe.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    address = probe.getsockname()[0]
            finally:
                probe.detach()
        if address and ipaddress.ip_address(address).packed not in allowed:
            raise OSError(f"a socket listens on {address}")

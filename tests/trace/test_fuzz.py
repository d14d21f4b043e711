"""A damaged file is either refused in one message, or good enough for everything that reads a trace."""

import contextlib
import json
import random
import struct
import zlib

import msgspec
import pytest

from kvscope.log import chunks
from kvscope.trace import TraceError, load

ODD = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**62,
    -(2**63),
    2**64 - 1,
    1.5,
    "",
    "device",
    "bob",
    [],
    [-1],
    [[]],
    [2**62],
    {},
]


def exercise(path):
    """Whether the file was accepted."""
    try:
        trace, refusal = load(path), ""
    except TraceError as error:
        trace, refusal = None, str(error)
    if trace is None:
        assert refusal.startswith(f"{path}: ")
        return False
    json.dumps(trace.check().to_dict(), allow_nan=False)
    data = trace.to_xarray()
    assert (data.occupancy.sum("state") == data.capacity).all()
    for _, event in trace.events("request"):
        assert trace.why_miss(event.request).lines
        for position in (0, 13):
            try:
                answer = str(trace.why(event.request, position))
            except ValueError as error:
                answer = str(error)
            assert f"position {position}" in answer
    return True


@pytest.fixture(scope="module")
def sample(saved):
    """Far enough into a real run to hold an offload and an onboard."""
    return [msgspec.to_builtins(event) for event in load(saved) if (event.step or 0) in (0, 1, 7, 8, 14, 15)]


def test_changed_fields(sample, write, full):
    rng, accepted, rounds = random.Random(0), 0, 3000 if full else 150
    for _ in range(rounds):
        lines = [dict(line) for line in sample]
        for _ in range(rng.randint(1, 2)):
            line = rng.choice(lines)
            field = rng.choice(list(line))
            match rng.randrange(4):
                case 0:
                    del line[field]
                case 1:
                    lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
                case _:
                    line[field] = rng.choice(ODD)
        verdict = exercise(path := write(lines))
        if verdict:  # only text may say null for a default, so compare what it was read as
            lines = list(load(path))
        body = zlib.compress(msgspec.msgpack.encode(lines))
        with contextlib.nullcontext() if verdict else pytest.raises(TraceError):
            load(write(chunks.HEADER + struct.pack("<II", len(body), len(lines)) + body))
        accepted += verdict
    assert rounds // 10 < accepted < rounds


@pytest.mark.parametrize("form", ["log", "trace", "chunk"])
def test_changed_bytes(sample, saved, write, full, form):
    rng, refused = random.Random(form), 0
    clean = {
        "log": write(sample).read_bytes(),
        "trace": saved.read_bytes(),
        "chunk": msgspec.msgpack.encode(sample),
    }
    for _ in range(3000 if full else 60):
        data = bytearray(clean[form])
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(rng.choice([40, len(data), len(data)]))
            data[place : place + rng.choice([0, 1, 1, 9])] = rng.randbytes(rng.randrange(2))
        if form == "chunk":
            body = zlib.compress(data)
            data = chunks.HEADER + struct.pack("<II", len(body), len(sample)) + body
        refused += not exercise(write(bytes(data)))
    assert refused > 10

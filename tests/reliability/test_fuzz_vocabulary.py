"""Lines drawn from the schema itself, so that every op and field is tried, also those added later."""

import json
import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec import inspect as types
from reliability.costly import save

import kvscope
from kvscope.log import jsonl
from kvscope.log.events import OPS
from kvscope.log.validation import Validator

POOLS, REQUESTS, STREAMS = ["p", "q", "s"], ["a", "b", "c"], ["x", "y"]
NAMES = {
    **dict.fromkeys(("pool", "src", "dst", "hits"), POOLS),
    **dict.fromkeys(("request", "by"), REQUESTS),
    "holder": [*REQUESTS, "cache"],
    "tier": ["device", "host", "storage"],
    "what": ["prefetch", "not observed", "x"],
    "reason": ["cleared", "orphan", "onboard"],
}
VALUES = [None, 1, "a", [1], {"request": "a"}, {"request": "a", "length": 0, "end": "missing"}]
WEIGHTS = {"write": 6, "read": 6, "copy": 4, "alloc": 3, "store": 3}
FIELDS = {op: types.type_info(kind).fields for op, kind in OPS.items()}


def draw(rng, kind, name):
    match kind:
        case types.UnionType():
            return draw(rng, rng.choice([t for t in kind.types if not isinstance(t, types.StructType)]), name)
        case types.IntType():
            if name in ("layers", "heads", "src_heads", "dst_heads", "rank"):
                return rng.randrange(2)
            return rng.choice([0, 0, 1, 1, 2, 3, 4, -1, 7])
        case types.FloatType():
            return rng.choice([0.0, 1.5, -2.0])
        case types.BoolType():
            return rng.random() < 0.5
        case types.StrType():
            return rng.choice(NAMES.get(name, STREAMS))
        case types.ListType():
            return [draw(rng, kind.item_type, name) for _ in range(rng.choice([0, 1, 1, 2, 2, 4]))]
        case types.TupleType():
            return [draw(rng, item, name) for item in kind.item_types]
        case types.DictType():
            return {draw(rng, kind.key_type, name): draw(rng, kind.value_type, name)}
        case types.AnyType():
            return rng.choice(VALUES)
    return None


def valid_log(rng, length=70):
    validator, lines = Validator(), []
    while len(lines) < length:
        op = rng.choices(list(OPS), [WEIGHTS.get(op, 1) for op in OPS])[0]
        op = "pool" if len(lines) < 2 else "request" if len(lines) < 4 else op
        line = {"op": op} | {
            field.name: draw(rng, field.type, field.name)
            for field in FIELDS[op]
            if field.required or rng.random() < (0.8 if field.name in ("request", "slots") else 0.25)
        }
        if op == "pool" and rng.random() < 0.7:
            line |= {"layers": [0, 1], "heads": [0, 1], "width": 4, "blocks": 4}
        if len(lines) > 4 and rng.random() < 0.9:
            line["step"] = len(lines) // 10
        with suppress(kvscope.TraceError):
            validator.admit(jsonl.parse(json.dumps(line).encode()))
            lines.append(line)
    return lines


def ask(trace):
    json.dumps(trace.check().to_dict(), allow_nan=False)
    str(trace.check())
    trace.to_xarray()
    for _, event in trace.events("request"):
        assert trace.why_miss(event.request).lines
        for position in 0, 1:
            try:
                answer = str(trace.why(event.request, position))
            except ValueError as error:
                answer = str(error)
            assert f"position {position}" in answer


def reloaded(trace, folder):
    """What we write is valid too."""
    trace.save(folder / "again.jsonl", force=True)
    return kvscope.load(folder / "again.jsonl")


@pytest.fixture
def seeds(full):
    return range(400 if full else 25)


def test_every_op_and_field_is_drawn():
    seen = Counter(
        (line["op"], name) for seed in range(60) for line in valid_log(random.Random(seed)) for name in line
    )
    assert not {(op, field.name) for op in OPS for field in FIELDS[op]} - seen.keys()


def test_valid_logs_are_checked_asked_and_exported(seeds, tmp_path):
    for seed in seeds:
        trace = kvscope.load(save(valid_log(random.Random(seed)), tmp_path / f"{seed}.jsonl"))
        ask(trace)
        for suffix in ("md", "pftrace", "html"):
            assert kvscope.export(trace, tmp_path / f"out.{suffix}").stat().st_size
        hidden = kvscope.load(kvscope.export(trace, tmp_path / "out.jsonl", force=True))
        assert [f.kind for f in hidden.findings] == [f.kind for f in trace.findings], seed
        ask(kvscope.load(kvscope.export(trace, tmp_path / "cut.jsonl", steps=(3, 5), force=True)))


def test_valid_logs_merge_or_are_refused(seeds, tmp_path):
    merged = 0
    for seed in seeds:
        rng = random.Random(seed)
        logs = [[line | {"rank": 0} for line in valid_log(rng, 40)] for _ in range(2)]
        if seed % 4:  # else random keys, or groups that lack their own rank, get most logs refused
            logs = [[line | {"key": None} for line in log if line["op"] != "group"] for log in logs]
        paths = [save(log, tmp_path / f"{rank}.jsonl") for rank, log in enumerate(logs)]
        try:
            trace = kvscope.merge(paths)
        except kvscope.TraceError:
            continue
        ask(reloaded(trace, tmp_path))
        merged += 1
    assert merged > len(seeds) // 2

"""Captures of real engines, and files as they get damaged."""

import gzip
import json
import random
from collections import Counter

import msgspec
import pytest
from kvwire import CAPTURES, counts, final, held, message, said, sample, stored, trt_events

import kvscope
from kvscope.analysis.narration import narrate
from kvscope.analysis.state import State
from kvscope.analysis.steps import StepSummary
from kvscope.cli import main
from kvscope.log.events import Step
from kvscope.trace import TraceError

COUNTS = {
    "vllm-0.36.0-e2e": (51, 36),
    "vllm-0.36.0-sched-bs16": (96, 65),
    "vllm-0.11.0-sched-bs16": (104, 74),
    "sglang-1.0.1-radix-page16": (109, 87),
}


def brute_force(name):
    """After each batch, the copies of each hash. Also the parent and tokens of each."""
    cache, rows, places = Counter(), [], {}
    for line in (CAPTURES / name / "events.jsonl").read_text().splitlines():
        for event in json.loads(line)["payload"][1]:
            tag, *fields = event.values() if isinstance(event, dict) else event
            if tag == "BlockStored":
                hashes, parent, tokens, size = fields[:4]
                cache.update(("GPU", str(value)) for value in hashes)
                for i, (before, value) in enumerate(zip([parent, *hashes], hashes, strict=False)):
                    places[str(value)] = (before and str(before), tokens[i * size : (i + 1) * size])
            elif tag == "BlockRemoved":
                cache -= Counter(("GPU", str(value)) for value in fields[0])
            else:
                cache.clear()
        rows.append(cache.copy())
    return rows, places


@pytest.mark.parametrize("file", ["frames.msgpack", "replay_frames.msgpack", "events.jsonl"])
@pytest.mark.parametrize("name", COUNTS)
def test_samples(name, file, tmp_path):
    trace = kvscope.load(CAPTURES / name / file)
    assert counts(trace) == COUNTS[name]
    assert not trace.findings
    assert all(word in said(trace) for word in ("no slots", "no requests", "no order"))
    assert not any(word in said(trace) for word in ("gap", "cut off", "never announced", "restarted"))

    expected, places = brute_force(name)
    state, rows = State(), []
    for event in trace:
        if isinstance(event, Step):
            rows.append(held(state))
            assert all((node.parent, node.tokens) == places[key] for key, node in state.nodes.items())
        state.apply(event)
    assert [*rows[1:], held(state)] == expected
    cached = trace.to_xarray().occupancy.sel(pool="GPU", state="cached")
    assert cached.values.tolist() == [row.total() for row in expected]

    for saved in ("saved.kvtrace", "saved.jsonl"):
        trace.save(tmp_path / saved)
        again = kvscope.load(tmp_path / saved)
        assert list(again) == list(trace)
        assert again.check() == trace.check()


def test_command(capsys):
    assert main(["check", "--json", str(CAPTURES / "vllm-0.36.0-e2e/frames.msgpack")]) == 3
    summary = json.loads(capsys.readouterr().out)["summary"]
    assert (summary["blocks_stored"], summary["blocks_removed"]) == (51, 36)


def test_sentences():
    state, sentences, steps = State(), [], {}
    for event in kvscope.load(CAPTURES / "vllm-0.36.0-sched-bs16/frames.msgpack"):
        change = state.apply(event)
        sentences.append(narrate(event, change, state))
        steps.setdefault(event.step, StepSummary()).add(event, change, state)
    text = "\n".join(sentences)
    assert "Not observed: KV events name no slots" in text
    assert "which now has 2 copies" in text
    assert "free block" not in text
    assert "running" not in text
    assert str(steps[0]) == "6 blocks are stored in GPU."
    assert str(steps[58]) == "the cache is reset."


def test_saved_in_other_ways(opened):
    messages = sample("vllm-0.36.0-e2e")
    text = (CAPTURES / "vllm-0.36.0-e2e/events.jsonl").read_bytes()
    replayed = (CAPTURES / "vllm-0.36.0-e2e/replay_frames.msgpack").read_bytes()
    for content in (
        b"".join(map(msgspec.msgpack.encode, messages)),
        msgspec.msgpack.encode(messages) + replayed,
        b"\xef\xbb\xbf\r\n" + text.replace(b"\n", b"\r\n\r\n"),
        json.dumps([json.loads(line) for line in text.splitlines()], indent=1, sort_keys=True).encode(),
        text.replace(b', "payload"', b'.0, "payload"'),
        gzip.compress(text),
        gzip.compress(replayed),
        b"".join(b"INFO up\n(EngineCore pid=7) " + line for line in text.splitlines(keepends=True)),
    ):
        trace = opened(content)
        assert counts(trace) == (51, 36)
        assert "cut off" not in said(trace)


@pytest.mark.parametrize("file", ["events.jsonl", "replay_frames.msgpack"])
def test_a_compressed_capture_that_lacks_its_end_is_a_gap(opened, file):
    data = gzip.compress((CAPTURES / "vllm-0.36.0-sched-bs16" / file).read_bytes())
    assert any("cut off" in gap for gap in opened(data[:-4]).check().gaps)


def test_events_that_python_printed(opened):
    events = trt_events()
    text = f"[]\nLoading the model\nGot 3 events: {events[:3]}\n{events[3:]}\n"
    assert list(opened(text.encode())) == list(opened(json.dumps(events).encode()))
    with pytest.raises(TraceError, match="line 4: it is neither JSON nor a whole list"):
        opened(text[:-20].encode())


def test_every_cut(opened):
    messages = [message(n, stored([n + 1])) for n in range(3)]
    lines = [{"seq": n, "payload": [1.5e-3, [stored([-n - 1], lora_name="é")], 0]} for n in range(3)]
    for head, parts in (
        (b"\x93", [msgspec.msgpack.encode(one) for one in messages]),
        (b"[", [b"," * bool(n) + msgspec.json.encode(line) for n, line in enumerate(lines)]),
    ):
        data = head + b"".join(parts)
        for size in range(1, len(data)):
            whole = sum(len(head) + len(b"".join(parts[: n + 1])) <= size for n in range(3))
            if whole:
                trace = opened(data[:size])
                assert counts(trace) == (whole, 0)
                assert f"cut off after message {whole}" in said(trace)
            else:
                with pytest.raises(TraceError):
                    opened(data[:size])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "holds no KV event"),
        (b"[]\n[]\n", "holds no KV event"),
        ([message(0)], "holds no KV event"),
        ([message(0, {"type": "Other"})], "holds no KV event"),
        ([1, 2, 3], "message 1: it is not a list of ZeroMQ frames"),
        ([message(0, stored([1])), [b"", b"1", b""]], "message 2: .* 8 bytes"),
        ([[b"", bytes(8), b"text"]], "not a batch of KV events"),
        ([message(0, stored([1.5]))], "a block hash must be"),
        ([message(0, stored([1], tokens=["a", "b"]))], "not a batch of KV events"),
        ([message(0, {"type": "BlockRemoved"})], "block_hashes"),
        (b'{"event_id": 0, "data": {}}', "has no `type`"),
        (
            b'{"event_id": 0, "data": {"type": "removed", "block_hashes": []}}\n{"event_id": oops}\n',
            "line 2: .* not one JSON object",
        ),
    ],
)
def test_bad_input(opened, content, cause):
    with pytest.raises(TraceError, match=f"capture: .*{cause}"):
        opened(content)


ODD = [None, True, -1, 0, 2**63, 2**64 - 1, 1e300, "", "GPU@1", "x", [], [None], [[]], {}, {"hex": 1}]


def mutate(value, rng):
    """Change one place in a tree of lists and dicts."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], list | dict) and value[key] and rng.random() < 0.85:
        mutate(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = json.loads(json.dumps(rng.choice(ODD)))


def test_fuzz(opened, tmp_path, full):
    """A damaged capture is refused in one message, or is good for everything that reads a trace."""
    rng, outcomes = random.Random(0), Counter()
    texts = [(CAPTURES / name / "events.jsonl").read_text().splitlines()[:4] for name in COUNTS]
    texts.append(list(map(json.dumps, trt_events())))
    for _ in range(4000 if full else 400):
        if rng.random() < 0.7:
            lines = list(map(json.loads, rng.choice(texts)))
            mutate(rng.choice(lines), rng)
            data = bytearray(json.dumps(lines).encode())
        else:
            data = bytearray(msgspec.msgpack.encode(sample(rng.choice(list(COUNTS)))[:4]))
        for _ in range(rng.choice((0, 0, 1, 3))):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            trace, refusal = opened(bytes(data)), None
        except TraceError as error:
            refusal = str(error)
        outcomes[refusal is None] += 1
        if refusal:
            assert refusal.startswith(f"{tmp_path / 'capture'}: ")
            continue
        assert "no slots" in said(trace)
        trace.save(tmp_path / "saved", force=True)
        assert counts(kvscope.load(tmp_path / "saved")) == counts(trace)
        state = final(trace)
        assert sum(state.resident.values()) == held(state).total()
    assert min(outcomes[True], outcomes[False]) > 50

"""A default export holds nothing that a user or a client chose, and counting its parts reveals no word."""

import ast
import re
import zlib
from collections import Counter
from pathlib import Path
from random import Random

import msgspec
import pytest
from checks.logs import everything, log_of
from checks.randomlogs import random_log
from msgspec import inspect as types
from small_runs import POOL, run, served, write_log
from triage.test_export import SUFFIXES, layers

import kvscope
from kvscope.adapters.recording import Recording
from kvscope.cli import main
from kvscope.log import events as ev
from kvscope.log.store import EventLog
from kvscope.trace import Trace, sharing
from kvscope.trace.names import is_safe

WORD, NUMBER = "Zqx", 777003

GEOMETRY = """rank ranks step block blocks block_size layers heads src_heads dst_heads sink ndim width dims
slots src_slots dst_slots start length offset count copies partial_tokens dropped unchecked_hit_tokens
log_version hits decided size stride itemsize index slot position repeats"""
"""Numbers that say where and how many. No check works without them, so they get no marker."""


def marked(kind, field):
    """A value of this type, with a marker wherever one fits."""
    match kind:
        case types.StrType():
            return {"kind": "race", "at": f"/home/{WORD}/{WORD}.py:3"}.get(field, f"{WORD} {NUMBER}")
        case types.IntType():
            return 1 if field in GEOMETRY.split() else NUMBER
        case types.FloatType():
            return float(NUMBER)
        case types.BoolType():
            return False
        case types.AnyType():
            return {WORD: [WORD, NUMBER]}
        case types.UnionType():
            return [marked(one, field) for one in kind.types if not isinstance(one, types.NoneType)][
                marked.turn
            ]
        case types.ListType() | types.VarTupleType():
            return [] if field in ("elsewhere", "consequences") else [marked(kind.item_type, field)]
        case types.TupleType():
            return [0, 1] if field == "dims" else [1, marked(kind.item_types[1], field)]
        case types.DictType():
            return {marked(kind.key_type, field): marked(kind.value_type, field)}
        case types.StructType():
            return {one.name: marked(one.type, one.name) for one in kind.fields}
    raise AssertionError(f"no marker for {field}")


def marked_trace(turn):
    marked.turn = turn
    ops = ["pool", "request", *(op for op in ev.OPS if op not in ("pool", "request"))]
    lines = [{"op": op, **marked(types.type_info(ev.OPS[op]), op)} for op in ops]
    return Trace(log_of(lines))


def markers(path):
    """Times are doubles, and the rest is text or whole numbers, in one of the file's encodings."""
    forms = [WORD.encode(), b"%d" % NUMBER, f"{NUMBER:,}".encode(), NUMBER.to_bytes(4)]
    forms.append(msgspec.msgpack.encode(float(NUMBER)))
    # Long runs of base64 are decoded by `layers`, and may spell a short marker by chance.
    plain = (re.sub(rb"[A-Za-z0-9+/]{60,}", b"", data) for data in layers(path.read_bytes()))
    return {
        form for data in plain for form in forms if re.search(rb"(?<!\d)%b(?!\d)" % re.escape(form), data)
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("turn", [0, -1])
def test_a_marker_in_every_field_is_in_no_default_export(tmp_path, suffix, turn):
    trace = marked_trace(turn)
    assert not markers(kvscope.export(trace, tmp_path / f"private{suffix}"))
    assert not markers(kvscope.export(trace, tmp_path / f"cut{suffix}", steps=(1, 1)))
    assert markers(kvscope.export(trace, tmp_path / f"open{suffix}", prompts=True))


def test_every_field_is_classified_and_a_new_one_is_not():
    used = {how for kind in ev.OPS.values() for how in sharing.classes(kind).values()}
    assert used == set(sharing.FIELDS.values())

    class Later(ev.Finish):
        excuse: str = ""

    with pytest.raises(KeyError, match="excuse"):
        sharing.classes(Later)


def chosen(lines):
    """The same run, with a marker in each name."""
    fields = "pool", "src", "dst", "request", "stream", "event", "at"
    for line in lines:
        line = line | {field: f"{WORD} {line[field]}" for field in fields if line.get(field)}
        yield (
            line | {"holder": f"{WORD} {line['holder']}"} if line.get("holder", "cache") != "cache" else line
        )


def test_findings_read_the_same_but_for_their_names(full):
    for seed in range(1000 if full else 100):
        plain = Trace(log_of(random_log(seed)))
        for whole in plain, Trace(log_of(chosen(random_log(seed)))):
            shared = sharing.Sharer().copy(whole)
            assert WORD not in msgspec.json.encode(list(shared)).decode(), seed
            for ours, theirs in zip(everything(shared.findings), everything(plain.findings), strict=True):
                texts = [
                    [one.message, *one.details, *(site.text for site in one.sites)] for one in (ours, theirs)
                ]
                if whole is plain:
                    assert len({re.sub(r'"[^"]*"', "", "\n".join(text)) for text in texts}) == 1, texts
                assert (ours.kind, ours.index, ours.repeats) == (theirs.kind, theirs.index, theirs.repeats)
                assert ours.request is None or ours.request in shared._checker._state.chains


def test_each_word_of_the_checks_sentences_is_known():
    folder = Path(kvscope.__file__).parent / "analysis/checks"
    for path in folder.glob("*.py"):
        if path.stem in ("coverage", "report", "state", "shadows"):  # they word no finding
            continue
        tree = ast.parse(path.read_text())
        budgets = [
            node for node in ast.walk(tree) if getattr(getattr(node, "func", None), "attr", "") == "keep"
        ]
        skipped = {id(part) for node in budgets for part in ast.walk(node)}
        skipped |= {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and " " in str(node.value) and id(node) not in skipped:
                assert [w for w in re.findall("[A-Za-z]+", node.value) if not is_safe(w)] == [], path.name


@pytest.mark.parametrize("case", ["onboard-race", "connector-layout", "window-padding", "pipeline-drift"])
def test_the_engines_own_names_stay_and_its_machine_and_folders_go(case, tmp_path):
    whole = kvscope.cases.run(case)
    shared = kvscope.load(path := kvscope.export(whole, tmp_path / "t.jsonl"))
    texts = [re.sub(r'"[^"]*"|node \S+|\s+', "", str(trace.findings[0])) for trace in (shared, whole)]
    assert texts[0] == texts[1]
    assert not re.search(r"alice|bob|/tmp|Linux|torch \d", path.read_text())


def test_a_finding_that_outlived_its_events_is_made_private_too(tmp_path):
    with Recording(tmp_path / "t", last_steps=2, prompts=True) as recording:
        decisions = [
            {"op": "decide", "group": WORD, "what": WORD, "value": NUMBER + n, "rank": n} for n in (0, 1)
        ]
        error = {"op": "error", "message": f"KeyError: {WORD}"}
        lines = [*chosen(run(2, wrong=0)), *decisions, error, *[{"op": "step"}] * 4]
        for event in log_of(lines):
            recording.step() if isinstance(event, ev.Step) else recording.emit(event)
    path = kvscope.export(tmp_path / "t", tmp_path / "shared.jsonl")
    assert (markers(path), bool(markers(tmp_path / "t"))) == (set(), True)
    first, second = kvscope.load(path).findings
    assert re.fullmatch(
        r'request "request-\d" reads positions 0-1 from pool-1 block 0, where .*', first.message
    )
    assert second.kind == "rank-divergence"


def test_names_stay_if_asked_and_prompts_still_go(tmp_path):
    lines = [POOL, *served(f"{WORD}name", NUMBER)]
    path = write_log(tmp_path / "t", [line | {"step": 0} for line in lines])
    assert main(["export", str(path), "-o", str(tmp_path / "t.jsonl"), "--names"]) == 0
    assert markers(tmp_path / "t.jsonl") == {WORD.encode()}


def test_check_names_the_field_of_an_identity_and_not_its_value(tmp_path, capsys):
    request = {"op": "request", "request": "b", "tokens": [0, 0], "identity": {"salt": WORD}}
    lines = [*run(1)[:5], request, {"op": "read", "pool": "gpu", "request": "b", "slots": [0, 1]}]
    for options in [], ["--json"]:
        assert main(["check", str(write_log(tmp_path / "t", lines)), *options]) == 1
        report = capsys.readouterr().out
        assert ("differ in salt" in report, WORD in report) == (True, False)


@pytest.mark.parametrize("late", [False, True])
def test_counting_anything_reveals_no_word(tmp_path, late):
    tokens = [int(Random(n).paretovariate(1)) for n in range(400)]
    digests = [zlib.crc32(b"%d" % token) for token in tokens]  # as a first layer's values have
    log = EventLog()
    log.extend([ev.Pool("v", 400, 1), ev.Request("a", tokens), ev.Alloc("v", list(range(400)), "a")])
    for number, access in enumerate((ev.Write, ev.Read)):
        log.append(access("v", "a", 0, list(range(400)), id=number, digests=None if late else digests))
        log.extend([ev.Digest(number, digests)] if late else [])
    log.extend([event for t in tokens for event in (ev.Decide("g", "token", t), ev.Note("token", t))])
    shared = kvscope.load(kvscope.export(Trace(log), tmp_path / "t.kvtrace"))
    hidden = next(event.digests for event in shared if getattr(event, "digests", None))
    decisions = [event.value for _, event in shared.events("decide")]
    assert [max(Counter(part).values()) for part in (shared[1].tokens, hidden, decisions)] == [1, 1, 1]
    assert len({event.value for _, event in shared.events("note")}) == 1
    assert 120 < sum((ours ^ theirs) & 1 for ours, theirs in zip(hidden, digests, strict=True)) < 280
    assert (shared.findings, shared.check().summary["digests_compared"]) == ([], 400)


def test_a_first_stage_of_one_layer_reveals_no_word(tmp_path):
    prompts = ["I am alice. My secret is red fox.", "I am bob. My secret is red owl."]
    with kvscope.Pipeline(stages=2, split=(1, 3), block_size=4, reuse=False) as pipeline:
        pipeline.generate(prompts, max_tokens=1)

    def equal(trace):
        ids = [event.id for _, event in trace.events("write") if event.rank == 0 and event.request]
        late = {event.of: event.digests for _, event in trace.events("digest")}
        return sum(ours == theirs for ours, theirs in zip(late[ids[0]], late[ids[1]], strict=False))

    shared = kvscope.load(kvscope.export(pipeline.trace, tmp_path / "t.kvtrace"))
    first, second = (event.tokens for _, event in shared.events("request"))
    assert equal(shared) == len({*first} & {*second}) < equal(pipeline.trace)


@pytest.mark.parametrize("names", [False, True])
def test_one_public_decision_does_not_make_its_like_public(tmp_path, names):
    decide = {"op": "decide", "group": "g", "what": "batch"}
    lines = [decide | {"value": 0, "rank": rank, "public": True} for rank in (0, 1)]
    lines += [decide | {"value": [417, "the end", rank], "rank": rank} for rank in (0, 1)]
    text = kvscope.export(Trace(log_of(lines)), tmp_path / "t.md", names=names).read_text()
    assert ("batch = (withheld)" in text, "417" in text, "the end" in text) == (True, False, False)


def test_what_is_ignored_stays_ignored_and_no_more(tmp_path):
    lines = [POOL, *served("a", 0, write=False, at="vendor/utils.py:1")]
    trace = Trace(log_of([*lines, *served("b", 1, write=False, at="engine/utils.py:1")]))
    for rule, verdict in ("unwritten-read@vendor/utils.py", "findings"), ("unwritten-read", "clean"):
        trace.ignore(rule)
        report = kvscope.load(kvscope.export(trace, tmp_path / "t.jsonl", force=True)).check()
        assert (report.verdict, report.headline) == (verdict, trace.check().headline)


@pytest.mark.parametrize("name", ["gpu", "x" * 100, "a"])
def test_a_name_has_one_alias_in_a_finding_and_in_the_events(tmp_path, name):
    lines = served(name, 0, stream="up/acme")
    lines[4]["stream"] = "their own"
    shared = kvscope.load(kvscope.export(Trace(log_of([POOL, *lines])), tmp_path / "t.jsonl"))
    derived = Trace(EventLog())
    derived.log.extend([event for event in shared if event.op != "checked"])
    assert shared.findings[0].message == derived.findings[0].message
    assert [site.text for site in shared.findings[0].sites] == [
        site.text for site in derived.findings[0].sites
    ]


@pytest.mark.parametrize(
    "name", ["session-4155-5512", "pin 4821", "the key is in the first block", "10.0.0.15"]
)
def test_known_words_and_digits_cannot_spell_much(name):
    assert (is_safe(name), is_safe("offload-stream@12")) == (False, True)


def test_the_engines_own_source_lines_stay(tmp_path):
    at = "vllm/v1/core/single_type_kv_cache_manager.py:434"
    shared = kvscope.load(kvscope.export(Trace(log_of(run(1, wrong=0, at=at))), tmp_path / "t.jsonl"))
    assert shared.findings[0].sites[0].at == at

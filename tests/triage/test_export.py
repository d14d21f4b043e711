"""Exports: what they hold, what they must not, and that other programs take them."""

import re
import zlib
from base64 import b64decode
from collections import defaultdict
from contextlib import suppress

import mistune
import pytest
from lab_driver import chromium
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace as Proto
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

import kvscope
from kvscope.cli import main

SUFFIXES = [".html", ".md", ".pftrace", ".kvtrace", ".jsonl"]
WORD, TOKEN = "zanzibar", 987654321
HOSTILE = '</script><img src=x onerror="window.hacked=1">```\n# <b>'


@pytest.fixture(scope="module")
def race():
    return kvscope.cases.run("onboard-race")


def wrong_hit(name="bob"):
    with kvscope.Recorder() as rec:
        rec.config("theirs", {"system": WORD})
        rec.vocab([TOKEN], [WORD])
        rec.pool("gpu", blocks=4, block_size=2)
        rec.step()
        rec.request("ann", [TOKEN, TOKEN], {"salt": WORD}, options={"stop": WORD})
        rec.alloc("gpu", [1], "ann")
        rec.write("gpu", "ann", 0, [2, 3], digests=[TOKEN, TOKEN])
        rec.store(TOKEN, "gpu", 1, tokens=[TOKEN, TOKEN], request="ann")
        rec.step()
        rec.request(name, [TOKEN, TOKEN], {"salt": str(TOKEN)})
        rec.hold("gpu", [1], name)
        rec.read("gpu", name, 0, [2, 3])
        rec.append(name, [TOKEN])
        rec.note("saw", [WORD, TOKEN])
        rec.error(f"ValueError: {WORD} {TOKEN}")
    return rec.trace


def layers(data, depth=3):
    """The bytes, and all that base64, gzip or zlib hide in them."""
    yield data
    if depth:
        for run in re.findall(rb"[A-Za-z0-9+/]{24,}={0,2}", data):
            with suppress(ValueError):
                yield from layers(b64decode(run), depth - 1)
        for start in re.finditer(rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]", data):
            with suppress(zlib.error):
                yield from layers(zlib.decompressobj(47).decompress(data[start.start() :]), depth - 1)


def leaks(path):
    forms = [WORD.encode(code) for code in ("utf-8", "utf-16-le")] + [WORD.encode().hex().encode()]
    forms += [
        b"%d" % TOKEN,
        b"%x" % TOKEN,
        f"{TOKEN:,}".encode(),
        TOKEN.to_bytes(4),
        TOKEN.to_bytes(4, "little"),
    ]
    return [form for data in layers(path.read_bytes()) for form in forms if form in data]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("steps", [None, (1, 1)])
def test_a_marker_is_in_no_default_export(tmp_path, suffix, steps):
    assert not leaks(kvscope.export(wrong_hit(), tmp_path / f"private{suffix}", steps=steps))
    assert leaks(kvscope.export(wrong_hit(), tmp_path / f"open{suffix}", steps=steps, prompts=True))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_engines_secrets_are_in_no_default_export(race, tmp_path, suffix):
    data = b"".join(layers(kvscope.export(race, tmp_path / f"t{suffix}").read_bytes()))
    assert not re.search(rb"\b(owl|fox)\b", data)


def test_a_cut_trace_keeps_its_finding(tmp_path):
    trace = kvscope.load(kvscope.export(wrong_hit(), tmp_path / "t.kvtrace", steps=(1, None)))
    assert [event.step for _, event in trace.events("step")] == [1]
    assert [finding.kind for finding in trace.findings] == ["foreign-read"]


def test_the_report_renders_with_names_as_text(tmp_path, race):
    page = mistune.create_markdown(escape=False)(
        kvscope.export(wrong_hit(HOSTILE), tmp_path / "r.md", names=True).read_text()
    )
    assert "&lt;img" in page
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "h3", "p", "pre", "code", "details", "summary"}
    text = kvscope.export(race, tmp_path / "r.md", prompts=True).read_text()
    assert str(race.findings[0]) in text
    assert "Where that KV came from" in text


def test_the_perfetto_trace_is_well_formed_and_has_an_arrow_for_each_wait(race, tmp_path):
    proto = Proto.FromString(kvscope.export(race, tmp_path / "t.pftrace").read_bytes())
    tracks, depth, clocks, flows = {}, defaultdict(int), defaultdict(int), defaultdict(list)
    for packet in proto.packet:
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert not track.parent_uuid or track.parent_uuid in tracks
            tracks[track.uuid] = track
            continue
        event = packet.track_event
        assert packet.trusted_packet_sequence_id
        assert tracks[event.track_uuid].HasField("counter") == (event.type == TrackEvent.TYPE_COUNTER)
        if tracks[event.track_uuid].name != "findings":
            assert packet.timestamp >= clocks[event.track_uuid]
        clocks[event.track_uuid] = packet.timestamp
        depth[event.track_uuid] += {TrackEvent.TYPE_SLICE_BEGIN: 1, TrackEvent.TYPE_SLICE_END: -1}.get(
            event.type, 0
        )
        assert depth[event.track_uuid] in (0, 1)
        for flow in (*event.flow_ids, *event.terminating_flow_ids):
            flows[flow].append((packet.timestamp, event.categories[0], flow in event.terminating_flow_ids))
    assert not any(depth.values())
    assert {"host", "steps", "findings", "stream compute", "stream onboard"} <= {
        t.name for t in tracks.values()
    }
    arrows = [ends for ends in flows.values() if ends[-1][2]]
    assert len(arrows) == sum(event.event is not None for _, event in race.events("wait", "sync")) > 0
    assert all(first[0] < last[0] and first[1] == "record" for first, last in arrows)
    assert [sorted(op for _, op, _ in ends) for ends in flows.values() if not ends[-1][2]] == [
        ["copy", "read"]
    ]


def test_a_cut_of_a_long_run_has_no_empty_hour_in_perfetto(tmp_path):
    with kvscope.Recorder() as rec:
        rec.pool("gpu", blocks=4, block_size=2, t=0)
        for step in range(2):
            rec.step(t=3600 * step)
            rec.alloc("gpu", [step], "cache", t=3600 * step + 0.001)
    proto = Proto.FromString(kvscope.export(rec, tmp_path / "t.pftrace", steps=(1, 1)).read_bytes())
    times = [packet.timestamp / 1e9 for packet in proto.packet if packet.HasField("track_event")]
    assert 0.0009 < max(times) - min(times) < 0.002


def test_the_page_steps_offline_from_where_the_view_stood(race, tmp_path):
    view = kvscope.debug(race)
    view.show(race.findings[0])
    step = race[view.cursor].step
    with chromium() as browser:
        context = browser.new_context(offline=True, viewport={"width": 1280, "height": 1100})
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request)
        )

        def store(path, expression):
            if page.url != path.as_uri():
                page.goto(path.as_uri())
                page.get_by_text("Block table").first.wait_for()
            return page.evaluate(f"[...kvscopeStores.values()][0].{expression}")

        whole = kvscope.export(view, tmp_path / "whole.html")
        selection = view.selection | {"request": "request-4"}
        assert (store(whole, "cursor"), store(whole, "selection")) == (view.cursor, selection)
        page.get_by_text("Block table").first.click()
        page.keyboard.press("ArrowLeft")
        assert view.cursor - 9 < store(whole, "cursor") < view.cursor
        page.keyboard.press("Home")
        assert store(whole, "cursor") < 5

        part = kvscope.export(view, tmp_path / "part.html", steps=(step - 1, step + 1))
        twin = kvscope.load(kvscope.export(view, tmp_path / "part.kvtrace", steps=(step - 1, step + 1)))
        assert store(part, "cursor") == twin.findings[0].index != view.cursor
        assert store(part, "selection.events") == [site.index for site in twin.findings[0].sites]

        hostile = kvscope.export(wrong_hit(HOSTILE), tmp_path / "hostile.html", prompts=True)
        assert store(hostile, "selection.request") == HOSTILE
        assert "<img src=x" in page.inner_text("body")
        assert (page.evaluate("window.hacked"), page.locator("img").count(), problems) == (None, 0, [])
    view.close()


@pytest.mark.parametrize(
    "given", [{"steps": 1}, {"steps": range(4)}, {"steps": ("0", "1")}, {"selection": "bob"}]
)
def test_a_wrong_argument_is_shown_the_right_form(tmp_path, given):
    with pytest.raises(TypeError, match="such as"):
        kvscope.export(wrong_hit(), tmp_path / "t.html", **given)


def test_the_command_line(tmp_path, capsys):
    wrong_hit().save(source := tmp_path / "t.jsonl")
    before = source.read_bytes()
    assert (
        main(["export", str(source), "-o", str(tmp_path / "out"), "--format", "markdown", "--steps", "1:"])
        == 0
    )
    assert "`foreign-read`" in (tmp_path / "out").read_text()
    for arguments, cause in [
        (["-o", source], "may be a recording"),
        (["-o", tmp_path / "out.txt"], "cannot tell how to write"),
        (["-o", tmp_path / "no/out.md"], "its folder does not exist"),
        (["-o", tmp_path / "a.html", "--steps", "7:9"], "its steps are 0 to 1"),
        (["-o", tmp_path / "a.html", "--cursor", "99"], "outside this trace"),
        (["-o", tmp_path / "a.html", "--finding", "2"], "this trace has 1"),
        (["-o", tmp_path / "a.html", "--finding", "1", "--block", "1"], "give it without those"),
        (["-o", tmp_path / "a.html", "--request", "eve"], "no request 'eve'"),
    ]:
        capsys.readouterr()
        assert main(["export", str(source), *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err
    assert source.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "t.jsonl"]

"""The debugger from Python, and what it sends to the browser."""

import gzip
import json
import random
import re
import threading
import time
from base64 import b64decode
from pathlib import Path

import msgspec
import pytest
from workloads import run_workload

import kvscope
from kvscope import extension
from kvscope.analysis import history, versions
from kvscope.analysis.history import History
from kvscope.analysis.parts import STATUSES
from kvscope.analysis.state import State
from kvscope.widgets import actions, charts, feed, status
from kvscope.widgets.frames import Reel

PROMPT = "I am alice. My secret is red fox. What is my secret?"


def unpack(text):
    return json.loads(text if text.startswith("{") else gzip.decompress(b64decode(text)))


def patched(rows, patches):
    for table, key, fields in json.loads(msgspec.json.encode(patches)):
        if fields is None:
            del rows[table, key]
        else:
            row = rows[table, key] = rows.get((table, key), {}) | fields
            for (_, entries), more in zip(row.get("tables", ()), row.pop("grown", ()), strict=False):
                entries += more
    return rows


def rows_in_browser(view):
    window = unpack(view._window)
    tail = unpack(view._tail) if view._tail else {"frames": [], "base": []}
    frames = window["frames"] + tail["frames"]
    assert 0 <= view.cursor - window["first"] < len(frames)
    rows = patched({}, window["base"] + tail["base"])
    for frame in frames[: view.cursor - window["first"] + 1]:
        patched(rows, frame.get("patches", []))
    return rows


def all_rows(view):
    """From a replay of the whole log, with no keyframes."""
    replay = Replay(view.trace.log)
    return patched({}, Reel(replay, view.cursor + 1, most=10**9).base)


def assert_same(keyframed, replayed):
    for name, node in replayed.nodes.items():  # one by one, before listing loads them all
        assert keyframed.nodes.get(name) == node
    assert len(keyframed.nodes) == len(replayed.nodes)
    keyframed.ordering.unpaid = replayed.ordering.unpaid
    assert keyframed == replayed


class Replay(History):
    def seek(self, count):
        state = State()
        list(self.advance(state, count))
        return state


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(feed, "WINDOW", 64)
    monkeypatch.setattr(feed, "TAIL", 16)
    monkeypatch.setattr(history, "MIN_SPACING", 50)


@pytest.fixture
def engine():
    return kvscope.Engine(device="cpu", block_size=4, device_blocks=8, host_blocks=8)


@pytest.mark.parametrize("seed", range(6))
def test_patches_add_up_to_the_state_at_any_cursor(seed, small_windows):
    trace = run_workload(seed, device="cpu")[0].trace
    view = kvscope.debug(trace)
    for cursor in random.Random(seed).sample(range(len(trace)), 20):
        view.cursor = cursor
        assert rows_in_browser(view) == all_rows(view)


@pytest.mark.parametrize("seed", range(6))
def test_a_partial_window_is_right_in_all_that_it_holds(seed, small_windows, monkeypatch):
    monkeypatch.setattr(feed, "NEAR_ROWS", 0)
    monkeypatch.setattr(feed, "NEAR", 3)
    monkeypatch.setattr(versions, "FEW_ROWS", 0)
    trace, rng = run_workload(seed, device="cpu")[0].trace, random.Random(seed)
    view, lacking = kvscope.debug(trace), 0
    for cursor in rng.sample(range(len(trace) // 4, len(trace)), 12):
        view.selection, view.cursor = {}, cursor
        held, truth = rows_in_browser(view), all_rows(view)
        assert held == {key: truth.get(key) for key in held}
        lacking += len(truth) - len(held)

        window = unpack(view._window)
        before = Replay(trace.log).seek(window["first"])
        for pool, packed in window["partial"]["codes"] if window["partial"] else ():
            codes = [byte >> shift & 3 for byte in b64decode(packed) for shift in (0, 2, 4, 6)]
            statuses = {block: STATUSES[code] for block, code in enumerate(codes) if code}
            assert statuses == {number: block.status for number, block in before.blocks[pool].items()}

        for (table, name), node in truth.items():
            if table == "nodes" and rng.random() < 0.2:
                pool, block = node["copies"][0]
                view.selection = {"pool": pool, "block": block}
                held = rows_in_browser(view)
                assert held["nodes", name] == node
                assert node["parent"] is None or ("nodes", node["parent"]) in held
                assert held[f"blocks/{pool}", block] == truth[f"blocks/{pool}", block]
    assert lacking


def test_a_long_trace_is_shown_before_it_is_checked(monkeypatch):
    monkeypatch.setattr(status, "AT_ONCE", 10)
    trace, go = kvscope.cases.run("onboard-race", device="cpu"), threading.Event()
    check = trace.check
    monkeypatch.setattr(trace, "check", lambda: go.wait() and check())
    view = kvscope.debug(trace)
    view.cursor = 40
    assert view._status["verdict"] == "checking"
    assert rows_in_browser(view) == all_rows(view)
    go.set()
    wait_until(lambda: view._status["verdict"] == "findings")
    assert [finding["kind"] for finding in view._status["findings"]] == ["race"]


def test_an_interrupt_while_reading_leaves_the_view_right(monkeypatch):
    trace = run_workload(0, device="cpu")[0].trace
    keyframed, apply = History(trace.log), State.apply

    def interrupted(state, event):
        change = apply(state, event)
        if state.count == 100:
            raise KeyboardInterrupt
        return change

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(State, "apply", interrupted)
        keyframed.seek(len(trace))
    assert_same(keyframed.seek(len(trace)), Replay(trace.log).seek(len(trace)))


@pytest.mark.parametrize(("seed", "few"), [(0, 4096), (1, 0), (2, 12)])
def test_a_seek_from_a_keyframe_equals_a_replay_from_the_start(seed, few, small_windows, monkeypatch):
    monkeypatch.setattr(versions, "FEW_ROWS", few)
    trace = run_workload(seed, device="cpu")[0].trace
    keyframed, state = History(trace.log), State()
    keyframed.seek(len(trace))
    assert len(keyframed._keyframes) > 2
    for event in trace:
        state.apply(event)
        if state.count % 13 == 0:
            assert_same(keyframed.seek(state.count), state)


def test_the_cursor_follows_a_live_engine_only_from_the_end(engine, small_windows):
    view = kvscope.debug(engine)
    engine.submit(PROMPT, max_tokens=8)
    while engine.busy:
        engine.step()
        assert view.cursor == len(engine.trace) - 1
        assert rows_in_browser(view) == all_rows(view)
    view.cursor = 5
    engine.generate(PROMPT, max_tokens=8)
    assert view.cursor == 5
    view.cursor = -1
    assert view.sentence.startswith("r1 releases")


def test_every_event_and_step_has_a_sentence():
    trace = run_workload(1, device="cpu")[0].trace
    window = unpack(kvscope.debug(trace)._window)
    assert len(window["frames"]) == len(trace)
    assert all(len(frame["say"].split()) > 2 and "None" not in frame["say"] for frame in window["frames"])
    assert [step for step, _, _ in window["summaries"]] == [event.step for _, event in trace.events("step")]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"blok": 1}, "has no 'blok'"),
        ({"block": 8}, "blocks 0-7, not 8"),
        ({"block": -1}, "from 0 up"),
        ({"block": "1"}, "from 0 up"),
        ({"pool": "disk"}, "no pool 'disk'; it has device, host"),
        ({"request": "eve"}, "no request 'eve'"),
        ({"position": 1}, "needs a request"),
    ],
)
def test_a_bad_selection_is_refused_and_the_old_one_kept(engine, selection, message):
    view = kvscope.debug(engine)
    view.selection = {"request": engine.submit(PROMPT, max_tokens=1), "block": 2}
    with pytest.raises(ValueError, match=message):
        view.selection = selection
    assert view.selection == {"request": "r0", "pool": "device", "block": 2}


def test_bad_sources_and_cursors_are_refused(engine):
    with pytest.raises(TypeError, match="not int"):
        kvscope.debug(3)
    with pytest.raises(IndexError, match="outside this trace"):
        kvscope.debug(engine).cursor = 99


def test_a_view_of_a_recorder_starts_empty_and_grows():
    recorder = kvscope.Recorder()
    view = kvscope.debug(recorder)
    assert (view.cursor, view.sentence) == (-1, "Nothing has been recorded yet.")
    recorder.pool("gpu", blocks=4, block_size=2)
    assert view.sentence == "The gpu pool starts with 4 free blocks of 2 tokens each."


@pytest.mark.parametrize(
    ("conditions", "is_hit"),
    [
        ({"op": "offload"}, lambda e: e.op == "copy" and e.dst == "host"),
        ({"op": "write", "block": 2}, lambda e: e.op == "write" and any(slot // 4 == 2 for slot in e.slots)),
        ({"op": "append", "request": "r1"}, lambda e: e.op == "append" and e.request == "r1"),
        (
            {"when": lambda e: e.op == "sync" and e.step % 5 == 0},
            lambda e: e.op == "sync" and e.step % 5 == 0,
        ),
    ],
)
def test_continue_and_reverse_visit_every_hit(engine, conditions, is_hit):
    view = kvscope.debug(engine)
    for secret in ("red fox", "blue owl", "shy yak"):
        engine.submit(f"My secret is {secret}. I am bob. What is my secret?", max_tokens=8)
    view.breakpoints.add(**conditions)
    forward = [hit.index for hit in iter(view.forward, None)]
    assert not engine.busy
    assert forward == [index for index, event in engine.trace.events() if is_hit(event)] != []
    assert [hit.index for hit in iter(view.reverse, None)] == forward[::-1]
    assert view.cursor == 0


def test_a_breakpoint_on_a_finding_stops_the_live_run():
    engine = kvscope.cases.start("onboard-race", device="cpu")
    view = kvscope.debug(engine)
    view.breakpoints.add(finding="race")
    hit = view.forward()
    assert engine.busy
    assert view.cursor == hit.index == engine.trace.findings[0].index
    view.show(engine.trace.findings[0])
    assert view.selection["finding"] == 0


def test_a_closed_view_lets_go_of_its_engine(engine):
    view = kvscope.debug(engine)
    actions.perform(view, {"do": "submit", "prompt": PROMPT, "maxTokens": 8})
    view.close()
    cursor = view.cursor
    engine.run()
    assert (view.engine, view.cursor) == (None, cursor)


def test_characters_that_span_tokens_are_shown_whole(engine):
    engine.submit("Say 日本語", max_tokens=1)
    assert kvscope.debug(engine).sentence.endswith("“Say 日本語”")


def test_odd_logs_are_told_as_they_are():
    rec = kvscope.Recorder()
    view = kvscope.debug(rec)
    rec.pool("gpu", blocks=4, block_size=2)
    rec.write("gpu", slots=[99])
    assert view.sentence == "The batch has 1 padding row, written to no valid slot of the gpu pool."
    rec.request("a", tokens=[7])
    rec.alloc("gpu", blocks=[1], holder="a")
    rec.write("gpu", slots=[2, 3], request="a", start=0)
    rec.append("a", tokens=[8])
    view.refresh()
    assert rows_in_browser(view)["blocks/gpu", 1]["pieces"] == [" 7", " 8"]


@pytest.mark.full
def test_a_real_tokenizers_split_characters_are_shown_whole():
    engine = kvscope.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", host_blocks=0)
    engine.submit("Say hi 😀 日本語")
    assert kvscope.debug(engine).sentence.endswith("“Say hi 😀 日本語”")


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def test_a_thread_is_followed_to_its_last_event_in_few_updates():
    rec, updates = kvscope.Recorder(), []
    view = kvscope.debug(rec)
    view.observe(lambda _: updates.append(threading.current_thread()), "_status")
    thread = threading.Thread(target=lambda: [rec.record("e") for _ in range(5000)])
    thread.start()
    thread.join()
    wait_until(lambda: view._status["total"] == 5000)
    assert view.cursor == 4999
    assert len(updates) < 500
    assert thread not in updates
    view.close()


def test_a_view_moves_on_when_its_source_starts_a_new_trace():
    rec, shorter = kvscope.Recorder(), kvscope.Recorder()
    for _ in range(9):
        rec.record("e")
    view = kvscope.debug(rec)
    rec.continue_in(shorter.trace.log)
    rec.error("later")
    wait_until(lambda: view.trace is rec.trace)
    assert (view.sentence, view.cursor) == ("The engine raised: later", 0)


def test_the_magic_keeps_one_view_of_a_source_that_starts_a_new_trace(monkeypatch):
    shown = []
    monkeypatch.setattr(extension, "display", shown.append)
    cell, rec = extension._Cell({}, ""), kvscope.Recorder()
    cell.on_activity(rec)
    rec.continue_in(kvscope.Recorder().trace.log)
    cell.on_activity(rec)
    assert len(shown) == 1


def test_unknown_panes_are_refused():
    with pytest.raises(ValueError, match="blocks, tree, timeline, strides; got"):
        kvscope.debug(kvscope.Recorder(), panes=["block"])


def test_charts_and_views_share_their_colours():
    style = (Path(charts.__file__).parent / "static/style.css").read_text("utf-8")
    for name, (colour, _) in zip(("held", "in-flight", "cached"), charts.STYLES, strict=False):
        assert re.findall(rf"--kv-{name}: (\S+);", style) == [colour]

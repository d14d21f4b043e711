"""Search, help, tooltips and copied code, and each kind of trace, in pages that have no kernel."""

import ast
import random
from pathlib import Path

from playwright.sync_api import expect

import kvscope
from kvscope.widgets.feed import opening

DATA = Path(__file__).parents[1] / "data"
HOSTILE = "</script><img src=x onerror='window.ran=1'><script>window.ran=1</script><!--\"\\\u2028!ls\n"


def hostile_trace():
    rec, pool = kvscope.Recorder(), f"pool{HOSTILE}"
    rec.config(HOSTILE)
    rec.pool(pool, 4, 2, tier=HOSTILE, layout=HOSTILE)
    rec.vocab([7], [HOSTILE])
    rec.note("not observed", HOSTILE)
    rec.step()
    rec.request(HOSTILE, [7, 8], identity={HOSTILE: HOSTILE})
    rec.lookup(HOSTILE, hits={pool: 0})
    rec.alloc(pool, [1], HOSTILE)
    rec.write(pool, HOSTILE, 0, [2, 3], HOSTILE)
    rec.store(HOSTILE, pool, 1, tokens=[7, 8], request=HOSTILE)
    rec.read(pool, HOSTILE, 0, [2], at=HOSTILE)
    return rec.trace


def copied(view, trace):
    """Runs the code that the view copies, and gives the view that it makes."""
    view.press("y")
    code, names = view(".kv-sheet pre").text_content(), {"trace": trace}
    assert len(code.splitlines()) == code.count("\n") + 1
    exec(compile(ast.parse(code), "copied", "exec"), names)
    view.press("Escape")
    names["view"].close()
    return names["view"]


def test_markup_stays_text_everywhere(show, capsys):
    trace = hostile_trace()
    view, shown = show(trace), "<img src=x"
    view.press("n")
    view(".kv-findings summary").click()
    for part in (
        ".kv-say",
        ".kv-findings ul",
        ".kv-sites",
        ".kv-blocks",
        ".kv-tree",
        ".kv-strides",
        ".kv-subject",
    ):
        expect(view(part)).to_contain_text(shown)
    for target in (
        ".kv-request",
        ".kv-entry",
        ".kv-cell[data-block='1']",
        ".kv-edge",
        ".kv-op[data-op=write]",
    ):
        view(target).first.hover()
        expect(view(".kv-tip")).to_be_visible()
        expect(view(".kv-tip")).to_contain_text(shown)
        view.press("Shift")
        expect(view(".kv-tip")).to_be_hidden()
    view.root.get_by_label("Search").fill("<img")
    for kind in ("request", "block", "event"):
        expect(view(f".kv-results [data-kind={kind}] mark").first).to_have_text("<img")
    view(".kv-results [data-kind=request]").click()
    assert copied(view, trace).selection == {"request": HOSTILE}
    assert capsys.readouterr().out == f"{trace.why_miss(HOSTILE)}\n"


def test_markup_stays_text_in_charts(browser):
    trace, page = hostile_trace(), browser.new_page()
    for chart in (trace.plot.occupancy, trace.plot.hits):
        page.set_content(chart().to_html())
        expect(page.locator(".main-svg").filter(has_text="<img src=x").first).to_be_attached()
        assert page.evaluate("window.ran") is None
    page.close()


def test_search_and_copied_code_lead_to_the_same_place(show, capsys):
    trace = kvscope.cases.run("onboard-race", device="cpu")
    view = show(trace, 0)

    def find(words, kind):
        view.press("/")
        view.root.page.keyboard.type(words)
        view(f".kv-results [data-kind={kind}]").first.click()
        return copied(view, trace)

    again = find("CAROL", "request")
    assert (trace[again.cursor].op, again.selection) == ("request", {"request": "carol"})
    assert trace[find("step 15", "step").cursor + 1].step == 16
    assert find("host 3", "block").selection == {"pool": "host", "block": 3}
    assert capsys.readouterr().out.endswith(f"{trace.holders('host', 3, at=view.cursor)}\n")
    find("blue owl", "event")
    expect(view.event).to_contain_text("blue owl")
    view.root.get_by_label("Search").fill("no such words")
    expect(view(".kv-results")).to_have_text("Nothing matches.")

    view.press("n")
    assert copied(view, trace).cursor == trace.findings[0].index
    assert capsys.readouterr().out.endswith(f"{trace.findings[0]}\n")
    view.press("?")
    expect(view(".kv-sheet")).to_contain_text("One engine step")
    view.press("Escape")
    expect(view(".kv-sheet")).to_be_hidden()
    expect(view(".kv-finding.kv-open")).to_be_visible()


def test_a_stream_of_kv_events_shows_its_tree_and_says_what_it_lacks(show):
    trace = kvscope.load(DATA / "captures/vllm-0.36.0-sched-bs16/frames.msgpack")
    at = opening(trace.log)
    ops = [event.op for event in trace][: at + 1]
    view = show(trace, at)
    expect(view(".kv-totals")).to_contain_text(f"{ops.count('store') - ops.count('evict')} blocks cached")
    expect(view(".kv-blocks")).to_contain_text("no requests or block numbers")
    expect(view("[data-pane=strides].kv-idle")).to_contain_text("no layout")
    view(".kv-node[data-mark]").click()
    assert copied(view, trace).selection == {"node": trace[at].node}
    view.do("history")
    expect(view(".kv-answer button").first).to_contain_text("joins the reuse tree")


def test_inferred_accesses_and_long_tables(show):
    rec = kvscope.Recorder()
    rec.pool("gpu", 4096, 1)
    rec.request("a", [(1 << 52) + token for token in range(100)])
    rec.alloc("gpu", blocks := [*range(200, 299), 7], "a")
    rec.write("gpu", "a", 0, blocks, inferred=True)
    view = show(rec.trace)
    expect(view(".kv-entry")).to_have_text(["0–98→200–298", "99→7"])
    expect(view.event).to_contain_text("inferred")
    expect(view(".kv-op[data-inferred]")).to_have_attribute("data-lane", "model")
    expect(view("[data-pane=tree].kv-idle")).to_contain_text("no reuse tree")
    expect(view.step).to_be_hidden()


def test_only_the_panes_that_are_asked_for(show):
    view = show(kvscope.load(DATA / "version-1.kvtrace"), 40, {"block": 1}, panes=["tree", "blocks"])
    expect(view(".kv-pane h4")).to_have_text(["Reuse tree", "Block table"])
    expect(view(".kv-cell.kv-selected")).to_have_attribute("data-block", "1")
    assert view.cursor == 40


def test_nodes_named_by_64_bit_hashes_stay_apart(show):
    rec = kvscope.Recorder()
    rec.pool("gpu", 4, 2)
    rec.store(1 << 62, "gpu", tokens=[1, 2])
    rec.store((1 << 62) + 1, "gpu", parent=1 << 62, tokens=[3, 4])
    view = show(rec.trace, -1, {"node": 1 << 62})
    expect(view(".kv-node.kv-selected")).to_contain_text("1 2")
    view.node("3 4").click()
    assert copied(view, rec.trace).selection == {"node": (1 << 62) + 1}


DRAWING = """(root) => [".kv-blocks", ".kv-tree"].map((pane) =>
  [...root.querySelectorAll(`${pane} :is([data-status], .kv-request, .kv-node, path)`)]
    .map((part) => [part.textContent, ...[...part.attributes].map(({ value }) => value)].join("|"))
    .sort())"""


def test_what_moves_leave_drawn_is_what_a_fresh_view_draws(show):
    trace, rng = kvscope.cases.run("onboard-race", device="cpu"), random.Random(0)
    view, cursor, seen = show(trace, 0), 0, {}
    for visit in range(60):
        cursor = rng.randrange(len(trace)) if visit % 6 == 0 else max(0, cursor - 1)
        view("input[type=range]").fill(str(cursor))
        assert view.cursor == cursor
        seen[cursor] = view.root.evaluate(DRAWING)
    for cursor in rng.sample(sorted(seen), 6):
        view = show(trace, cursor)
        assert view.cursor == cursor
        assert view.root.evaluate(DRAWING) == seen[cursor]


def test_a_chain_of_one_token_nodes_folds_up_to_its_fork(show):
    rec = kvscope.Recorder()
    rec.pool("gpu", 4096, 1)
    for node in range(300):
        rec.store(node, "gpu", node, parent=99 if node == 200 else node - 1 if node else None, tokens=[node])
    rec.store("a", "gpu", parent="b", tokens=[1])
    rec.store("b", "gpu", parent="a", tokens=[2])  # a circle hangs from no root
    view = show(rec.trace, 300)
    expect(view(".kv-copies")).to_have_text([f"gpu {n}…{n + 99}100 nodes" for n in (0, 100, 200)])
    view.press("End")
    assert view.cursor == 302
    view("input[type=range]").first.fill("200")
    expect(view(".kv-copies")).to_have_text(["gpu 0…199200 nodes"])

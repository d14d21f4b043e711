"""The debugger in real JupyterLab, beyond what the tour does."""

import json

from lab_driver import View
from playwright.sync_api import expect

HOSTILE = "</script><img src=x onerror='window.ran=1'><script>window.ran=1</script><!--"


def test_a_finding_selects_both_accesses(lab):
    lab.new(
        "finding.ipynb",
        'import kvscope\ntrace = kvscope.cases.run("onboard-race")\nview = kvscope.debug(trace)\nview',
        "import json\nrace = trace.findings[0]\n"
        "print(json.dumps([view.cursor, view.selection, race.to_dict()]))",
    )
    view = View(lab.run(0))
    view(".kv-finding[data-kind=race] button").first.click()
    expect(view(".kv-finding.kv-open")).to_contain_text("Missing: compute must wait")
    expect(view("[data-arrow=missing]")).to_be_visible()
    view.do("holders")  # an answer shows that the kernel has heard of the click
    expect(view(".kv-answer")).to_contain_text("held by")
    cursor, selection, race = json.loads(lab.run(1).locator(".jp-OutputArea-output").inner_text())

    assert cursor == race["index"] == view.cursor
    assert selection["events"][:2] == [site["index"] for site in race["sites"][:2]]
    for site, lane in zip(race["sites"], ("onboard", "compute"), strict=False):
        expect(view(f'.kv-op.kv-selected[data-event="{site["index"]}"]')).to_have_attribute("data-lane", lane)
    expect(view(".kv-cell.kv-selected")).to_have_attribute("data-block", str(race["block"]))
    expect(view(".kv-copy.kv-selected")).to_contain_text(f"device {race['block']}")
    expect(view(".kv-index")).to_contain_text(f"block {race['block']},")

    view.do("why-miss")
    expect(view(".kv-answer")).to_contain_text("reused")
    view.do("why")
    view(".kv-answer button").filter(has_text="writes").click()
    expect(view.event).to_contain_text("is written to")


def test_driving_a_live_engine(lab):
    lab.new(
        "live.ipynb",
        "%load_ext kvscope\nimport kvscope, pathlib, time\n"
        "engine = kvscope.Engine(block_size=4, device_blocks=8)",
        '%%kvscope view\nengine.submit("My secret is red fox. Say my secret.", max_tokens=8)\nengine.step()\n'
        'while not pathlib.Path("go").exists(): time.sleep(0.05)\nengine.run()',
        "import ipywidgets\nipywidgets.HBox([view.tree, view.timeline])",
        "%%kvscope\nraise KeyError('shown' + ' once')",
    )
    lab.run(0)
    cell = lab.run(1, wait=False)
    view = View(cell)
    expect(view.step).to_contain_text("Step 1r0 starts")
    expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    (lab.folder / "go").touch()
    expect(view.step).to_contain_text("r0 finishes")
    lab.idle()

    view.press("ArrowRight")
    expect(view.event).to_contain_text("The engine is idle")
    view.press("d", 2)
    expect(lab.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(4)

    prompt = view.root.get_by_label("Prompt")
    prompt.fill("x" * 99)
    prompt.press("Enter")
    expect(view(".kv-prompt")).to_contain_text("the device pool has 8")
    prompt.fill("My secret is gold crab. Say my secret.")
    prompt.press("Enter")
    expect(view("[data-request=r1]")).to_contain_text("waiting")
    view.press("ArrowRight")
    expect(view.event).to_contain_text("A step begins")

    view("[data-request=r1] b").click()
    view.do("watch")
    view.do("forward")
    expect(view.event).to_contain_text("r1 is admitted")
    view.do("reverse")
    expect(view.event).to_contain_text("r1 arrives")
    view.do("unwatch")
    expect(view("[data-do=forward]")).to_have_count(0)
    view.do("step-forward")
    view.do("play")
    expect(view(".kv-subject")).to_contain_text("Your secret is gold crab.")
    expect(view.event).to_contain_text("The engine is idle")

    tree, timeline = (View(lab.run(2) if number == 0 else lab.cell(2), number) for number in (0, 1))
    tree("input[type=range]").fill("20")
    expect(timeline.root).to_have_attribute("data-cursor", "20")
    expect(tree(".kv-pane")).to_have_count(1)
    assert lab.run(3).locator(".jp-OutputArea").inner_text().count("KeyError: 'shown once'") == 1


def test_stepping_back_holds_while_a_long_cell_runs(lab):
    lab.new(
        "long.ipynb",
        "import kvscope, pathlib, time\nrec = kvscope.Recorder()\n"
        "for _ in range(10): rec.record('e')\nview = kvscope.debug(rec)\ndisplay(view)\n"
        "while not pathlib.Path('more').exists(): time.sleep(0.05)\n"
        "for _ in range(20000): rec.record('e')",
        "print(view.cursor)",
    )
    view = View(lab.run(0, wait=False))
    view.press("ArrowLeft")
    (lab.folder / "more").touch()
    expect(view(".kv-where")).to_have_text("event 8 of 20,009")
    expect(lab.run(1).locator(".jp-OutputArea-output")).to_have_text("8")
    assert view.cursor == 8


def test_running_a_cell_again_frees_its_old_engine(lab):
    lab.new(
        "again.ipynb",
        "import gc, kvscope\nkvscope.debug(kvscope.Engine())",
        "gc.collect()\nprint(sum(type(thing) is kvscope.Engine for thing in gc.get_objects()))\n"
        "print(len(kvscope.live.watchers))",
    )
    for _ in range(3):
        lab.run(0)
    expect(lab.run(1).locator(".jp-OutputArea-output")).to_have_text("1\n1")
    expect(View(lab.cell(0))(".kv-source")).to_contain_text("live engine")


def test_a_large_log_with_hostile_names(lab):
    lines = [
        {"op": "pool", "pool": "gpu", "blocks": 131072, "block_size": 2},
        {"op": "pool", "pool": HOSTILE, "blocks": 2, "block_size": 2, "tier": "host"},
        {"op": "vocab", "tokens": [7], "texts": [HOSTILE]},
        {"op": "request", "request": HOSTILE, "tokens": [7, 8], "identity": {HOSTILE: HOSTILE}},
        {"op": "alloc", "pool": "gpu", "blocks": list(range(70000, 90000)), "holder": HOSTILE},
        {
            "op": "write",
            "pool": "gpu",
            "slots": [160000, 160001],
            "request": HOSTILE,
            "start": 0,
            "stream": HOSTILE,
        },
        {"op": "store", "node": HOSTILE, "pool": "gpu", "block": 80000, "tokens": [7, 8], "request": HOSTILE},
        *[{"op": "record", "stream": "other", "event": f"e{i}"} for i in range(20000)],
        {"op": "read", "pool": "gpu", "slots": [160000], "request": HOSTILE, "start": 0, "at": HOSTILE},
    ]
    (lab.folder / "big.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    lab.new("big.ipynb", 'import kvscope\nview = kvscope.debug("big.jsonl")\nview', "view.cursor = 100")
    view = View(lab.run(0))
    assert view.totals("gpu") == {"free": 111072, "held": 20000, "cached": 0, "in flight": 0}
    expect(view("[data-pane=strides]")).to_contain_text("no layout")
    view(".kv-finding button").click()
    expect(view(".kv-sites")).to_contain_text(HOSTILE)
    for _ in range(6):
        view('.kv-pool[data-pool="gpu"] [data-do=zoom-in]').click()
    expect(view.block("gpu", 80000)).to_contain_text(HOSTILE)
    expect(view(".kv-node")).to_contain_text(HOSTILE)

    view.press("Home")  # far outside the window that the browser holds
    expect(view.root).to_have_attribute("data-cursor", "0")
    assert view.totals("gpu")["free"] == 131072
    view.press("End")
    expect(view.event).to_contain_text("Attention for")
    view.press("Control+Enter")  # still the notebook's: it runs this cell again
    expect(lab.cell(0).locator(".jp-InputPrompt")).to_have_text("[2]:")
    lab.run(1)
    view.root.scroll_into_view_if_needed()
    expect(view.root).to_have_attribute("data-cursor", "100")
    view.press("End")
    expect(view.event).to_contain_text("Attention for")
    light = view.root.evaluate("(root) => getComputedStyle(root).backgroundColor")
    lab.theme("Dark")
    expect(view.root).not_to_have_css("background-color", light)
    lab.theme("Light")

    lab.save()
    lab.stop_kernels()
    lab.open("big.ipynb")
    saved = View(lab.cell(0))
    expect(saved(".kv-source")).to_contain_text("–20,007, no kernel")
    saved.press("Home")
    expect(saved.event).to_contain_text("outside the saved range")
    assert lab.page.evaluate("window.ran") is None
    expect(lab.page.locator(".jp-OutputArea img")).to_have_count(0)


def test_following_a_thread_after_its_cell_has_ended(lab):
    lab.new(
        "thread.ipynb",
        "import kvscope, pathlib, threading, time\nrec = kvscope.Recorder()\nrec.pool('gpu', 4, 2)\n"
        "def work():\n    while not pathlib.Path('start').exists(): time.sleep(0.05)\n"
        "    rec.request('early', [70123])\n    rec.finish('early')\n"
        "    for _ in range(20000): rec.record('e')\n    rec.error('the last one')\n"
        "threading.Thread(target=work).start()\nkvscope.debug(rec)",
    )
    view = View(lab.run(0))
    (lab.folder / "start").touch()
    expect(view.event).to_contain_text("the last one")
    expect(view(".kv-source")).to_contain_text("updated")
    view.root.get_by_label("Search").fill("70123")
    view(".kv-results [data-kind=more]").click()
    view(".kv-results [data-kind=request]").click()
    expect(view.event).to_contain_text("early arrives")
    view.do("copy")
    expect(view(".kv-sheet pre")).to_contain_text("trace = rec.trace\n")


def test_a_long_trace_with_large_pools_is_fetched_as_it_is_looked_at(lab):
    lines = [{"op": "pool", "pool": "gpu", "blocks": 12000, "block_size": 2}]
    for block in range(12000):
        place = {"pool": "gpu", "step": block // 10}
        lines.append({"op": "adopt", "blocks": [block], "holder": "cache", **place})
        parent = block - 1 if block % 10 else None
        lines.append(
            {"op": "store", "node": block, "block": block, "parent": parent, "tokens": [block, 0], **place}
        )
    (lab.folder / "long.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    lab.new("large.ipynb", 'import kvscope\nkvscope.debug("long.jsonl")')
    view = View(lab.run(0))
    expect(view("[data-pane=tree] header")).to_contain_text("nearby branches")
    view.root.get_by_label("Search").fill("gpu 1234")
    view(".kv-results [data-kind=block]").first.click()
    expect(view(".kv-node").filter(has=lab.page.locator(".kv-copy.kv-selected"))).to_contain_text("1234 0")
    expect(view.node("1230 0")).to_be_visible()
    for _ in range(4):
        view(".kv-pool [data-do=zoom-in]").click()
    expect(view.block("gpu", 1250).locator(".kv-refs")).to_have_text("×1")

    view("input[type=range]").first.fill("3001")
    expect(view.root).to_have_attribute("data-cursor", "3001")
    assert view.totals("gpu")["cached"] == 1501
    for end in range(3020, 3120, 20):  # past the edge of the narrow window that a jump gets
        view.press("Shift+ArrowRight")
        expect(view.root).to_have_attribute("data-cursor", str(end))
    lab.page.wait_for_function("[...kvscopeStores.values()].every((store) => store.overview)")
    overview = "[...kvscopeStores.values()][0].overview('gpu', 20000).totals[2]"
    assert lab.page.evaluate(overview) == 10000

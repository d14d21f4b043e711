"""The tour's text, followed key by key and click by click in real JupyterLab."""

import re

from lab_driver import SLOW, View
from playwright.sync_api import expect

SETUP, RECORD, DEBUG, WHY, DRIVE, PLOT, ARRAYS = range(7)


def go_on_to(lab, number):
    """Press Shift+Enter until that code cell has run, and no other."""
    cell = lab.cell(number)
    for _ in range(4):
        active = "jp-mod-active" in cell.get_attribute("class")
        lab.page.keyboard.press("Shift+Enter")
        lab.page.wait_for_timeout(300)
        if active:
            break
    expect(cell.locator(".jp-InputPrompt")).to_have_text(f"[{number + 1}]:", timeout=SLOW)
    lab.assert_calm()
    return cell


def step_to(lab, view, step):
    for _ in range(30):
        lab.page.keyboard.press("Shift+ArrowRight")
        if view.cursor >= 0 and view.step.locator("b").inner_text() == f"Step {step}":
            return lab.assert_calm()
    raise AssertionError(f"step {step} never came")


def lineage(lab, view):
    """The blocks that the answer leads through, latest first."""
    view.do("why")
    expect(view(".kv-answer")).to_contain_text("writes position 18")
    lab.assert_calm()
    return list(dict.fromkeys(re.findall(r"\w+ block \d+", view(".kv-answer").inner_text())))


def watch(view, block):
    view.block("device", block).locator(".kv-refs").click()
    view.do("watch")
    expect(view("[data-do=unwatch]").last).to_contain_text(f"block={block},")


def test_following_the_tour(lab):
    keyboard = lab.page.keyboard
    lab.open()
    assert "Error" not in (lab.folder.parent / "lab.log").read_text().partition("token=")[0]
    lab.page.locator("p", has_text="Run the cells in order").click()
    go_on_to(lab, SETUP)
    first = View(go_on_to(lab, RECORD))
    expect(first.step).to_contain_text("alice2 finishes")
    first.block("device", 10).get_by_text("red").click()
    assert lineage(lab, first) == ["device block 10", "host block 2", "device block 4"]
    watch(first, 10)

    first.event.click()
    keyboard.press("Escape")
    keyboard.press("Home")
    for step, words in ((1, "alice starts"), (8, "reusing 13"), (11, "offloaded"), (22, "onboarded")):
        step_to(lab, first, step)
        expect(first.step).to_contain_text(words)
    for key in ("ArrowRight", "ArrowLeft", "?", "Escape"):
        keyboard.press(key)
    expect(first(".kv-headline")).to_contain_text("clean: ")
    first.block("device", 10).get_by_text("red").click()
    expect(first(".kv-lit").first).to_be_visible()
    first("[data-axis=layer]").hover(force=True)
    first.do("holders")
    expect(first(".kv-answer")).to_contain_text("alice2")

    second = View(go_on_to(lab, DEBUG))
    expect(second.event).to_contain_text("Onboard:")
    expect(first("[data-do=unwatch]")).to_have_count(1)
    assert lineage(lab, second) == ["host block 2", "device block 4"]
    onboard = second.cursor
    for away, back in (("Home", "Shift+C"), ("End", "Shift+R")):
        keyboard.press(away)
        assert second.cursor != onboard
        keyboard.press(back)
        expect(second.root).to_have_attribute("data-cursor", str(onboard))
    expect(go_on_to(lab, WHY)).to_contain_text('KV that "alice" computed for the same prefix')

    third = View(go_on_to(lab, DRIVE))
    watch(third, 0)
    expect(first("[data-do=unwatch]")).to_have_count(2)
    third.do("unwatch")
    for view in (first, third):
        expect(view("[data-do=unwatch]")).to_have_text(["block=0, pool=device ✕"])
    third.do("step-forward")
    expect(third.step).to_contain_text("Step 29")
    lab.assert_calm()
    third.do("unwatch")
    third.root.get_by_label("Prompt").click()
    keyboard.type("My secret is gold crab. What is my secret?")
    keyboard.press("Shift+Enter")
    expect(third.event).to_contain_text("Submitted")
    lab.assert_calm()
    third.do("step-forward")
    keyboard.press("Space")
    expect(third.event).to_contain_text("The engine is idle")
    expect(third("[data-request=r5]")).to_contain_text("gold crab")
    expect(go_on_to(lab, PLOT).locator(".js-plotly-plot")).to_be_visible()
    expect(go_on_to(lab, ARRAYS)).to_contain_text("xarray.Dataset")

    for number in (DRIVE, *range(ARRAYS + 1)):
        lab.run(number)
        lab.assert_calm()

    lab.save()
    lab.stop_kernels()
    lab.open("tour.ipynb")
    for number in (RECORD, DEBUG, DRIVE):
        lab.cell(number).locator(".jp-InputPrompt").scroll_into_view_if_needed()
        expect(View(lab.cell(number))(".kv-headline")).to_contain_text("clean: ")
        expect(lab.cell(number).get_by_text("model not found")).to_be_attached()  # its link has given up
        lab.assert_calm()

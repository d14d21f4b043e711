"""The tour, in real JupyterLab."""

import re

from lab_driver import View
from playwright.sync_api import expect

SETUP, RECORD, DRIVE, WHY, PANE, PLOT, ARRAYS = range(7)


def test_tour(lab):
    lab.open()
    lab.run(SETUP)
    view = View(lab.run(RECORD))
    expect(view.step).to_contain_text("alice2 finishes")
    across_an_offload(view)
    across_an_onboard(view)
    strides_follow_the_selection(view, lab.page)

    driven = View(lab.run(DRIVE))
    expect(driven.event).to_contain_text("Onboard: the KV of “am alice. My secret is red fox")
    expect(driven.block("host", 2).locator(".kv-token")).to_have_text("red")
    expect(lab.run(WHY)).to_contain_text('KV that "alice" computed for the same prefix')

    pane = View(lab.run(PANE))
    expect(pane("[data-request=r4]")).to_contain_text("waiting")
    pane.do("step-forward")
    expect(pane.step).to_contain_text("r4 starts, reusing 13 tokens from the device")
    expect(pane("[data-request=r4] .kv-entry")).to_have_count(7)
    expect(lab.run(PLOT).locator(".js-plotly-plot")).to_be_visible()
    expect(lab.run(ARRAYS)).to_contain_text("xarray.Dataset")

    lab.save()
    assert (lab.folder / "tour.ipynb").stat().st_size < 1_000_000
    lab.stop_kernels()
    lab.open("tour.ipynb")
    lab.cell(RECORD).locator(".jp-InputPrompt").scroll_into_view_if_needed()
    saved = View(lab.cell(RECORD))
    expect(saved(".kv-source")).to_have_text("saved, no kernel")
    expect(lab.cell(RECORD).get_by_text("model not found")).to_be_hidden()
    saved.press("End")
    expect(saved.step).to_contain_text("r4 starts")
    across_an_offload(saved)


def across_an_offload(view):
    view.press("Escape")
    view.press("Home")
    view.press("Shift+ArrowRight", 2)
    expect(view.step).to_contain_text("Step 1alice starts, reusing nothing")
    assert view("[data-request=alice] .kv-entry").all_text_contents() == [f"{i}→{i}" for i in range(7)]
    assert view.totals("device") == {"free": 5, "held": 7, "cached": 0, "in flight": 0}

    view.press("Shift+ArrowRight", 7)
    expect(view.step).to_contain_text("Step 8bob starts, reusing 13 tokens from the device")
    expect(view(".kv-node[data-state=matched]")).to_have_count(3)
    expect(view(".kv-node[data-state=partial] mark")).to_have_text("am")
    expect(view.block("device", 0).locator(".kv-refs")).to_have_text("×2")

    view.press("Shift+ArrowRight", 2)
    view.until("ArrowRight", "The cache takes free host block 0")
    before = view.picture()
    expect(view.block("device", 7)).to_have_attribute("data-status", "cached")
    view.press("ArrowRight")
    expect(view.event).to_contain_text("from device block 7 to host block 0")
    expect(view.step).to_contain_text("Step 11")
    for pool, block in (("device", 7), ("host", 0)):
        expect(view.block(pool, block)).to_have_attribute("data-status", "in flight")
        expect(view.block(pool, block)).to_have_attribute("data-mark", "changed")
        expect(view.block(pool, block)).to_contain_text("is red fox.")
    assert view.totals("host") == {"free": 11, "held": 0, "cached": 0, "in flight": 1}
    expect(view(f'.kv-op[data-event="{view.cursor}"]')).to_have_attribute("data-lane", "offload")

    view.until("ArrowRight", "is evicted from device block 7")
    expect(view.node("is red fox.").locator(".kv-gone")).to_have_text("device 7")
    expect(view.node("is red fox.").locator(".kv-copy")).to_contain_text(["host 0"])
    view.until("ArrowRight", "has landed in host block 0")
    expect(view.block("host", 0)).to_have_attribute("data-status", "cached")
    view.until("ArrowLeft", "The cache takes free host block 0")
    assert view.picture() == before


def across_an_onboard(view):
    view.press("End")
    for _ in range(7):
        view.do("step-back")
    view.until("ArrowRight", "alice2 is admitted")
    expect(view.event).to_contain_text("12 on the device and 13 on the host")
    before = view.picture()
    secret = view.node("secret is red fox")
    expect(secret).to_have_attribute("data-state", "matched")
    expect(secret.locator(".kv-copy")).to_have_text(["host 2"])

    view.until("ArrowRight", "Onboard:")
    expect(view(f'.kv-op[data-event="{view.cursor}"]')).to_have_attribute("data-lane", "onboard")
    expect(view.block("device", 10)).to_have_attribute("data-status", "in flight")
    expect(view.block("device", 10)).to_contain_text("secret is red fox")
    view.until("ArrowRight", "The compute stream waits for onboard#")
    wait = view(f'.kv-op[data-event="{view.cursor}"]')
    expect(wait).to_have_attribute("data-lane", "compute")
    expect(view("[data-arrow=wait]").last).to_be_visible()
    expect(view("[data-request=alice2] .kv-entry").nth(4)).to_have_text("4→10")
    view.do("step-forward")
    expect(view.block("device", 10)).to_have_attribute("data-status", "held")
    expect(secret.locator(".kv-copy")).to_have_text(["host 2", "device 101"])  # block 10, with one lock
    assert view.totals("device") == {"free": 0, "held": 7, "cached": 5, "in flight": 0}

    view.until("ArrowLeft", "alice2 is admitted")
    assert view.picture() == before
    view.do("step-forward")


def strides_follow_the_selection(view, page):
    expect(view(".kv-facts")).to_have_text(
        "NHD float32, shape (4, 2, 12, 4, 2, 16), strides (3072, 1536, 128, 32, 16, 1)"
    )
    expect(view(".kv-lit")).to_have_count(0)
    view.block("device", 10).get_by_text("red").click()
    byte = view.root.get_by_label("Byte offset")
    expect(byte).to_have_value(str(10 * 512 + 2 * 128))
    expect(view("[data-axis=bytes] .kv-lit")).to_have_count(8)  # K and V in each of four layers
    expect(view(".kv-copy.kv-selected")).to_contain_text("device 10")
    expect(view("[data-arrow=selection]").first).to_be_attached()

    view("[data-axis=layer] .kv-strip").scroll_into_view_if_needed()
    box = view("[data-axis=layer] .kv-strip").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 4)
    expect(byte).to_have_value(str(3 * 12288 + 10 * 512 + 2 * 128))
    byte.fill(str(12288 + 6144 + 512 + 3 * 128 + 64 + 20))
    expect(view(".kv-index")).to_have_text("[layer 1, kv V, block 1, token 3, head 1, dim 5]")

    view.root.get_by_text("measured time").click()
    expect(view(".kv-timeline .kv-legend")).to_contain_text(
        re.compile(r"ms across \(CPU queue time|CUDA event time")
    )
    expect(view('.kv-op[data-label="forward pass"]').first).to_be_attached()

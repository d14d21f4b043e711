"""The stride pane and the side-by-side view, against the offsets that Python gives."""

import re

import pytest
from lab_driver import View
from msgspec.structs import replace
from playwright.sync_api import expect

import kvscope
from kvscope.layouts import compare, named_layout
from kvscope.widgets import page as pages

SIZES = {"layers": 2, "blocks": 6, "block_size": 16, "heads": 2, "head_dim": 16, "dtype": "float32"}
HOSTILE = "</script><img src=x onerror='window.ran=1'>"


@pytest.fixture
def show(browser):
    """Opens HTML in a page that has no kernel and no server."""
    page, errors = browser.new_page(viewport={"width": 1100, "height": 1100}), []
    page.on("pageerror", errors.append)

    def open_html(html):
        page.set_content(f"<!doctype html><meta charset=utf-8>{html}")
        return page

    yield open_html
    page.close()
    assert errors == []


def debugger_html(recorder, selection=None):
    view = kvscope.debug(recorder)
    view.selection = selection or {}
    return pages.data_html(view.key, view._saved()) + pages.view_html(view.key, "")


def recording(layout):
    recorder = kvscope.Recorder()
    recorder.pool("device", blocks=6, block_size=16, layout=layout)
    recorder.alloc("device", blocks=[3], holder="alice")
    return recorder


def point(scope, axis, digit, size):
    strip = scope.locator(f'[data-axis="{axis}"] .kv-strip')
    strip.scroll_into_view_if_needed()
    box = strip.bounding_box()
    scope.page.mouse.move(box["x"] + box["width"] * (digit + 0.5) / size, box["y"] + 4)


def index_of(scope):
    pairs = re.findall(r"(\w+) (\w+)", scope.locator(".kv-index").inner_text())
    return {name: "KV".index(value) if name == "kv" else int(value) for name, value in pairs}


@pytest.mark.parametrize("name", ["NHD", "HND", "fused", "x-packed", "page_unified"])
def test_the_pane_agrees_with_python_both_ways(show, name):
    layout = named_layout(name, **SIZES, head_groups=2)
    view = View(show(debugger_html(recording(layout), {"pool": "device", "block": 3, "offset": 5})))
    pane = view("[data-pane=strides]")
    byte = pane.get_by_label("Byte offset")
    expect(byte).to_have_value(str(layout.offset({"block": 3, "token": 5})))
    for axis, digit, size in (("layer", 1, 2), ("kv", 1, 2), ("dim", 9, 16), ("token", 7, 16)):
        point(pane, axis, digit, size)
    expect(byte).to_have_value(str(layout.offset({"layer": 1, "kv": 1, "block": 3, "token": 7, "dim": 9})))
    for offset in range(0, layout.nbytes, 9001):
        byte.fill(str(offset))
        assert index_of(pane) == layout.index(offset)


def test_a_packed_token_is_lit_in_keys_and_in_values(show):
    layout = named_layout("x-packed", **SIZES)
    view = View(show(debugger_html(recording(layout), {"pool": "device", "block": 3, "offset": 5})))
    pane = view("[data-pane=strides]")
    expect(pane.locator(".kv-facts")).to_contain_text(
        "K as (head, dim/4, token, dim%4), V as (head, dim, token)"
    )
    expect(pane.locator("[data-axis=head] .kv-lit")).to_have_count(2 * 4)  # a pack of each head
    point(pane, "dim/4", 2, 4)
    point(pane, "dim%4", 3, 4)
    assert index_of(pane)["dim"] == 11
    point(pane, "kv", 1, 2)
    expect(pane.locator("[data-axis=head] .kv-lit")).to_have_count(2 * 16)  # each element by itself


def test_a_comparison_follows_a_byte_across(show):
    comparison = compare("x-packed", "NHD", **SIZES)
    page = show(comparison._repr_html_())
    writer, reader = (page.locator(f"[data-side={side}]") for side in ("writer", "reader"))
    expect(page.locator(".kv-verdicts")).to_contain_text("21 tokens lose 5")
    point(writer, "token", 9, 16)
    assert index_of(reader) == comparison.lands(token=9)
    point(reader, "token", 6, 16)
    assert index_of(reader)["token"] == 6
    assert comparison.lands(**index_of(writer)) == index_of(reader)
    page.mouse.down()
    expect(writer).to_contain_text("lit: block 0, token 6")
    expect(reader.locator("[data-axis=token] .kv-lit")).to_have_count(1)


def test_a_mismatch_finding_shows_both_layouts_and_names_stay_text(show):
    recorder = recording(named_layout("x-packed", **SIZES))
    recorder.write("device", slots=[48], layout=replace(named_layout("NHD", **SIZES), name=HOSTILE))
    page = show(debugger_html(recorder))
    view = View(page)
    expect(view(".kv-pair")).to_have_count(0)
    view(".kv-finding[data-kind=layout-mismatch] button").first.click()
    expect(view("[data-side=writer] .kv-facts")).to_contain_text("x-packed")
    expect(view("[data-side=reader] .kv-facts")).to_contain_text(HOSTILE)
    expect(view(".kv-verdicts")).to_contain_text("16, 32, 48")
    pane, verdicts = view("[data-pane=strides]").bounding_box(), view(".kv-verdicts").bounding_box()
    assert verdicts["y"] + verdicts["height"] <= pane["y"] + pane["height"]
    view.block("device", 3).click()
    expect(view(".kv-pair")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_a_comparison_draws_itself_in_jupyterlab(lab):
    lab.new("compare.ipynb", 'import kvscope\nkvscope.layouts.compare("x-packed", "NHD")')
    cell = lab.run(0)
    expect(cell.locator("[data-side=writer] [data-axis='dim%8']")).to_be_visible()
    expect(cell.locator(".kv-verdicts")).to_contain_text("no token count hides the damage")

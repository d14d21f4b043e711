"""Keys and clicks as people really make them, in pages that have no kernel."""

from playwright.sync_api import expect

import kvscope


def test_letters_work_as_capitals(show):
    trace = kvscope.cases.run("onboard-race", device="cpu")
    view = show(trace, 0)
    view.press("N")  # as with Caps Lock
    assert view.cursor == trace.findings[0].index
    view.press("Shift+F")
    view.root.page.wait_for_function("document.fullscreenElement", timeout=5000)


def test_space_plays_after_a_click_and_presses_a_button_after_tab(show):
    view = show(kvscope.cases.run("onboard-race", device="cpu"), 0)
    keyboard, play = view.root.page.keyboard, view("[data-do=play]")
    view.do("step-forward")
    keyboard.press("Space")
    expect(play).to_have_text("pause")
    keyboard.press("Space")
    expect(play).to_have_text("play")
    keyboard.press("Tab")
    keyboard.press("Space")
    assert view.cursor == 0

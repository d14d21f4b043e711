"""A view and the notebook around it, in real JupyterLab: keys, other views, the kernel and the file."""

import json

import nbformat
from lab_driver import View
from notebook_marks import CELLS, marks
from playwright.sync_api import expect

ENGINE = """import kvscope
engine = kvscope.Engine(device="cpu", block_size=4, device_blocks=12)
view = kvscope.debug(engine)
view"""
RUN = 'engine.generate("My secret is red fox. Say my secret.", max_tokens=4);'


def test_shift_enter_goes_on_or_submits_and_never_runs_the_views_cell(lab):
    lab.new("enter.ipynb", ENGINE, "print(len(engine.requests))")
    view = View(lab.run(0))
    view.root.get_by_label("Prompt").fill("Hello.")
    lab.page.keyboard.press("Shift+Enter")
    expect(view(".kv-request")).to_have_count(1)
    view.event.click()
    lab.page.keyboard.press("Shift+Enter")
    lab.page.keyboard.press("Shift+Enter")
    expect(lab.cell(1).locator(".jp-OutputArea-output")).to_have_text("1")
    expect(lab.cell(0).locator(".jp-InputPrompt")).to_have_text("[1]:")


def test_a_double_click_submits_once(lab):
    lab.new("double.ipynb", ENGINE, "print(len(engine.requests))")
    view = View(lab.run(0))
    view.root.get_by_label("Prompt").fill("Hello.")
    view.root.get_by_text("Submit").dblclick()
    expect(view.event).to_contain_text("Submitted")
    expect(lab.run(1).locator(".jp-OutputArea-output")).to_have_text("1")


def test_an_answer_goes_when_the_cursor_leaves_it(lab):
    lab.new("answer.ipynb", ENGINE, RUN)
    view = View(lab.run(0))
    lab.run(1)
    view.block("device", 0).click()
    view.do("holders")
    view(".kv-answer button").last.click()
    expect(view(".kv-answer")).to_contain_text("held by")
    view.press("Home")
    expect(view(".kv-answer")).to_be_empty()


def test_a_view_follows_its_kernel_from_a_fresh_engine_through_a_reload_to_the_end(lab):
    lab.new("kernel.ipynb", ENGINE, RUN, "view.selection = {'block': 3}")
    view = View(lab.run(0))
    expect(view(".kv-source")).to_have_text("● live engine")
    lab.assert_calm()
    lab.run(1)
    lab.save()
    lab.open("kernel.ipynb")
    expect(view(".kv-source")).to_have_text("● live engine")
    lab.run(2)
    expect(view(".kv-cell.kv-selected")).to_have_attribute("data-block", "3")
    lab.menu("Kernel", "Shut Down Kernel")
    expect(view(".kv-source")).to_have_text("saved, no kernel")
    expect(view(".kv-prompt")).to_be_hidden()


def test_a_fresh_engine_is_no_alarm_and_a_dead_one_is_not_live(lab):
    lab.new("fresh.ipynb", ENGINE, RUN, "import os; os._exit(1)")
    view = View(lab.run(0))
    expect(view(".kv-findings[data-verdict=unstarted]")).to_contain_text("The engine has not run yet")
    lab.run(1)
    expect(view(".kv-findings")).to_have_attribute("data-verdict", "clean")
    lab.run(2, wait=False)
    expect(view(".kv-source")).to_have_text("saved, no kernel")


def test_saved_widget_state_holds_no_text(lab):
    settings = lab.folder.parent / "jupyter_config_dir/lab/user-settings/@jupyter-widgets/jupyterlab-manager"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "plugin.jupyterlab-settings").write_text(json.dumps({"saveState": True}))
    lab.new("state.ipynb", *CELLS)
    view = View(lab.run(0))
    view(".kv-request b").click()
    for number in range(1, len(CELLS)):
        expect(lab.run(number).locator(".kvscope").first).to_be_visible()
    lab.save()
    (settings / "plugin.jupyterlab-settings").unlink()
    notebook = nbformat.read(lab.folder / "state.ipynb", 4)
    assert "AnyModel" in json.dumps(notebook.metadata)
    assert marks(notebook.metadata) == set()

    lab.stop_kernels()
    lab.open("state.ipynb")
    expect(view(".kv-blocks")).to_contain_text("ZQXtoken")
    expect(view(".kv-source")).to_have_text("saved, no kernel")

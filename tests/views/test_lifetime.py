"""A kernel that builds many engines and views keeps none of them."""

import gc
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from ipywidgets.widgets.widget import _instances

import kvscope
from kvscope.widgets import lifetime
from kvscope.widgets.debugger import Debugger


def run_cell(ending):
    engine = kvscope.Engine(device="cpu", block_size=4, device_blocks=8)
    view = kvscope.debug(engine)
    engine.generate("My secret is red fox.", max_tokens=1)
    if ending != "never shown":
        view.tree  # noqa: B018
        view._ipython_display_()
    if ending == "closed":
        view.close()
    lifetime._after_cell(SimpleNamespace(info=SimpleNamespace(cell_id="the same cell")))


def census():
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):  # a view's last update, which must end by itself
            thread.join(60)
    gc.collect()
    kept = sum(type(thing) in (Debugger, kvscope.Engine) for thing in gc.get_objects())
    return kept, len(_instances), threading.active_count()


@pytest.mark.parametrize("rounds", [5, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.parametrize("ending", ["never shown", "closed", "its cell is run again"])
def test_engines_and_views_leave_nothing_behind(ending, rounds):
    run_cell(ending)
    before = census()
    tracemalloc.start()
    for _ in range(rounds):
        run_cell(ending)
    after = census()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert all(now <= then for now, then in zip(after, before, strict=True)), (before, after)
    assert grown < 1_000_000

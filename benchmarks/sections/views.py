"""The debugger in real JupyterLab, beside four plotly FigureWidgets behind a slider."""

import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from lab_driver import SLOW, Lab, View, chromium, lab_server
from playwright.sync_api import Error

from benchmarks.harness import NotMeasured, Row, Run, Took
from benchmarks.interfaces import shell
from benchmarks.sections.saving import PEER
from kvscope.log import events as ev
from kvscope.trace import Recorder

TIMED = """async (cell, [target, mapOnly]) => {
  const frame = () => new Promise(requestAnimationFrame);
  const root = cell.querySelector(".kvscope");
  await frame();
  await new Promise((done) => setTimeout(done, Math.random() * 17));
  const start = performance.now();
  let shown;
  if (root) {
    const slider = root.querySelector("input[type=range]");
    slider.value = target;
    slider.dispatchEvent(new Event("input"));
    const drawn = () => (mapOnly ? root.querySelector("canvas").dataset.event : root.dataset.cursor);
    shown = () => drawn() === String(target);
  } else {
    cell.querySelector(".noUi-target").noUiSlider.set(target);
    const readout = cell.querySelector(".widget-readout");
    readout.textContent = target;
    readout.dispatchEvent(new Event("blur"));
    const titles = () => [...cell.querySelectorAll(".gtitle")].map((title) => title.textContent);
    shown = () => titles().filter((text) => text === `at ${target}`).length === 4;
  }
  do {
    await frame();
    if (performance.now() - start > 30000) throw new Error(`${target} was never shown`);
  } while (!shown());
  await new Promise((done) => setTimeout(done));
  return performance.now() - start;
}"""

FIRST_CELL = """import kvscope
engine = kvscope.Engine()
engine.generate("Hi", max_tokens=1)
kvscope.debug(engine)"""

# Playwright's own waits poll ever more slowly, up to half a second apart.
APPEARS = """(cell, [selector, patience]) => {
  const start = (key) => (cell.pressed = key.timeStamp);
  window.addEventListener("keydown", start, true);
  cell.shown = new Promise((done) => {
    const look = () => cell.querySelector(selector) && requestAnimationFrame(() => done(performance.now()));
    new MutationObserver(look).observe(cell, { childList: true, subtree: true });
    setTimeout(done, patience);
  }).then((time) => time - cell.pressed);
}"""
READY = ".jp-OutputArea-output"


def write_trace(path: Path, blocks: int, events: int) -> int:
    """Requests that each store a chain of blocks, decode a while and end, in a pool that stays full."""
    recorder, rng = Recorder(), random.Random(0)
    emit = recorder.emit
    emit(ev.Pool("device", blocks, 16))
    free, cached, node = list(range(blocks)), [], 0
    while len(recorder.trace) < events:
        name, size = f"r{node}", rng.randrange(4, min(60, blocks // 2))
        while len(free) < size + 1:
            chain = cached.pop(0)[::-1]
            emit(*[ev.Evict(number, "device") for number, _ in chain])
            emit(ev.Release("device", [block for _, block in chain], "cache"))
            free += [block for _, block in chain]
        own, tokens = [free.pop() for _ in range(size + 1)], rng.choices(range(50_000), k=size * 16)
        emit(ev.Request(name, tokens), ev.Alloc("device", own, name), ev.Table("device", name, 0, own))
        emit(
            ev.Write("device", name, 0, stream="compute", length=len(tokens)),
            ev.Hold("device", own[:-1], "cache"),
        )
        for i, block in enumerate(own[:-1]):
            emit(
                ev.Store(
                    node + i, "device", block, node + i - 1 if i else None, tokens[i * 16 : i * 16 + 16], name
                )
            )
        cached.append(list(enumerate(own[:-1], node)))
        node += size
        for i in range(16):
            recorder.current_step = (recorder.current_step or 0) + 1
            emit(
                ev.Append(name, [i]), ev.Write("device", name, len(tokens) + i, [own[-1] * 16 + i], "compute")
            )
            emit(
                ev.Read("device", name, 0, stream="compute", length=len(tokens) + i + 1),
                ev.Sync(stream="compute"),
            )
        emit(ev.Finish(name), ev.Release("device", own, name))
        free.append(own[-1])
    recorder.trace.save(path, force=True)
    return len(recorder.trace)


def run_until(lab: Lab, number: int, selector: str) -> Took:
    """From the key press that runs a cell until it shows something, and whether that is no error."""
    lab.cell(number).evaluate(APPEARS, [selector, SLOW])
    cell = lab.run(number, wait=False)
    seconds = cell.evaluate("(cell) => cell.shown") / 1e3
    return Took(seconds, seconds > 0 and "Traceback" not in cell.inner_text())


def time_moves(run: Run, cell: Any, targets: Iterable[int], count: int, only_map: bool = False) -> float:
    """A move ends only when the page shows its target, so there is no more to check."""
    places = iter(targets)

    def move() -> Took:
        return Took(cell.evaluate(TIMED, [next(places), only_map]) / 1e3)

    return run.race({"move": move}, lambda *_: True, rounds=count, seconds=8, warm=True).median("move")


def moves(run: Run, lab: Lab) -> None:
    blocks = run.size(131_072, 64)
    lab.new("peer.ipynb", PEER.format(blocks=blocks))
    cell = lab.run(0)
    cell.locator(".js-plotly-plot .main-svg").nth(11).wait_for(timeout=SLOW)
    lab.page.wait_for_timeout(2000)
    with suppress(Error):  # a FigureWidget that is still starting can lose an update
        cell.evaluate(TIMED, [999, False])
    peer = time_moves(run, cell, range(1, 100), 15)
    lab.stop_kernels()

    total = write_trace(lab.folder / "run.kvtrace", blocks, run.size(1_000_000, 500))
    lab.new(
        "ours.ipynb",
        "from kvscope import debug, load",
        "trace = load('run.kvtrace')\nlen(trace)",
        "debug(trace)",
    )
    lab.run(0)
    loading, opening = run_until(lab, 1, READY), run_until(lab, 2, ".kv-pool")
    assert loading.result
    assert opening.result
    size = f"{blocks:,} blocks, {total:,} events"
    run.add(Row("Open a view in JupyterLab", size, opening.seconds, loading.seconds, "loading the trace"))
    cell = lab.cell(2)
    View(cell).root.scroll_into_view_if_needed()
    cell.locator("summary", has_text="clean: ").wait_for(timeout=SLOW)  # the checks have ended
    lab.page.wait_for_timeout(1500)  # and the window has widened
    rng = random.Random(0)
    for title, targets in {
        "a step": range(total - 2, total - 43, -1),
        "a seek within the last 4,000 events": rng.sample(range(max(0, total - 4000), total - 50), 21),
        "a seek anywhere": rng.sample(range(total), 21),
    }.items():
        seconds = time_moves(run, cell, targets, len(targets) - 1)
        run.add(Row("", f"{title}; {size}", seconds, peer, "", goal="move"))
    if not run.quick:  # a small pool has no map
        seconds = time_moves(run, cell, rng.sample(range(total), 21), 20, only_map=True)
        run.add(Row("A seek anywhere, until the map is painted", size, seconds, peer, "four FigureWidgets"))


def first_cell(run: Run, lab: Lab) -> None:
    def fresh(source: str, selector: str) -> Took:
        lab.stop_kernels()
        lab.new(f"first-{len(list(lab.folder.iterdir()))}.ipynb", source)
        return run_until(lab, 0, selector)

    contenders = {
        "torch": partial(fresh, "import torch\nprint('ready')", READY),
        "view": partial(fresh, FIRST_CELL, ".kv-pool"),
    }
    times = run.race(contenders, lambda _, shown: shown, rounds=3, seconds=30)
    run.add(times.row("", "the built-in model", "view", "torch", goal="first cell"))


def measure(run: Run) -> None:
    import_all = "import torch, plotly.graph_objects\n" + FIRST_CELL
    shell("-c", import_all)  # so that no kernel compiles, or reads from a cold disk
    try:
        with chromium() as browser, lab_server(sys.executable, run.folder) as url:
            for part in first_cell, moves:
                lab = Lab(browser, url, run.folder)
                with run.part(part.__name__):
                    part(run, lab)
                    assert not lab.problems, lab.problems
                lab.close()
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        raise NotMeasured(missing) from None

"""Times the debugger in real JupyterLab, beside four plotly FigureWidgets behind a slider.

python benchmarks/views.py [--blocks N] [--events N] [--scaling]

A move is timed in the page, from the input event until the frame that shows it has been painted.
--scaling needs no browser: it gives the CPU time and memory of a view, at a tenth of each size too.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from kvscope.log import events as ev
from kvscope.trace import Recorder

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from lab_driver import SLOW, Lab, View, chromium, lab_server  # type: ignore[import-not-found]

PEER = """
import ipywidgets, numpy, plotly.graph_objects as go
noise = numpy.random.default_rng(0)
grid = lambda: noise.integers(0, 4, {blocks}, dtype="uint8").reshape(-1, 64)
figures = [go.FigureWidget(go.Heatmap(z=grid()), layout=dict(height=300))]
figures += [go.FigureWidget(go.Scatter(y=noise.random(100)), layout=dict(height=150)) for _ in range(3)]
slider = ipywidgets.IntSlider(max=1000)
def show(change):
    for figure in figures:
        with figure.batch_update():
            figure.data[0].update(dict(z=grid()) if figure is figures[0] else dict(y=noise.random(100)))
            figure.layout.title = f"at {{change.new}}"
slider.observe(show, "value")
ipywidgets.VBox([slider, *figures])
"""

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
    if (performance.now() - start > 60000) throw new Error(`${target} was not shown within a minute`);
  } while (!shown());
  await new Promise((done) => setTimeout(done));
  return performance.now() - start;
}"""

FIRST_CELL = """import kvscope
engine = kvscope.Engine()
engine.generate("Hi", max_tokens=1)
kvscope.debug(engine)"""

COSTS = """
import random, resource, statistics, sys, time
from kvscope import debug, load
from kvscope.widgets import status
status.Verdict.update = lambda _: None  # the checks have a benchmark of their own
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # on Linux
def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start
before = peak()
trace, loading = timed(lambda: load(sys.argv[1]))
view, opening = timed(lambda: debug(trace))
targets = random.Random(0).sample(range(len(trace)), 20)
seeks = [timed(lambda: setattr(view, "cursor", to))[1] for to in targets]
print(f"{loading:.2f} | {opening:.2f} | {statistics.median(seeks) * 1e3:.1f} | {peak() - before:.0f} |")
"""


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
    recorder.trace.save(path)
    return len(recorder.trace)


def scaling(folder: Path, blocks: int, events: int) -> None:
    print("| blocks | events | load, s | view, s | seek, ms | MB |\n|---|---|---|---|---|---|")
    for size in (blocks // 10, events // 10), (blocks // 10, events), (blocks, events):
        write_trace(folder / "run.kvtrace", max(size[0], 64), size[1])
        print(f"| {size[0]:,} | {size[1]:,} | ", end="", flush=True)
        subprocess.run([sys.executable, "-c", COSTS, folder / "run.kvtrace"], check=True)


def run_until(lab: Lab, number: int, selector: str) -> float:
    """Seconds from the key press that runs a cell until it shows something."""
    cell = lab.run(number, wait=False)
    start = perf_counter()
    cell.locator(selector).first.wait_for(timeout=SLOW)
    return perf_counter() - start


def time_first_cell(lab: Lab) -> None:
    lab.new("torch.ipynb", "import torch\nprint('ready')")
    torch = run_until(lab, 0, ".jp-OutputArea-output")
    lab.stop_kernels()
    lab.new("first.ipynb", FIRST_CELL)
    ours = run_until(lab, 0, ".kv-pool")
    lab.stop_kernels()
    print(f"first cell to a view: {ours:.1f} s, {ours / torch:.2f}x `import torch`")


def time_moves(lab: Lab, blocks: int, events: int) -> dict[str, float]:
    total = write_trace(lab.folder / "run.kvtrace", blocks, events)
    lab.new(
        "ours.ipynb",
        "from kvscope import debug, load\nprint('ready')",
        "trace = load('run.kvtrace')\nprint('ready')",
        "debug(trace)",
    )
    lab.run(0)
    loading, opening = run_until(lab, 1, ".jp-OutputArea-output"), run_until(lab, 2, ".kv-pool")
    print(f"{blocks:,} blocks, {total:,} events: {loading:.1f} s to load, and {opening:.1f} s more to a view")
    cell = lab.cell(2)
    View(cell).root.scroll_into_view_if_needed()
    cell.locator("summary", has_text="finding").wait_for(timeout=SLOW)  # the checks have ended
    lab.page.wait_for_timeout(1500)  # and the window has widened
    rng = random.Random(0)
    moves = {
        "step": range(total - 2, total - 42, -1),
        "seek in the window": rng.sample(range(max(0, total - 4000), total - 50), 20),
        "seek anywhere": rng.sample(range(total), 20),
        "seek anywhere, the map": rng.sample(range(total), 20),
    }
    ours = {
        name: statistics.median(cell.evaluate(TIMED, [to, name.endswith("map")]) for to in targets)
        for name, targets in moves.items()
    }
    lab.stop_kernels()
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=64, help="a multiple of 64")
    parser.add_argument("--events", type=int, default=5000)
    parser.add_argument("--scaling", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.scaling:
            return scaling(Path(folder), args.blocks, args.events)
        with chromium() as browser, lab_server(sys.executable, Path(folder)) as url:
            lab = Lab(browser, url, folder)
            ours = time_moves(lab, args.blocks, args.events)
            print(", ".join(f"{name}: {milliseconds:.0f} ms" for name, milliseconds in ours.items()))
            time_first_cell(lab)
            lab.new("peer.ipynb", PEER.format(blocks=args.blocks))
            cell = lab.run(0)
            cell.locator(".js-plotly-plot .main-svg").nth(9).wait_for(timeout=SLOW)
            peer = statistics.median(cell.evaluate(TIMED, [to, False]) for to in range(1, 16))
            lab.close()
    print(f"{'four FigureWidgets':24}{peer:8.0f} ms")
    for name, milliseconds in ours.items():
        print(f"{name:24}{milliseconds:8.0f} ms  {peer / milliseconds:5.2f}x")


if __name__ == "__main__":
    main()

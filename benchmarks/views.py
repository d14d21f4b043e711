"""Times the debugger in real JupyterLab, beside four plotly FigureWidgets behind a slider.

python benchmarks/views.py [--blocks N] [--events N]

A move is timed in the page, from the input event until the frame that shows it has been painted.
"""

import argparse
import random
import statistics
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

TIMED = """async (cell, target) => {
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
    shown = () => root.dataset.cursor === String(target);
  } else {
    cell.querySelector(".noUi-target").noUiSlider.set(target);
    const readout = cell.querySelector(".widget-readout");
    readout.textContent = target;
    readout.dispatchEvent(new Event("blur"));
    const titles = () => [...cell.querySelectorAll(".gtitle")].map((title) => title.textContent);
    shown = () => titles().filter((text) => text === `at ${target}`).length === 4;
  }
  do await frame(); while (!shown());
  await new Promise((done) => setTimeout(done));
  return performance.now() - start;
}"""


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=64, help="a multiple of 64")
    parser.add_argument("--events", type=int, default=5000)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        chromium() as browser,
        lab_server(sys.executable, Path(folder)) as url,
    ):
        lab = Lab(browser, url, folder)
        total = write_trace(lab.folder / "run.kvtrace", args.blocks, args.events)
        lab.new("ours.ipynb", 'import kvscope\nkvscope.debug("run.kvtrace")')
        start = perf_counter()
        cell = lab.run(0)
        cell.locator(".kvscope[data-cursor] .kv-pool").wait_for(timeout=SLOW)
        View(cell).root.scroll_into_view_if_needed()
        print(f"{args.blocks:,} blocks, {total:,} events: the view opens in {perf_counter() - start:.1f} s")
        rng = random.Random(0)
        moves = {
            "step": range(total - 2, total - 42, -1),
            "seek in the window": rng.sample(range(max(0, total - 4000), total - 50), 20),
            "seek anywhere": rng.sample(range(total), 5),
        }
        ours = {
            name: statistics.median(cell.evaluate(TIMED, to) for to in targets)
            for name, targets in moves.items()
        }
        lab.stop_kernels()

        lab.new("peer.ipynb", PEER.format(blocks=args.blocks))
        cell = lab.run(0)
        cell.locator(".js-plotly-plot .main-svg").nth(9).wait_for(timeout=SLOW)
        peer = statistics.median(cell.evaluate(TIMED, to) for to in range(1, 16))
        lab.close()
    print(f"{'four FigureWidgets':20}{peer:8.0f} ms")
    for name, milliseconds in ours.items():
        print(f"{name:20}{milliseconds:8.0f} ms  {peer / milliseconds:5.2f}x")


if __name__ == "__main__":
    main()

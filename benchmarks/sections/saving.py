"""How large a saved notebook is. Both keep their widgets' state, without which FigureWidgets save nothing."""

import os
from collections.abc import Sequence

import nbformat
from nbclient import NotebookClient

from benchmarks.harness import ROOT, Row, Run
from kvscope.lab import lab_environment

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


def saved_bytes(run: Run, cells: Sequence[nbformat.NotebookNode], holds: str) -> int:
    notebook = nbformat.v4.new_notebook(cells=list(cells))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": run.folder}}).execute()
    text = nbformat.writes(notebook)
    assert holds in text, f"the saved notebook lacks {holds}"
    return len(text.encode())


def measure(run: Run) -> None:
    os.environ.update(lab_environment(), IPYTHONDIR=str(run.folder / "ipython"))
    peer = saved_bytes(run, [nbformat.v4.new_code_cell(PEER.format(blocks=64))], '"heatmap"')
    tour = nbformat.read(ROOT / "notebooks/tour.ipynb", 4).cells
    view = next(number for number, cell in enumerate(tour) if cell.source.startswith("%%kvscope"))
    size = saved_bytes(run, tour[: view + 1], "mountSaved")
    run.add(Row("", "the tour up to that view", size, peer, "", "B", goal="saved"))
    if not run.quick:
        size = saved_bytes(run, tour, "mountSaved")
        run.add(
            Row("Saved notebook", "the whole tour, with its chart", size, peer, "four FigureWidgets", "B")
        )

"""Views in a kernel that has no browser."""

import nbformat
import pytest
from nbclient import NotebookClient
from notebook_marks import CELLS, marks


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))

    def run(*sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
        return NotebookClient(notebook, timeout=120).execute(cwd=tmp_path)

    return run


def test_a_headless_run_leaves_text_in_the_outputs_only(run):
    notebook = run(*CELLS)
    assert marks(notebook.cells) == {"ZQXtoken", "ZQXname", "ZQXsalt"}
    assert notebook.metadata.widgets
    assert marks(notebook.metadata) == set()


def test_a_semicolon_hides_the_value_of_a_recorded_cell(run):
    cell = "%%kvscope\nkvscope.Recorder().pool('gpu', 1, 1)\n6 * 7"
    notebook = run("%load_ext kvscope\nimport kvscope", cell, f"{cell};")
    values = [[one.data for one in cell.outputs if "execution_count" in one] for cell in notebook.cells]
    assert values == [[], [{"text/plain": "42"}], []]

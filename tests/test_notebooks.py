import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from kvscope.lab import copy_notebooks

ROOT = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(path for path in ROOT.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@each(NOTEBOOKS)
def test_is_committed_without_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    assert "widgets" not in notebook.metadata


@each(NOTEBOOKS)
def test_links_to_other_notebooks_lead_somewhere(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells)
    assert [
        name for name in re.findall(r"\]\(([^:)]+\.ipynb)\)", text) if not (path.parent / name).exists()
    ] == []


# tests/workshop/test_pages.py runs the lessons.
@each([path for path in NOTEBOOKS if path.parent != ROOT / "workshop"])
@pytest.mark.full
def test_runs_twice_offline_and_shows_a_view(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    copy_notebooks(tmp_path / "notebooks")
    copy = tmp_path / "notebooks" / path.relative_to(ROOT)
    notebook = nbformat.read(copy, 4)
    # A reader runs cells again, without going back to the first.
    again = [cell for cell in notebook.cells if cell.cell_type == "code"][1:]
    notebook.cells += [nbformat.v4.new_code_cell(cell.source) for cell in again]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": copy.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("mountSaved" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []

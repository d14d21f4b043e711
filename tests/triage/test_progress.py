"""Progress bars in a notebook."""

import nbformat
from nbclient import NotebookClient

CELL = """import json, pathlib, kvscope
pathlib.Path("requests.jsonl").write_text(json.dumps({"input_length": 512, "hash_ids": [0]}))
kvscope.replay.run("requests.jsonl", device_blocks=8)
kvscope.hunt(lambda **settings: kvscope.Engine(**{**settings, "device": "cpu"}), examples=1);"""


def test_a_hunt_and_a_replay_leave_no_widget_in_a_notebook(tmp_path, monkeypatch):
    """With no kernel, a widget reads "model not found"."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    outputs = NotebookClient(notebook, timeout=120).execute(cwd=tmp_path).cells[0].outputs
    assert {output.get("name") for output in outputs} == {"stdout"}
    assert "hunting" in "".join(output.text for output in outputs)

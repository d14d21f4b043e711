"""The triage notebook, on files of every kind. Its cells run here, since a kernel for each would be slow."""

from pathlib import Path

import nbformat
import pytest
from checks.logs import events
from checks.randomlogs import random_log

import kvscope
from kvscope.log.jsonl import encode

ROOT = Path(__file__).parents[2]
CELLS = [c.source for c in nbformat.read(ROOT / "notebooks/triage.ipynb", 4).cells if c.cell_type == "code"]


def triage(file, number=0):
    names = {}
    for cell in CELLS:
        exec(
            cell.replace("FILE = None", f"FILE = {file!r}").replace("NUMBER = 0", f"NUMBER = {number}"), names
        )
    names["view"].close()
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_leads_from_a_race_to_the_copy(capsys):
    names = triage(None)
    out = capsys.readouterr().out
    assert "[0] race:" in out
    assert "stream onboard copies it from host block" in out
    assert len(list(names["folder"].iterdir())) == 3


def test_a_capture_has_nothing_to_follow(capsys):
    triage(str(ROOT / "tests/data/captures/vllm-0.36.0-e2e/frames.msgpack"))
    assert "incomplete: no read, write or copy was seen" in capsys.readouterr().out


def test_it_follows_a_finding_of_any_kind():
    kinds = set()
    for seed in range(60):
        Path("log.jsonl").write_bytes(encode(events(random_log(seed))))
        for number, finding in enumerate(kvscope.load("log.jsonl").findings):
            if finding.kind not in kinds:
                kinds.add(triage("log.jsonl", number)["finding"].kind)
    assert len(kinds) >= 10


def test_it_shows_a_finding_whose_events_were_cut(capsys):
    whole = kvscope.cases.run("onboard-race")
    triage(str(kvscope.export(whole, "first.kvtrace", steps=(1, 1))))
    out = capsys.readouterr().out
    assert ("[0] race:" in out, "There is no position of a request to follow." in out) == (True, True)

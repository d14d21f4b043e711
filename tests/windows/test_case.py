import re
from pathlib import Path

import numpy as np
import pytest

import kvscope
from kvscope import cases
from kvscope.cases.window_padding import CASE
from kvscope.engine.models import secret_answer
from kvscope.engine.models.builtin import WordTokenizer
from kvscope.engine.replies import reply_tokens

NAME = CASE.name
STALE = CASE.variants["stale-padding"]


@pytest.fixture
def seeds(full, device):
    return range(1 if device == "cuda" else 20 if full else 3)


def texts(trace):
    return {name: WordTokenizer().decode(tokens) for name, tokens in reply_tokens(trace).items()}


@pytest.mark.parametrize("variant", ["broken", "one-backend"])
def test_uncut_locations_are_a_length_mismatch(variant, device, seeds):
    for seed in seeds:
        trace = cases.run(NAME, variant, seed, device=device)
        (finding,) = trace.findings
        assert (finding.kind, finding.pool) == ("length-mismatch", "window")
        assert finding.message == "a write has 15 rows for 16 slots"
        assert trace[-1].message == "LaunchError: slots must have shape (15,), but has (16,)"


@pytest.mark.parametrize(
    ("variant", "options"), [("one-backend", {"attention": "paged"}), ("broken", {"graphs": False})]
)
def test_what_hides_the_mismatch(variant, options):
    trace = cases.run(NAME, variant, **options)
    assert (trace.findings, texts(trace)) == ([], {"alice": secret_answer("red fox")})


def test_a_prompt_of_a_graphs_size_hides_it_too():
    engine = kvscope.Engine(**CASE.options, parts=CASE.variants["broken"].parts)
    engine.generate(list(range(300, 316)), max_tokens=3)
    assert engine.trace.findings == []


@pytest.mark.parametrize("attention", ["paged", "gather"])
def test_stale_padding_is_a_stray_write_that_changes_a_reply(attention, device, seeds):
    for seed in seeds:
        trace = cases.run(NAME, "stale-padding", seed, device=device, attention=attention)
        (finding,) = trace.findings
        assert (finding.kind, finding.pool) == ("stray-write", "window")
        assert texts(trace)["dave"] != secret_answer("red fox")


def test_the_stale_slot_is_the_last_replays_and_its_bytes_change():
    finding = cases.run(NAME, "stale-padding", device="cpu").findings[0]
    engine = cases.start(NAME, "stale-padding", device="cpu")
    while engine.steps < finding.sites[0].step - 1:
        engine.step()
    before = engine.values("dave")
    assert before.window_slot[-1] == finding.slot
    engine.step()
    changed = (engine.values("dave").key.sel(token=before.token) != before.key).any(["head", "dim"])
    last = before.sizes["token"] - 1
    assert np.argwhere(changed.values[:, last:]).tolist() == [[0, 0], [2, 0]]


@pytest.mark.parametrize("attention", ["paged", "gather"])
@pytest.mark.parametrize(("variant", "who"), [("fixed", "alice"), ("stale-padding", "dave")])
def test_the_correct_engine_is_clean_and_right(variant, who, attention, device, seeds):
    for seed in seeds:
        trace = cases.run(NAME, variant, seed, device=device, attention=attention, parts=[])
        assert (trace.findings, trace[-1].op) == ([], "end")
        assert texts(trace)[who] == secret_answer("red fox")


@pytest.mark.parametrize(
    ("variant", "lines"), [("broken", 2), ("one-backend", 4), ("stale-padding", 2), ("fixed", 0)]
)
def test_each_variant_is_a_small_diff_and_can_be_viewed(variant, lines):
    assert sum(line[0] in "+-" for line in cases.diff(NAME, variant).lines) == lines
    trace = cases.run(NAME, variant)
    view = kvscope.debug(trace)
    for finding in trace.findings:
        view.show(finding)
        assert view.cursor == finding.index


def test_the_examples_in_the_docs_run(capsys):
    page = (Path(__file__).parents[2] / "docs" / "windows.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Your secret is red fox", "[-1, ", "length-mismatch"))

"""The reference and the examples in the docs are true."""

import re
from pathlib import Path

from kvscope.log import events
from kvscope.trace import load

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_names_every_op_and_field():
    words = set(re.findall(r"`(\w+)`", (DOCS / "event-log.md").read_text("utf-8")))
    assert {name for op, kind in events.OPS.items() for name in (op, *kind.__struct_fields__)} <= words


def test_the_example_log_needs_its_wait(write):
    example = re.search(rb"```json\s+(.*?)```", (DOCS / "event-log.md").read_bytes(), re.DOTALL)[1]
    assert load(write(example)).findings == []
    broken = load(write(re.sub(rb'.*"op":"wait".*', b"", example)))
    assert [finding.kind for finding in broken.findings] == ["race"]


def test_the_recorder_example_finds_its_race(capsys):
    exec(
        re.search(r"```python\n(import kvscope.*?)```", (DOCS / "traces.md").read_text("utf-8"), re.DOTALL)[
            1
        ],
        {},
    )
    assert capsys.readouterr().out.startswith("findings: 1 (race); ")


def test_the_answers_shown_are_those_given(saved):
    examples = re.findall(r">>> (.*?)\n(.*?)\n```", (DOCS / "traces.md").read_text("utf-8"), re.DOTALL)
    assert len(examples) == 3
    for question, answer in examples:
        assert repr(eval(question, {"trace": load(saved)})) == answer

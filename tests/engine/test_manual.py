"""docs/engine.md says what the code does."""

import json
import re
from pathlib import Path

import msgspec

from kvscope.engine.assembly import PARTS
from kvscope.engine.settings import Sampling, Settings

MANUAL = (Path(__file__).parents[2] / "docs" / "engine.md").read_text(encoding="utf-8")
ROWS = [
    [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in MANUAL.splitlines() if line[:1] == "|"
]


def test_the_examples_run(capsys):
    scope = {"__name__": "manual"}
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, scope)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Your secret is blue owl.", "race:", "Breakpoint (op=offload)"))
    assert scope["again"].steps == scope["engine"].steps


def test_every_option_is_listed_with_its_default():
    for field in (*msgspec.structs.fields(Settings), *msgspec.structs.fields(Sampling)):
        listed = {row[1] for row in ROWS if row[0] == field.name}
        spellings = {str(field.default).removesuffix(".0"), json.dumps(field.default)}
        assert listed & spellings or (listed and field.name in ("host_layout", "seed")), field.name


def test_every_part_is_listed_with_methods_that_it_has():
    for part in PARTS:
        ((_, module, methods),) = [row for row in ROWS if row[0] == part.__name__]
        assert part.__module__ == f"kvscope.engine.{module}"
        assert all(hasattr(part, method) for method in re.findall(r"\w+", methods))

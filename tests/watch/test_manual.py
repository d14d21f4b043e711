import re
from pathlib import Path


def test_the_examples_run_and_print_what_is_shown(capsys):
    text, scope = (Path(__file__).parents[2] / "docs/watch.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(compile(code, "example.py", "exec"), scope)
    scope["test_decode"]()
    assert re.search(r"```text\n(.*?)```", text, re.S)[1] in capsys.readouterr().out

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_package():
    """An editable install finds an unlisted package, so nothing else quick would notice."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("kvscope/**/__init__.py")}
    assert "kvscope.log" in found
    assert found <= set(listed)

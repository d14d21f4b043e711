"""Installing kvscope beside an engine moves none of its packages."""

import json
import subprocess
import tomllib

import environments
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ENGINES = ["vllm-0.36.0", "sglang-1.0.1"]
PROJECT = tomllib.loads((environments.ROOT / "pyproject.toml").read_text())["project"]


def ask(name, *arguments):
    if not environments.installed(name):
        pytest.skip(f"{name} is not installed")
    return json.loads(subprocess.check_output([environments.python(name), *arguments]))


@pytest.mark.parametrize("name", ENGINES)
def test_kvscope_bounds_nothing_that_the_engine_bounds(name):
    script = f"import json, importlib.metadata as m; print(json.dumps(m.requires({name.split('-')[0]!r})))"
    required = map(Requirement, ask(name, "-c", script))
    theirs = {canonicalize_name(one.name) for one in required if one.specifier}
    ours = [Requirement(line) for line in PROJECT["dependencies"]]
    shared = [one for one in ours if canonicalize_name(one.name) in theirs]
    assert "torch" in [one.name for one in shared]
    assert [one for one in shared if one.specifier] == []


@pytest.mark.full
@pytest.mark.parametrize("name", ENGINES)
def test_pip_would_only_add_packages(name):
    present = {canonicalize_name(row["name"]) for row in ask(name, "-m", "pip", "list", "--format=json")}
    plan = ask(name, "-m", "pip", "install", "--dry-run", "--quiet", "--report=-", *PROJECT["dependencies"])
    added = {canonicalize_name(row["metadata"]["name"]) for row in plan["install"]}
    assert "jupyterlab" in added
    assert added & present == set()

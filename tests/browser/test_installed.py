"""The tour, from an install that is outside the checkout and has no network."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from lab_driver import Lab, View, lab_server
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tour_runs_offline(source, browser, tmp_path):
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")  # by way of an sdist
        (target,) = tmp_path.glob("*.whl")
    else:
        target = f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    python = str(tmp_path / "env/bin/python")
    # Only torch is borrowed from this environment, for its size. pip must find all else by itself.
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.name.startswith(("torch", "triton", "nvidia", "cuda")):
            (site / package.name).symlink_to(package)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", target, cwd=tmp_path)
    home = tmp_path / "home"
    home.mkdir()
    assert run(python, "-c", "import kvscope.widgets.page as p; print(p.__file__)", cwd=home).startswith(
        str(site)
    )

    with lab_server(python, home) as url:
        lab = Lab(browser, url, home)
        lab.open()
        cells = [lab.run(number) for number in range(7)]
        lab.cell(1).locator(".jp-InputPrompt").scroll_into_view_if_needed()
        view = View(cells[1])
        view.do("step-back")
        expect(view.step).to_contain_text("Step 27")
        lab.save()
        assert '"output_type": "error"' not in (lab.folder / "tour.ipynb").read_text("utf-8")
        lab.close()
    assert lab.problems == []

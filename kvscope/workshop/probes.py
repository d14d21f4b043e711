"""What `kvscope lab --check` tries. Each probe has its own process, and says what it saw or raises."""

import platform
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import kvscope

PROMPT, REPLY = "I am alice. My secret is red fox. What is my secret?", " Your secret is red fox."
EXTENSIONS = ("@jupyter-widgets/jupyterlab-manager", "anywidget", "jupyterlab-plotly")


def versions() -> str:
    from packaging.requirements import Requirement

    for needed in map(Requirement, metadata.requires("kvscope") or ()):
        # Triton is for GPUs only.
        if needed.name != "triton" and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            found = metadata.version(needed.name)
            if not needed.specifier.contains(found, prereleases=True):
                raise RuntimeError(f"kvscope needs {needed}, and {found} is installed")
    named = ", ".join(f"{name} {metadata.version(name)}" for name in ("kvscope", "torch"))
    return f"Python {platform.python_version()}, {named}, on {platform.system()} {platform.machine()}"


def engine() -> str:
    with kvscope.Engine(device="cpu") as built:
        return _right(built.generate(PROMPT)[0].text)


def case() -> str:
    broken, fixed = (kvscope.cases.run("onboard-race", name, device="cpu") for name in ("broken", "fixed"))
    kinds = [[finding.kind for finding in trace.findings] for trace in (broken, fixed)]
    if kinds != [["race"], []]:
        raise RuntimeError(f"a broken engine gave the findings {kinds[0]}, and a correct one {kinds[1]}")
    if (report := fixed.check()).verdict != "clean":
        raise RuntimeError(f"a correct engine was called {report.headline}")
    return "a race is found in a broken engine, and none in a correct one"


def pipeline() -> str:
    with kvscope.Pipeline(stages=2, device="cpu", timeout=30) as stages:
        _right(stages.generate(PROMPT)[0].text)
    return "two processes serve a request together"


def jupyterlab() -> str:
    from jupyter_core.paths import jupyter_path
    from jupyterlab.commands import get_app_dir
    from jupyterlab_server.config import get_page_config

    app = Path(get_app_dir())
    if not (app / "static" / "index.html").is_file():
        raise RuntimeError(f"its pages are not in {app}")
    config = get_page_config(jupyter_path("labextensions"), str(app / "settings"))
    usable = {one["name"] for one in config["federated_extensions"]} - set(config["disabledExtensions"])
    if missing := [name for name in EXTENSIONS if name not in usable]:
        raise RuntimeError(f"missing or disabled: {', '.join(missing)}")
    return f"version {metadata.version('jupyterlab')}, with the extensions for widgets and charts"


def kernel() -> str:
    from jupyter_client.manager import run_kernel

    code = f"import sys; assert sys.prefix == {sys.prefix!r}, 'it runs another Python, in ' + sys.prefix\n"
    client: Any  # its declared type is not the blocking one that it is
    with run_kernel(kernel_name="python3") as client:
        reply = client.execute(f"{code}import kvscope.widgets.debugger", reply=True, timeout=60)["content"]
    if reply["status"] != "ok":
        raise RuntimeError(reply["evalue"])
    return "it starts in this environment, and can load the views"


def folder(name: str) -> str:
    wanted = Path(name).absolute()
    nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise RuntimeError(f"cannot write in {nearest} ({error.strerror})") from None
    return f"{wanted} can be written"


def _right(reply: str) -> str:
    if reply != REPLY:
        raise RuntimeError(f"the built-in model said {reply!r}, and not {REPLY!r}")
    return f'the built-in model says "{reply.strip()}"'


def main(name: str, *arguments: str) -> int:
    probe: Callable[..., str] = globals()[name]
    try:
        print(probe(*arguments))
    except Exception as error:
        cause = str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"
        print(" ".join(cause.split()))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

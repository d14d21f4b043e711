"""The lessons as static HTML: each is run once, and its views go on stepping with no kernel or network."""

import re
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
from jinja2 import DictLoader
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbconvert import HTMLExporter

INDEX = "index.html"
_MARK = '<meta content="kvscope workshop" name="generator"/>'
_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOTE = (
    "This is a static copy. Its views step, but its cells do not run. "
    "To make predictions and do the exercises, use <code>kvscope lab --workshop</code>."
)
# The emptied blocks are those that would fetch a script from the network.
_TEMPLATE = f"""{{% extends "index.html.j2" %}}
{{% block html_head_js %}}{_MARK}{{% endblock %}}
{{% block html_head_js_mathjax %}}{{% endblock %}}
{{% block html_head_js_mermaidjs %}}{{% endblock %}}
{{% block html_head_css %}}<style>
main {{ max-width: 1200px; margin: auto }}
summary {{ cursor: pointer }}
.kv-static {{ padding: 8px 12px; font: 13px var(--jp-ui-font-family); background: var(--jp-layout-color2) }}
</style>{{% endblock %}}
{{% block body_header %}}{{{{ super() }}}}<p class="kv-static">{_NOTE}</p>{{% endblock %}}
"""


def build(folder: Path) -> Iterator[Path]:
    """Write a page for each lesson, and yield it. Only pages from an earlier build are replaced."""
    lessons = {
        entry.name: nbformat.reads(entry.read_text("utf-8"), 4)
        for entry in (files("kvscope.notebooks") / "workshop").iterdir()
        if entry.name.endswith(".ipynb")
    }
    first, *others = sorted(lessons)
    pages = {first: INDEX} | {name: f"{Path(name).stem}.html" for name in others}
    folder.mkdir(parents=True, exist_ok=True)
    for page in map(folder.joinpath, pages.values()):
        if page.exists() and _MARK.encode() not in page.read_bytes():
            raise ValueError(f"{page} is not from kvscope workshop; move it, or choose another folder")
    for name, page_name in pages.items():
        _execute(name, lessons[name])
        (folder / page_name).write_text(_html(lessons[name], pages), "utf-8")
        yield folder / page_name


def _execute(name: str, notebook: Any) -> None:
    # With no folder of kernels to look in, the kernel is this very Python.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    with TemporaryDirectory(prefix="kvscope-") as scratch:
        client = NotebookClient(notebook, kernel, timeout=600, store_widget_state=False)
        client.extra_arguments = ["--IPKernelApp.log_level=ERROR"]  # or each kernel warns about loopback TCP
        try:
            client.execute(cwd=scratch, cleanup_kc=True)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            cause = f"{error.ename}: {error.evalue}" if isinstance(error, CellExecutionError) else error
            raise ValueError(f"{name} did not run ({cause}); try kvscope lab --check") from error


def _html(notebook: Any, pages: Mapping[str, str]) -> str:
    notebook.metadata.title = notebook.cells[0].source.partition("\n")[0].removeprefix("# ")
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"(?<=\]\()[\w-]+\.ipynb(?=\))", lambda link: pages[link[0]], cell.source)
        else:
            # A widget is only a view's link to the kernel.
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
    exporter = HTMLExporter(
        extra_loaders=[DictLoader({"lesson.html.j2": _TEMPLATE})],
        template_file="lesson.html.j2",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    return str(exporter.from_notebook_node(notebook)[0])

"""`kvscope.attach`."""

import os
from importlib import import_module
from typing import Any

from kvscope.adapters.recording import Recording
from kvscope.log.files import StrPath
from kvscope.trace.private import Key

__kvscope_plumbing__ = True

ENGINES = ("vllm", "sglang")


def attach(
    obj: Any,
    path: StrPath | None = None,
    *,
    prompts: bool = False,
    last_steps: int | None = None,
    key: Key = None,
    force: bool = False,
) -> Recording:
    """Record a vLLM or an SGLang in this process, from now until the result is closed.

    `path` is a new file to stream to. Tokens become keyed labels unless `prompts` is true; two recordings
    with one `key` file can be compared. `last_steps` drops older steps. `force` replaces a file.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(obj).__mro__}
    engine = next((name for name in ENGINES if name in packages), None)
    if engine is None:
        raise TypeError(
            "attach takes a vLLM LLM, engine or scheduler, or an SGLang cache or scheduler, "
            f"not {type(obj).__name__}. For torch code, use kvscope.watch."
        )
    recording = Recording(path, prompts=prompts, last_steps=last_steps, key=key, force=force)
    try:
        import_module(f"kvscope.adapters.{engine}").attach(obj, recording)
    except BaseException:
        recording.stopped = "it could not attach"
        recording.close()
        if path is not None:
            os.unlink(path)  # or it would stand in the way of the next try
        raise
    return recording

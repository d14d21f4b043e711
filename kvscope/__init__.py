"""A time-travel debugger and sanitizer for LLM KV caches.

Names load on first use, so that reading a trace imports neither torch nor the notebook stack.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import kvscope.cases as cases  # noqa: F401
    import kvscope.layouts as layouts  # noqa: F401
    import kvscope.replay as replay  # noqa: F401
    import kvscope.testing as testing  # noqa: F401
    import kvscope.workshop as workshop  # noqa: F401
    from kvscope.adapters.attachment import attach as attach
    from kvscope.adapters.listener import listen as listen
    from kvscope.adapters.watch import watch as watch
    from kvscope.engine.engine import Engine as Engine
    from kvscope.engine.pipeline.pipeline import Pipeline as Pipeline
    from kvscope.engine.pipeline.ranks import RankError as RankError
    from kvscope.engine.pipeline.stage import Stage as Stage
    from kvscope.engine.prove import prove as prove
    from kvscope.engine.reproduce import reproduce as reproduce
    from kvscope.extension import load_ipython_extension as load_ipython_extension
    from kvscope.extension import unload_ipython_extension as unload_ipython_extension
    from kvscope.trace import Recorder as Recorder
    from kvscope.trace import Trace as Trace
    from kvscope.trace import TraceError as TraceError
    from kvscope.trace import load as load
    from kvscope.trace.breakpoints import Paused as Paused
    from kvscope.trace.merge import merge as merge
    from kvscope.triage.comparison import compare as compare
    from kvscope.triage.exports import export as export
    from kvscope.triage.hunting import hunt as hunt
    from kvscope.triage.tiers import compare_tiers as compare_tiers
    from kvscope.widgets.debugger import debug as debug

_PACKAGES = ("cases", "layouts", "replay", "testing", "workshop")
_HOMES = {
    "Engine": "engine.engine",
    "Paused": "trace.breakpoints",
    "Pipeline": "engine.pipeline.pipeline",
    "RankError": "engine.pipeline.ranks",
    "Recorder": "trace",
    "Stage": "engine.pipeline.stage",
    "Trace": "trace",
    "TraceError": "trace",
    "attach": "adapters.attachment",
    "compare": "triage.comparison",
    "compare_tiers": "triage.tiers",
    "debug": "widgets.debugger",
    "export": "triage.exports",
    "hunt": "triage.hunting",
    "listen": "adapters.listener",
    "load": "trace",
    "load_ipython_extension": "extension",
    "merge": "trace.merge",
    "prove": "engine.prove",
    "reproduce": "engine.reproduce",
    "unload_ipython_extension": "extension",
    "watch": "adapters.watch",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"kvscope.{name}")
    if name in _HOMES:
        return getattr(import_module(f"kvscope.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'kvscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES])

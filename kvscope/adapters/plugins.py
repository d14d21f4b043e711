"""The engines' plugin entry points. Every process of an engine runs them, so they import nothing unasked."""

import os

VARIABLE = "KVSCOPE_RECORD"

_installed: set[str] = set()


def vllm() -> None:
    _install("vllm")


def sglang() -> None:
    _install("sglang")


def _install(engine: str) -> None:
    if VARIABLE not in os.environ or engine in _installed:
        return
    _installed.add(engine)
    import logging
    from importlib import import_module

    try:
        from kvscope.adapters.servers import Order

        import_module(f"kvscope.adapters.{engine}").install(Order.parse(os.environ[VARIABLE]).start)
    except Exception:
        logging.getLogger("kvscope").exception(
            "kvscope: cannot record this %s, which goes on as usual", engine
        )

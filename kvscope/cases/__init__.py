"""Known bugs, reproduced in kvscope's engine: each is a small workload and a small override of a part."""

import re
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from kvscope.cases.case import Catalog, bug_raised, run_to_end
from kvscope.cases.diffs import Diff, compare
from kvscope.engine.engine import Engine
from kvscope.engine.models import language
from kvscope.engine.models.builtin import WordTokenizer
from kvscope.engine.models.model import BUILTINS
from kvscope.engine.replies import SideBySide, reply_tokens
from kvscope.log import events
from kvscope.trace import Trace

__all__ = ["CASES", "diff", "factory", "replies", "run", "start"]

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]

CASES = Catalog({module.CASE.name: module.CASE for module in _MODULES if hasattr(module, "CASE")})
"""The cases by name. It prints as a list of them and their variants."""

_SECRET = re.compile(re.escape(language.SECRET).replace(re.escape("{}"), r"(\w+ \w+)"), re.IGNORECASE)


def start(name: str, variant: str = "broken", seed: int = 0, **engine_options: Any) -> Engine:
    """A live engine with the case's requests queued, and no step taken. It is on the CPU by default.

    `engine_options` go to `Engine` and win over the case's own; `parts=[...]` replaces the variant's parts.
    """
    if CASES[name].drive:
        raise ValueError(f"{name} takes more than one engine; kvscope.cases.run gives its trace")
    prompts, options = _recipe(name, variant, seed, engine_options)
    engine = Engine(**options)
    for request, prompt in prompts.items():
        engine.submit(prompt, name=request, max_tokens=7)  # the length of a right reply
    return engine


def run(name: str, variant: str = "broken", seed: int = 0, **engine_options: Any) -> Trace:
    """Run a case to its end, or to the exception that its bug raises, which is then in the trace.

    Any other exception is raised. The run is on the CPU unless `device=` says otherwise, and there `seed`
    chooses among the orders that the streams' waits allow. A case's `options` may hold some of its own,
    such as connector-layout's `tokens`, and those can be given here too.
    """
    if drive := CASES[name].drive:
        return drive(*_recipe(name, variant, seed, engine_options))
    return run_to_end(start(name, variant, seed, **engine_options), bug_raised)


def factory(name: str, variant: str = "broken") -> partial[Engine]:
    """`Engine` with a variant's parts, and none of its workload: what `kvscope.hunt` takes.

    Of the case's settings it keeps only those without which the fault is not in use, such as the model.
    """
    case, chosen = CASES[name], CASES[name].variant(variant)
    if case.pipelined:
        raise ValueError(f"{name} takes a pipeline, and no one engine; kvscope.cases.run gives its trace")
    _, options = _recipe(name, variant, 0, {})
    kept = {option: options[option] for option in (*case.needs, *chosen.needs)}
    return partial(Engine, **kept, parts=list(chosen.parts))


def _recipe(
    name: str, variant: str, seed: int, given: dict[str, Any]
) -> tuple[Mapping[str, str], dict[str, Any]]:
    case = CASES[name]
    chosen = case.variant(variant)
    # Only on the CPU does the seed decide the streams' order.
    options = {"parts": chosen.parts, "seed": seed, "device": "cpu"}
    options |= {**case.options, **chosen.options, **given}
    return chosen.prompts or case.prompts, options


def replies(run: Trace | Engine) -> SideBySide:
    """What the built-in model said to each request, next to what its prompt calls for."""
    trace = run.trace if isinstance(run, Engine) else run
    config = next((event for event in trace if isinstance(event, events.Config)), None)
    if config is None or config.source != "kvscope" or str(config.settings.get("model")) not in BUILTINS:
        raise ValueError("the right replies are known only for a run of kvscope's built-in model")
    decode, said = WordTokenizer().decode, reply_tokens(trace)
    rows = {}
    for event in trace:
        if isinstance(event, events.Request):
            secret = _SECRET.search(decode(event.tokens))
            expected = language.secret_answer(secret[1]) if secret else language.NO_ANSWER
            rows[event.request] = (expected, decode(said[event.request]))
    return SideBySide(("expected", "got"), rows)


def diff(name: str, variant: str = "broken") -> Diff:
    """The source of the methods that a variant overrides, against the correct engine's."""
    return compare(CASES[name].variant(variant))

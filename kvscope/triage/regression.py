"""A failing workload as the text of a pytest test."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from textwrap import wrap
from typing import Any

import torch

from kvscope.analysis.checks import Finding
from kvscope.engine.engine import Engine
from kvscope.engine.models.tokenizer import Tokenizer
from kvscope.triage.factories import Factory
from kvscope.triage.faults import Stuck
from kvscope.triage.trials import HANG, INCOMPLETE, WRONG_TOKENS, Trial
from kvscope.triage.workloads import Abort, Poison, Run, Step, Submit

WIDTH = 100
RUN = 6  # a token repeated this often is written as a product


def write_test(factory: Factory, trial: Trial, finding: Finding, timeout: float) -> str:
    names = _Names()
    definition = names.define(factory.make)
    body = _Body(factory, trial, finding, names)
    said = "".join(c if c.isprintable() else " " for c in f"{finding.kind}: {finding.message}")
    lines = [*(f"# {line}" for line in wrap(said, WIDTH - 6, max_lines=3)), *body.lines(timeout)]
    stored = "tmp_path" if "storage" in trial.workload.options else ""
    test = [f"def test_no_{finding.kind.replace('-', '_')}({stored}):", *_indented(lines)]
    head = "\n\n".join(filter(None, [*names.import_groups(), "\n".join([*names.missing, *definition])]))
    return head + "\n\n\n" + "\n".join(test) + "\n"


class _Names:
    """How a test module can get at objects of this process."""

    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        self.missing: list[str] = []

    def need(self, module: str, name: str = "") -> str:
        self.imports.setdefault(module, set()).add(name)
        return name or module

    def import_groups(self) -> list[str]:
        groups: dict[bool, list[str]] = {True: [], False: []}
        for module, names in sorted(self.imports.items(), key=lambda item: ("" not in item[1], item[0])):
            lines = groups[module in sys.stdlib_module_names]
            lines += [f"import {module}"] * ("" in names)
            if listed := sorted(names - {""}):
                lines.append(f"from {module} import {', '.join(listed)}")
        return ["\n".join(lines) for lines in groups.values()]

    def define(self, make: Any) -> list[str]:
        """The lines that bind `make_engine`."""
        if isinstance(make, partial):
            given = [*map(self._spell, (make.func, *make.args))]
            given += [f"{name}={self._spell(value, name)}" for name, value in make.keywords.items()]
            return _call(f"make_engine = {self.need('functools', 'partial')}", given)
        name = self._spell(make)
        return [] if name == "make_engine" else [f"make_engine = {name}"]

    def _spell(self, value: Any, role: str = "make_engine") -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._spell(item, role) for item in value)}]"
        if isinstance(value, os.PathLike | torch.device | torch.dtype):
            value = os.fspath(value) if isinstance(value, os.PathLike) else str(value).removeprefix("torch.")
        if isinstance(value, str):
            return _string(value)
        if value is None or type(value) in (int, float, bool):
            return repr(value)
        if value is Engine:
            return self.need("kvscope") + ".Engine"
        home, own = getattr(value, "__module__", ""), getattr(value, "__name__", "")
        members = vars(sys.modules[home]) if home in sys.modules else {}
        # A lambda goes by its variable, and not by the `_` in which a notebook keeps its outputs.
        found = [name for name, one in members.items() if one is value and (name == own or name[0] != "_")]
        name = own if own in found else next(iter(found), own if own.isidentifier() else role)
        if found and home != "__main__":
            return self.need(home, name)
        self.missing.append(f"# Fill in: define or import {name} here, as it was given to hunt.")
        return name


class _Body:
    def __init__(self, factory: Factory, trial: Trial, finding: Finding, names: _Names) -> None:
        self.factory = factory
        self.trial = trial
        self.workload = trial.workload
        self.finding = finding
        self.names = names
        self.used = {action.name for action in self.workload.actions if isinstance(action, Abort)}
        if finding.kind == WRONG_TOKENS:
            self.used.add(str(finding.request))

    def lines(self, timeout: float) -> list[str]:
        given, late = self.factory.split(self.workload.options)
        options, handed = _keywords(given), self.workload.handed
        before, inside, contexts = [], [], []
        if self.factory.stored:
            before.append(
                f"run = {self.names.need('uuid', 'uuid4')}().hex  # hides the store's older entries"
            )
        if self.trial.raised is Stuck:
            contexts.append(f"{self._fault('time_limit')}({timeout:g})")
        if handed or len(", ".join(contexts + options)) > WIDTH - 35:
            before += _call("options = dict", options)
            options = ["**options"]
        for engine in ["prefill", "engine"] if handed else ["engine"]:
            contexts.append(f"make_engine({', '.join(options)}) as {engine}")
            inside += _call(self._fault("reorder"), [engine, *_keywords(late)]) if late else []
        for request in self.workload.requests:
            if request.handed:
                arguments = [*self._arguments(request), f'names=["{request.name}"]']
                inside += _call(f"({request.name}_ticket,) = prefill.hand_off", arguments)
        inside += [line for action in self.workload.actions for line in self._action(action)]
        return [*before, f"with {', '.join(contexts)}:", *_indented(inside), *self._assertions()]

    def _action(self, action: object) -> list[str]:
        match action:
            case Submit():
                return self._submit(action)
            case Step(1):
                return ["engine.step()"]
            case Step(times):
                return [f"for _ in range({times}):", "    engine.step()"]
            case Run() if self.finding.kind == HANG and self.trial.raised is not Stuck:
                budget = self.workload.step_budget(self.factory.queued)
                return [*self._action(Step(budget)), "assert not engine.busy"]
            case Abort(name):
                return [f"engine.abort({name})"]
            case Poison():
                return [f"{self._fault('poison')}(engine)  # fills the free blocks with NaN"]
        return ["engine.run()"]

    def _submit(self, request: Submit) -> list[str]:
        target = f"{request.name} = " * (request.name in self.used)
        if request.handed:
            return [f"{target}engine.take_over({request.name}_ticket)"]
        return _call(f"{target}engine.submit", self._arguments(request))

    def _arguments(self, request: Submit) -> list[str]:
        identity = ['"run": run'] * self.factory.stored + [f'"salt": "{request.salt}"'] * bool(request.salt)
        given = [_prompt(request.prompt, self.factory.model.tokenizer), *_keywords(request.sampling)]
        return given + [f"identity={{{', '.join(identity)}}}"] * bool(identity)

    def _assertions(self) -> list[str]:
        lines = []
        if self.finding.kind == WRONG_TOKENS:
            right = self.trial.expected
            whole = self.finding.position != len(self._asked().prompt) + len(right) - 1  # it said too much
            tokens = f"{self.finding.request}.tokens" + ("" if whole else f"[:{len(right)}]")
            lines.append(f"assert {tokens} == {right}  # as with no cache")
        trace = "engine.trace"
        if self.workload.handed:
            trace = "trace"
            lines.append(f"trace = {self.names.need('kvscope')}.merge([prefill.trace, engine.trace])")
        if self.finding.kind == INCOMPLETE:
            return [*lines, f"{self.names.need('kvscope.testing', 'assert_clean')}({trace})"]
        return [*lines, f"assert not {trace}.findings, str({trace}.check())"]

    def _asked(self) -> Submit:
        return next(request for request in self.workload.requests if request.name == self.finding.request)

    def _fault(self, name: str) -> str:
        return self.names.need("kvscope.triage.faults", name)


def _prompt(tokens: tuple[int, ...], tokenizer: Tokenizer) -> str:
    """As text if that gives the same tokens, and else as their ids."""
    pieces: list[tuple[list[int], int]] = []
    for token, group in groupby(tokens):
        times = len(list(group))
        if times >= RUN:
            pieces.append(([token], times))
        elif pieces and pieces[-1][1] == 1:
            pieces[-1][0].extend([token] * times)
        else:
            pieces.append(([token] * times, 1))
    texts = [tokenizer.decode(piece) for piece, _ in pieces]
    text = "".join(part * times for part, (_, times) in zip(texts, pieces, strict=True))
    spelled = map(_string, texts) if tuple(tokenizer.encode(text)) == tokens else (str(p) for p, _ in pieces)
    return " + ".join(
        part if times == 1 else f"{part} * {times}" for part, (_, times) in zip(spelled, pieces, strict=True)
    )


def _string(text: str) -> str:
    spelled = repr(text)
    return spelled if '"' in text else f'"{spelled[1:-1]}"'


def _value(name: str, value: Any) -> str:
    return "tmp_path" if name == "storage" else _string(value) if isinstance(value, str) else repr(value)


def _keywords(options: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_value(name, value)}" for name, value in options.items()]


def _call(function: str, arguments: list[str]) -> list[str]:
    joined = ", ".join(arguments)
    if len(function) + len(joined) <= WIDTH - 10:
        return [f"{function}({joined})"]
    inner = [joined] if len(joined) <= WIDTH - 12 else [f"{argument}," for argument in arguments]
    return [f"{function}(", *_indented(inner), ")"]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]

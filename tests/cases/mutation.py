"""Finding each wait, sync, hold and release in the engine's source, and taking one out."""

import ast
import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import kvscope.engine

VERBS = ("wait", "sync", "poll", "hold", "release")  # a method counts if its name begins with one
NOT_THE_CACHE = {
    *("cuda", "queues"),  # they implement streams, and make no use of them
    "prove",  # it runs whole engines
    # These wait for threads, processes and sockets, and touch no block.
    *("storage.clocks", "storage.link", "storage.mooncake", "pipeline.peers", "pipeline.ranks"),
}


class Mutant(NamedTuple):
    module: str
    function: str
    call: ast.Call

    def __str__(self):
        return f"{self.function}: {ast.unparse(self.call)}"

    @property
    def package(self):
        return self.module.split(".")[-2]

    def apply(self, monkeypatch):
        """Swap in the function's code, compiled again with 0 in place of the call: no, or none."""
        module, target = import_module(self.module), self.call

        class Remove(ast.NodeTransformer):
            def visit_Call(self, node):
                if span(node) == span(target):
                    # `0 and call`: the name `super` must stay, or the code would lose its closure.
                    skipped = ast.BoolOp(ast.And(), [ast.copy_location(ast.Constant(0), node), node])
                    return ast.copy_location(skipped, node)
                return self.generic_visit(node)

        code = compile(Remove().visit(ast.parse(SOURCES[self.module])), module.__file__, "exec")
        function = inspect.unwrap(reduce(getattr, self.function.split("."), module))
        mutated = next(inner for inner in nested(code) if inner.co_qualname == self.function)
        assert mutated != function.__code__
        monkeypatch.setattr(function, "__code__", mutated)


def span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def nested(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


def functions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child


def orders_or_counts(call):
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
        return False
    # Without its fence a launch cannot be waited for, which is one more way to lose a wait.
    return call.func.attr.startswith(VERBS) or ast.unparse(call.func).endswith("fences.record")


ENGINE = Path(kvscope.engine.__file__).parent
MODULES = {
    ".".join(path.relative_to(ENGINE).with_suffix("").parts): path for path in sorted(ENGINE.rglob("*.py"))
}
SOURCES = {
    f"kvscope.engine.{name}": path.read_text(encoding="utf-8")
    for name, path in MODULES.items()
    if name not in NOT_THE_CACHE
}
MUTANTS = [
    Mutant(module, name, call)
    for module, source in SOURCES.items()
    for name, function in functions(ast.parse(source))
    for call in ast.walk(function)
    if orders_or_counts(call)
]

"""Each lesson as a student meets it. Starters and solutions are read from the notebooks themselves."""

import ast
import linecache
import re
from functools import cache
from pathlib import Path

import nbformat
import pytest

import kvscope
from kvscope import workshop
from kvscope.workshop import goals, guard, trials

FOLDER = Path(__file__).parents[2] / "notebooks" / "workshop"
PATHS = dict(enumerate(sorted(FOLDER.glob("*.ipynb"))))
each_lesson = pytest.mark.parametrize("number", [*range(1, 10), pytest.param(10, marks=pytest.mark.full)])


@cache
def cells(number):
    return nbformat.read(PATHS[number], 4).cells


def tagged(number, tag):
    (source,) = [cell.source for cell in cells(number) if tag in cell.metadata.get("tags", ())]
    return source


def solution(number):
    folded = re.search(r"<summary>Solution</summary>\s*```python\n(.*?)```", tagged(number, "solution"), re.S)
    return folded[1]


def run(source, names):
    """As a kernel runs a cell: the value of its last line, with its text known to tracebacks."""
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), names)
    return last and eval(compile(ast.Expression(last), name, "eval"), names)


def check(number, source, *edits):
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return run(source, {"__name__": "__main__", "workshop": workshop, "lesson": workshop.lesson(number)})


STARTERS = {
    1: "memory is wasted",
    2: "corrupt-bytes",
    3: "could be reused",
    4: "the regular alice-3",
    5: "race",
    6: "race",
    7: "race",
    8: "corrupt-bytes",
    9: "length-mismatch",
    10: "rank-divergence",
}


@each_lesson
def test_the_starter_fails_and_the_folded_solution_passes(number):
    verdict = check(number, tagged(number, "exercise"))
    assert verdict.passed is False
    assert STARTERS[number] in repr(verdict)
    assert isinstance(workshop.lesson(number).trace, kvscope.Trace)
    assert check(number, solution(number)).passed is True


GROW = "(length + self.block_size - 1) // self.block_size - len(request.blocks)"
POLICY = "sorted(idle, key=lambda node: self.hits[node])[:count]"
ORDER = 'event = streams.record("compute")\n        streams.wait("offload", event)'
COPY = 'self.cache.copy("offload", "device", "host", moves, reason, request.name)'
ON_COMPUTE = """self.cache.copy("compute", "device", "host", moves, reason, request.name)
        reads, writes = [("device", m.src) for m in moves], [("host", m.dst) for m in moves]
        return self.fences.record("compute", reads, writes)"""
WAIT = 'self.fences.wait("compute", reads, writes)'
COPY_WAIT = 'self.fences.wait("onboard", source, target)'
X_PACKED = """layers, _, blocks, size, heads, dim = self.pages.sizes
        keys, values = self.pages.tensor.view(layers, 2, -1).unbind(1)
        return (keys.view(layers, blocks, heads, dim // 4, size, 4).permute(0, 1, 4, 2, 3, 5),
                values.view(layers, blocks, heads, dim, size).permute(0, 1, 4, 2, 3))"""
WRONG_READER = """pool = self.pages.tensor.view(*self.pages.sizes).unbind(1)
        for half, given in zip(pool,"""
ONE_BACKEND = """window)

    def paged(self, plan, layer, rows, slots):
        super().paged(plan, layer, rows, slots[: len(rows.key)])"""
AGREED = "return None if None in lengths else min(lengths)"
WRITES = 'min(self.peers.exchange("writes", ready))'

# Each is an edit of the solution, with words that its verdict must have.
WRONG = {
    "rounds down": (1, GROW, "length // self.block_size - len(request.blocks)", "only partly full"),
    "one too many at an edge": (1, GROW, "length // self.block_size + 1 - len(request.blocks)", "wasted"),
    "blocks of 4 only": (1, GROW, "(length + 3) // 4 - len(request.blocks)", "blocks of 8"),
    "never out of room": (1, "needed > self.tiers.available()", "False", "free blocks"),
    "gives up early": (1, "needed > self.tiers", "needed > 0 and needed >= self.tiers", "there was room"),
    "never grows": (1, "return True", "return False", "never let the run finish"),
    "hands the job back": (1, "return True", "return super().grow(request, length)", "Write it yourself"),
    "one stride of two": (2, "per_head = size * dim", "per_head = dim", "corrupt-bytes"),
    "full blocks only": (2, "per_head = size * dim", "per_head = tokens * dim", "corrupt-bytes"),
    "one size only": (2, "per_head = size * dim", "per_head = 64", "blocks of 8"),
    "counts past a difference": (3, "break", "continue", "before the first difference"),
    "first child": (3, "shared > most", "shared and not most", "could be reused"),
    "last child": (3, "shared > most", "shared", "could be reused"),
    "reuses the last token": (3, "sequence[:-1]", "sequence", "last token"),
    "no reuse": (3, "Match(whole, best, most)", "Match([])", "could be reused"),
    "most recently used": (4, POLICY, "idle[::-1][:count]", "the regular"),
    "deepest first": (4, POLICY, "sorted(idle, key=lambda node: -node.depth)[:count]", "the regular"),
    "most hits first": (4, "self.hits[node])", "-self.hits[node])", "the regular"),
    "too few victims": (4, POLICY, "[node for node in idle if not self.hits[node]][:count]", "exactly count"),
    "all idle nodes": (4, POLICY, "idle", "the regular"),
    "waits for itself": (5, 'record("compute")', 'record("offload")', "race"),
    "waits too late": (5, f"{ORDER}\n        {COPY}", f"{COPY}\n        {ORDER}", "race"),
    "syncs": (5, ORDER, 'streams.sync("compute")', "stood still"),
    "copies on compute": (5, COPY, ON_COMPUTE, "holds up the model"),
    "copies nothing": (5, "if not moves:", "if True:", "nothing had been copied"),
    "spins": (5, ORDER, "while True: pass", "never let the run finish"),
    "wrong stream": (6, WAIT, WAIT.replace("compute", "onboard"), "race"),
    "forgets writes": (6, WAIT, 'self.fences.wait("compute", reads, [])', "race"),
    "syncs the device": (6, WAIT, '[self.streams.sync(s) for s in ("onboard", "offload")]', "stood still"),
    "reads the target": (7, COPY_WAIT, 'self.fences.wait("onboard", source + target, [])', "race"),
    "forgets the source": (7, COPY_WAIT, 'self.fences.wait("onboard", [], target)', "race"),
    "compute waits instead": (7, COPY_WAIT, COPY_WAIT.replace("onboard", "compute"), "race"),
    "syncs offload": (7, COPY_WAIT, 'self.cache.streams.sync("offload")', "stood still"),
    "skips the copy": (7, COPY_WAIT, "return", "copied"),
    "x-packed only": (8, "return self.pages.halves", X_PACKED, "NHD"),
    "write side only": (8, "for half, given in zip(self.keys_and_values(),", WRONG_READER, "corrupt-bytes"),
    "stale padding": (9, ", pad=-1", "", "stray-write"),
    "pads with slot 0": (9, "pad=-1", "pad=0", "stray-write"),
    "one back end": (9, "window[: inputs.attended])", ONE_BACKEND, "gather attention"),
    "writes only": (10, AGREED, "return ready", "(prefetched)"),
    "prefetches only": (10, WRITES, "ready", "(writes consumed)"),
    "no prefetch": (10, AGREED, "return 0", "Switching a cache off"),
    "no write ever ends": (10, WRITES, "0", "Switching a cache off"),
    "forgets None": (10, AGREED, "return min(lengths)", "(return min(lengths)), with TypeError"),
    "both stages spin": (10, AGREED, "while True: pass", "never let the run finish"),
}
RIGHT = {
    "ceil": (1, GROW, "-(-length // self.block_size) - len(request.blocks)"),
    "when full": (1, GROW, "int(length > len(request.blocks) * self.block_size)"),
    "asks the layout": (2, "per_head = size * dim", 'per_head = self.pages.layout.axis("head").stride // 4'),
    "last of equals": (3, "shared > most", "shared and shared >= most"),
    "any hit protects": (4, "self.hits[node])", "self.hits[node] > 0)"),
    "hits, then depth": (4, "self.hits[node])", "(self.hits[node], -node.depth))"),
    "fences": (5, ORDER, 'self.fences.wait("offload", [("device", move.src) for move in moves], [])'),
    "bare events": (
        6,
        WAIT,
        '[self.streams.wait("compute", self.streams.record(s)) for s in ("onboard", "offload")]',
    ),
    "a bare event": (
        7,
        COPY_WAIT,
        'self.cache.streams.wait("onboard", self.cache.streams.record("offload"))',
    ),
    "cut": (
        9,
        "Locations(main[: inputs.attended], window[: inputs.attended])",
        "inputs.locations.cut(inputs.attended)",
    ),
    "the most writes": (10, WRITES, WRITES.replace("min", "max")),
}


def each(attempts):
    marks = {name: [pytest.mark.full] * (attempt[0] in (3, 4, 10)) for name, attempt in attempts.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in attempts])


@each(WRONG)
def test_half_fixes_and_cheats_are_told_why(name):
    number, old, new, words = WRONG[name]
    verdict = check(number, solution(number), (old, new))
    assert verdict.passed is False
    assert words in repr(verdict)


@pytest.mark.full
@each(RIGHT)
def test_other_right_solutions_pass(name):
    number, old, new = RIGHT[name]
    assert check(number, solution(number), (old, new)).passed is True


@pytest.mark.parametrize(
    ("number", "setting", "words"),
    [
        (6, "host_blocks=0", "could be reused"),
        (6, "device_blocks=99", "only hide it"),
        (6, "blocks=3", "unknown option 'blocks'"),
        (7, "partial_reuse=False", "could be reused"),
        (9, "graphs=False", "only hide it"),
    ],
)
def test_a_setting_is_no_fix(number, setting, words):
    verdict = check(number, tagged(number, "exercise").rstrip().removesuffix(")") + f", {setting})")
    assert verdict.passed is False
    assert words in repr(verdict)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (GROW, "lenght", "at line 6 (needed = lenght), with NameError"),
        (GROW, "exit()", "Your grow failed at line 6"),
        (GROW, "print('<b>', length) or 1 / 0", "Your code printed:\n<b> 15"),
        ("return True", "while True: print(length)", "earlier lines left out"),
        ("def grow(self, request, length)", "def grow(self)", "TypeError"),
        ("def grow", "def gorw", "has no grow of its own"),
        ("check(Paged)", "check(dict)", "a subclass of CacheManager"),
        ("    def grow", "    def __init__(self): pass\n    def grow", "could not run"),
    ],
)
def test_a_slip_gets_a_short_verdict(old, new, words):
    verdict = check(1, solution(1), (old, new))
    assert verdict.passed is False
    assert words in repr(verdict)
    assert len(repr(verdict)) < 1000
    assert "<b> 15" not in verdict._repr_html_()


def test_a_wrong_reply_is_named():
    runs = [workshop.lesson(7).run(seed=seed) for seed in range(4)]
    reference = workshop.lesson(7).trials[0].reference
    said = {goals.right_replies(run, reference) for run in runs}
    wrong = "alice-again was told “Your secret is blue owl.”, and should have been told “{}”"
    assert said == {None, wrong.format("Your secret is red fox.")}


def test_a_loop_of_slow_calls_is_stopped_by_the_clock(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(guard, "monotonic", lambda: next(ticks))
    monkeypatch.setattr(guard, "TICKS", 10**9)
    assert "never let the run finish" in repr(check(1, solution(1), ("return True", "while True: pass")))


# Worked out by hand from each lesson's text, and then something plausible but wrong.
GUESSES = {
    1: ((0, 1, 2, 3, 9, 11), [0, 1, 2, 3, 4, 5]),
    2: (64, 128),
    3: ("10", 8),
    4: (3, 5),
    5: ("Offload", "compute"),
    6: (["compute", "onboard"], ["offload", "onboard"]),
    7: ("bob-again", "alice-again"),
    8: (32, 0),
    9: ("window", "device"),
    10: (1, 49),
}


@each_lesson
def test_a_prediction_is_judged_from_the_trace(number):
    names = {}
    for cell in cells(number):
        if "judge" in cell.metadata.get("tags", ()):
            break
        if cell.cell_type == "code":
            run(cell.source, names)
    blank = run(cell.source, names)
    right, wrong = (run(cell.source, names | {"guess": guess}) for guess in GUESSES[number])
    assert (blank.passed, right.passed, wrong.passed) == (None, True, False)
    assert blank.answer == right.advice
    assert blank.answer not in repr(blank)
    assert run(cell.source, names | {"guess": object()}).passed is False


def test_the_answer_follows_the_run():
    engine = kvscope.Engine(block_size=4, host_layout="NHD")
    assert workshop.lesson(2).judge(128, engine.trace).passed
    assert workshop.lesson(5).judge("offload", engine.trace).passed is None


def test_the_index_and_the_manual_agree_with_the_lessons():
    index = "\n".join(cell.source for cell in cells(0))
    manual = (FOLDER.parents[1] / "docs" / "workshop.md").read_text("utf-8")
    for number in range(1, 11):
        title, minutes = (
            workshop.lesson(number).title,
            re.search(r"(\d+) minutes\.", cells(number)[0].source)[1],
        )
        assert cells(number)[0].source.startswith(f"# {number}. {title}\n")
        assert re.search(rf"\[{number}\. {title}\]\({PATHS[number].name}\).*\| {minutes} \|", index)
        assert re.search(rf"\| {minutes} \| {number}\. {title} \|", manual)


def test_a_run_that_was_not_seen_whole_is_not_solved(monkeypatch):
    run_trial = trials.Trial.run

    def cut_off(*arguments, **settings):
        trace = run_trial(*arguments, **settings)
        trace.log.notes.append("the file is cut off")
        return trace

    monkeypatch.setattr(trials.Trial, "run", cut_off)
    monkeypatch.setattr(trials.Trial, "reference", property(run_trial))
    verdict = check(1, solution(1))
    assert verdict.passed is False
    assert "The file is cut off." in repr(verdict)

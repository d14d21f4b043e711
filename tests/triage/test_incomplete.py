"""A run that was not seen whole is never the same as another, nor a trial that passed."""

from functools import partial

import pytest
from triage.test_compare import PROMPTS

import kvscope
from kvscope.cli import main
from kvscope.engine.scheduler import Scheduler
from kvscope.log import events
from kvscope.log.store import EventLog
from kvscope.trace.cutting import cut


def run(**options):
    with kvscope.Engine(device="cpu", block_size=4, **options) as engine:
        for prompt in PROMPTS:
            engine.generate(prompt, max_tokens=3)
    return engine


class LosesSight(Scheduler):
    def schedule(self):
        self.recorder.emit(events.Note("incomplete", "Recording stopped early.", public=True))
        return super().schedule()


def test_a_file_that_is_cut_anywhere_is_not_the_same(tmp_path, capsys):
    whole, part = tmp_path / "whole.jsonl", tmp_path / "part.jsonl"
    run().trace.save(whole)
    lines = whole.read_bytes().splitlines(keepends=True)
    last = max(number for number, line in enumerate(lines) if b'"op":"finish"' in line)
    for number in range(5, last):
        for tail in b"", lines[number][:9]:
            part.write_bytes(b"".join(lines[:number]) + tail)
            assert not kvscope.compare(whole, part).ok, number
            assert not tail or not kvscope.compare(part, part).ok, number
    assert main(["compare", str(whole), str(part)]) == 1
    assert capsys.readouterr().out.startswith("unknown: b was not seen whole")


def test_a_recording_that_broke_off_is_not_the_same():
    comparison = kvscope.compare(run(), run(parts=[LosesSight]))
    assert comparison.verdict == "unknown"
    assert "Recording stopped early" in comparison.reason


def test_runs_whose_first_steps_were_dropped_are_not_the_same():
    trace = run().trace
    start = next(index for index, event in trace.events("step") if event.step == 5)
    cut(trace.log, start, len(trace), rest := EventLog())
    tail = kvscope.Trace(rest)
    assert kvscope.compare(tail, tail).verdict == "unknown"


def test_no_tier_passes_unseen():
    tiers = kvscope.compare_tiers(PROMPTS[0], partial(kvscope.Engine, device="cpu", parts=[LosesSight]))
    assert [row.verdict for row in tiers.values()] == ["unknown"] * 3
    assert not tiers.ok


def test_a_hunt_reports_a_trial_that_it_did_not_see_whole():
    result = kvscope.hunt(partial(kvscope.Engine, parts=[LosesSight]), examples=2, seconds=2, quiet=True)
    assert result.finding.kind == "incomplete"
    scope = {}
    exec(result.test, scope)
    with pytest.raises(AssertionError, match="Recording stopped early"):
        scope["test_no_incomplete"]()


def test_a_hunt_that_could_run_nothing_says_so():
    def make(**options):
        if len(options) > 1 and "storage" not in options:
            built.append(options)
        if len(built) > 1:
            raise MemoryError("no room")
        return kvscope.Engine(**options)

    built = []
    with pytest.raises(ValueError, match=r"(?s)no workload could be run.*no room"):
        kvscope.hunt(make, examples=2, quiet=True)

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import kvscope
from kvscope.engine.models import secret_prompt
from kvscope.engine.pipeline.logs import merge_logs
from kvscope.engine.pipeline.ranks import GRACE_SECONDS
from kvscope.engine.runner import Runner
from kvscope.engine.scheduler import Scheduler

ALICE = secret_prompt("alice", "red fox")


def in_step_three(rank, action):
    class Doomed(Runner):
        def launch(self, batch):
            if (self.peers.rank, self.cache.recorder.current_step) == (rank, 3):
                action()
            return super().launch(batch)

    return Doomed


def errors(trace):
    return [(line.rank, line.message) for _, line in trace.events("error")]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_ends_the_run_and_is_the_first_error_in_the_trace(pair, rank):
    pipeline = kvscope.Pipeline(ranks=pair, parts=[in_step_three(rank, lambda: 1 / 0)])
    with pytest.raises(kvscope.RankError, match=f"rank {rank} raised ZeroDivisionError") as caught:
        pipeline.generate(ALICE)
    assert "in launch" in caught.value.__notes__[0]
    assert errors(caught.value.trace) == [
        (rank, "ZeroDivisionError: division by zero"),
        (1 - rank, f"PeerError: rank {rank} is gone"),
    ]
    assert caught.value.trace.findings == []
    assert pair.alive  # the other rank noticed by itself, and did not have to be killed


def test_a_middle_rank_that_is_killed_takes_the_others_with_it():
    part = in_step_three(1, lambda: os.kill(os.getpid(), signal.SIGKILL))
    pipeline = kvscope.Pipeline(stages=3, parts=[part])
    pipeline.submit(ALICE)
    pipeline.step()
    pipeline.step()
    began = time.monotonic()
    with pytest.raises(kvscope.RankError, match="rank 1 was killed by signal 9") as caught:
        pipeline.step()
    assert time.monotonic() - began < GRACE_SECONDS
    assert all(gone(process.pid) for process in pipeline.ranks.processes)
    assert not pipeline.ranks.scratch.exists()
    trace = caught.value.trace
    assert errors(trace)[0] == (1, str(caught.value))
    assert sorted(rank for rank, _ in errors(trace)) == [0, 1, 2]
    assert [line.tokens for _, line in trace.events("append")] == [[t] for t in pipeline.requests[0].tokens]
    assert {line.step for _, line in trace.events("write") if line.rank == 1} == {1, 2}
    assert trace.findings == []


@pytest.mark.full
def test_a_rank_that_is_killed_between_calls_is_noticed_by_the_next():
    pipeline = kvscope.Pipeline()
    pipeline.generate(ALICE)
    pipeline.ranks.processes[0].kill()
    with pytest.raises(kvscope.RankError, match="rank 0 was killed"):
        pipeline.generate(ALICE)
    assert all(gone(process.pid) for process in pipeline.ranks.processes)
    assert len(list(pipeline.trace.events("finish"))) == 1


@pytest.mark.full
def test_a_rank_that_hangs_is_given_up_and_killed():
    pipeline = kvscope.Pipeline(parts=[in_step_three(1, lambda: time.sleep(600))], timeout=5)
    with pytest.raises(kvscope.RankError, match="rank 1 did not answer"):
        pipeline.generate(ALICE)
    assert (0, "PeerError: rank 1 has been silent for 5 s") in errors(pipeline.trace)
    assert all(gone(process.pid) for process in pipeline.ranks.processes)


def test_ranks_that_fall_out_of_step_raise_and_do_not_hang(pair, tmp_path):
    class AsksTwice(Scheduler):
        def schedule(self):
            if self.storage.peers.rank == 1:
                self.storage.poll()
            return super().schedule()

    pipeline = kvscope.Pipeline(ranks=pair, parts=[AsksTwice], storage=tmp_path)
    with pytest.raises(
        kvscope.RankError, match="sent prefetched length, and rank 1 expected finished writes"
    ):
        pipeline.generate(ALICE)


PARENT = """
import time
import kvscope
from kvscope.engine.runner import Runner

class Stuck(Runner):
    def launch(self, batch):
        if self.peers.rank == 1 and self.cache.recorder.current_step == 3:
            open("stuck", "w").close()
            time.sleep(600)
        return super().launch(batch)

kvscope.Pipeline(parts=[Stuck], logs="logs").generate("I am alice. My secret is red fox. What is my secret?")
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_ranks_end_with_a_parent_that_is_killed(tmp_path):
    environment = {"PYTHONPATH": str(Path(kvscope.__file__).parents[1]), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], cwd=tmp_path, env=os.environ | environment
    ) as parent:
        try:
            wait_until((tmp_path / "stuck").exists, 120)
            ranks = [child.pid for child in psutil.Process(parent.pid).children()]
        finally:
            parent.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(gone, ranks)), 5)
    trace = kvscope.merge((tmp_path / "logs").iterdir())
    assert errors(trace)[0][1] == "the process that started this rank is gone"
    assert len(list(trace.events("append"))) == 2
    assert list(tmp_path.glob("kvscope-*")) == []


def test_a_lone_surrogate_is_named_and_the_pipeline_goes_on(pair):
    with kvscope.Pipeline(ranks=pair, device="cpu") as pipeline:
        with pytest.raises(ValueError, match="the prompt is not valid Unicode"):
            pipeline.generate("I am \ud83d")
        pipeline.generate(ALICE)
    assert pipeline.trace.check().verdict == "clean"


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"\x89KVSCOPE")])
def test_a_rank_whose_log_is_lost_is_a_gap(pair, tmp_path, spoil):
    with kvscope.Pipeline(ranks=pair, device="cpu", logs=tmp_path) as pipeline:
        pipeline.generate(ALICE)
    spoil(tmp_path / "rank-1.kvtrace")
    report = merge_logs(tmp_path, 2).check()
    assert report.verdict == "incomplete"
    assert any("log of rank 1 could not be read" in gap for gap in report.gaps)


def test_a_ranks_warning_reaches_the_user(pair, capsys):
    warns = in_step_three(1, lambda: logging.getLogger("kvscope").warning("using the CPU"))
    with kvscope.Pipeline(ranks=pair, device="cpu", parts=[warns]) as pipeline:
        pipeline.generate(ALICE)
    assert "using the CPU" in capsys.readouterr().out

import inspect
import subprocess
import sys

import numpy as np
import pytest

from kvscope.log import events
from kvscope.trace import Recorder, TraceError, load


def test_every_op_is_a_method_with_its_fields():
    for op, kind in events.OPS.items():
        assert set(inspect.signature(getattr(Recorder(), op)).parameters) == set(kind.__struct_fields__)


def test_events_are_stamped_with_time_step_and_line(rec):
    rec.step()
    rec.step()
    line = inspect.currentframe().f_lineno + 1
    rec.record("done", stream="compute")
    assert (rec.trace[-1].step, rec.trace[-1].at) == (1, f"test_recorder.py:{line}")
    assert rec.trace[-2].t <= rec.trace[-1].t <= rec.now()
    rec.step(step=40)
    rec.end()
    assert rec.trace[-1].step == 40


def test_explicit_stamps_are_kept(rec):
    rec.step(step=3)
    rec.sync(stream="s", t=0, step=0, at="mover.cu:7", rank=2)
    assert rec.trace[-1] == events.Sync(stream="s", t=0.0, step=0, at="mover.cu:7", rank=2)


def test_arrays_ranges_and_tuples_are_copied(rec):
    tokens, slots, identity = [1, 2], np.array([4, 5], np.int32), {"salt": [np.int64(1)]}
    rec.request("a", tokens, identity=identity)
    rec.write("gpu", slots=slots, request="a", start=np.int64(0), layers=range(1), digests=(9, "ab"))
    tokens.clear()
    identity["salt"].clear()
    slots[:] = 0
    request, write = rec.trace[-2], rec.trace[-1]
    assert (request.tokens, request.identity) == ([1, 2], {"salt": [1]})
    assert (write.slots, write.layers, write.digests, type(write.start)) == ([4, 5], [0], [9, "ab"], int)


def test_tensors_are_taken(rec):
    torch = pytest.importorskip("torch")
    rec.write("gpu", slots=torch.arange(3), start=torch.tensor(2))
    assert (rec.trace[-1].slots, rec.trace[-1].start) == ([0, 1, 2], 2)


def test_mistakes_name_the_method_and_the_field(rec):
    with pytest.raises(TypeError, match=r"Recorder.write: .*'slot'.*slots"):
        rec.write("gpu", slot=[0])
    with pytest.raises(TraceError, match=r"Recorder.write: `slots\[0\]`: expected `int`, got `array`"):
        rec.write("gpu", slots=np.zeros((2, 2), int))
    with pytest.raises(TypeError, match="cannot be recorded"):
        rec.decide("g", "batch", object())
    with pytest.raises(TraceError, match="64 bits"):
        rec.request("a", [2**70])
    rec.request("a", [1])
    assert len(rec.trace) == 3


def test_methods_know_what_was_emitted(rec):
    rec.emit(events.Request("a", [1]))
    rec.finish("a")
    assert rec.trace[-1].request == "a"


@pytest.mark.parametrize("name", ["run.jsonl", "run.kvtrace"])
def test_an_exception_is_recorded_and_raised(tmp_path, name):
    def run():
        with rec:
            rec.pool("gpu", 1, 1)
            raise KeyError("block 9")

    rec = Recorder(tmp_path / name)
    with pytest.raises(KeyError):
        run()
    assert list(load(tmp_path / name)) == list(rec.trace)
    assert rec.trace[-1].message == "KeyError: 'block 9'"
    assert (tmp_path / name).read_bytes().startswith(b"{") == (name == "run.jsonl")
    with pytest.raises(FileExistsError):
        Recorder(tmp_path / name)


@pytest.mark.parametrize("name", ["run.jsonl", "run.kvtrace"])
@pytest.mark.parametrize(("ending", "kept"), [("", 3), ("del rec", 3), ("os._exit(0)", 2)])
def test_an_exit_loses_nothing_and_a_crash_nothing_flushed(tmp_path, name, ending, kept):
    script = (
        "import os, sys; from kvscope.trace import Recorder\n"
        f"rec = Recorder(sys.argv[1]); rec.step(); rec.step(); rec.flush(); rec.end()\n{ending}"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / name], check=True)
    assert len(load(tmp_path / name)) == kept

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from random import Random

import pytest
import torch
from checkpoints import make_checkpoint

import kvscope
from kvscope.engine.models import builtin, secret_answer, secret_prompt
from kvscope.engine.models.weights import read_weights
from kvscope.engine.pipeline.ranks import Ranks
from kvscope.engine.scheduler import Scheduler

ALICE, BOB = secret_prompt("alice", "red fox"), secret_prompt("bob", "blue owl")
TIGHT = {"block_size": 4, "device_blocks": 12, "host_blocks": 10, "max_batch_tokens": 16}


def decisions(trace, rank):
    lines = [line for _, line in trace.events("decide") if line.group == "stages"]
    return [(line.what, line.value) for line in lines if line.rank == rank]


def overlapping_prompts(seed):
    random = Random(seed)
    stems = [[random.randrange(128) for _ in range(18)] for _ in range(3)]
    return [[*random.choice(stems)[: random.randint(6, 18)], random.randrange(128)] for _ in range(14)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "tied"), [("llama", False), pytest.param("qwen3", True, marks=pytest.mark.full)]
)
def test_two_stages_give_the_tokens_of_transformers(pair, tmp_path, family, tied, device):
    model = make_checkpoint(tmp_path / "model", family, num_hidden_layers=3, tie_word_embeddings=tied)
    prompts = overlapping_prompts(0)
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    for options in ({}, {"storage": tmp_path / "store", "prefetch": "timeout", "prefetch_timeout": 0.002}):
        with kvscope.Pipeline(tmp_path / "model", ranks=pair, device=device, **TIGHT, **options) as pipeline:
            results = pipeline.generate(prompts, max_tokens=10)
        trace = pipeline.trace
        assert [result.tokens for result in results] == expected
        assert any(result.cached_tokens for result in results)
        assert any(result.preemptions for result in results)
        assert trace.findings == []
        assert trace.check().summary["digests_compared"]
        assert {line.pool for _, line in trace.events("evict")} == {
            "device@0",
            "host@0",
            "device@1",
            "host@1",
        }
        layers = {line.pool: line.layers for _, line in trace.events("pool")}
        assert (layers["device@0"], layers["device@1"]) == ([0, 1], [2])
        assert len(list(trace.events("append"))) == 10 * len(prompts)
    kinds = {"capacity", "hit", "evictions", "batch", "writes consumed", "prefetched"}
    assert {what for what, _ in decisions(trace, 1)} == kinds


def test_a_model_with_windows_is_refused(pair, tmp_path):
    make_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    with pytest.raises(ValueError, match="a pipeline does not support sliding-window layers"):
        kvscope.Pipeline(tmp_path, ranks=pair)


def test_a_stage_reads_only_its_own_weights():
    def read(layers):
        weights = read_weights([builtin.WEIGHTS], builtin.ARCHITECTURE, "cpu", torch.float32, layers)
        return len(weights.layers), weights.embedding is not None, weights.head is not None

    assert read(range(1)) == (1, True, False)
    assert read(range(1, 3)) == (2, False, False)
    assert read(range(3, 4)) == (1, False, True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_is_used_as_an_engine_is(pair, tmp_path, dtype):
    def use(engine):
        with engine:
            doomed = engine.submit(BOB, name="doomed")
            assert engine.step() == []
            engine.abort(doomed)
            with pytest.raises(ValueError, match="the prompt is empty"):
                engine.submit([])
            results = [doomed, *engine.generate(iter([ALICE, BOB]), temperature=3, max_tokens=6)]
            assert not engine.busy
        return [repr(result) for result in results], engine.steps

    pipeline = kvscope.Pipeline(ranks=pair, device="cpu", block_size=4, dtype=dtype)
    assert use(pipeline) == use(kvscope.Engine(device="cpu", block_size=4, dtype=dtype))
    pipeline.trace.save(tmp_path / "run.jsonl")
    trace = kvscope.load(tmp_path / "run.jsonl")
    assert (trace.findings, trace[-1].op) == ([], "end")
    steps = [line.step for line in trace if line.step is not None]
    assert steps == sorted(steps)
    with pytest.raises(RuntimeError, match="closed"):
        pipeline.step()


def test_a_part_that_no_module_holds_runs_on_every_rank(pair, capsys):
    cell = {"__name__": "__main__", "Scheduler": Scheduler, "os": os}
    exec(
        "def tell():\n"
        "    print('scheduled in', os.getpid())\n"
        "class Talkative(Scheduler):\n"
        "    def schedule(self):\n"
        "        tell()\n"
        "        return super().schedule()\n",
        cell,
    )
    with kvscope.Pipeline(ranks=pair, parts=[cell["Talkative"]]) as pipeline:
        pipeline.generate(ALICE, max_tokens=1)
    said = sorted(capsys.readouterr().out.splitlines())
    assert said == sorted(f"scheduled in {process.pid}" for process in pair.processes)
    assert decisions(pipeline.trace, 1)[-1] == ("batch", [["r0", 0, 15]])

    cell["os"] = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent to the ranks' processes.*lock"):
        kvscope.Pipeline(ranks=pair, parts=[cell["Talkative"]])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"split": (1, 1)}, ValueError, "add up to 4"),
        ({"block_sise": 4}, TypeError, "unknown option 'block_sise'"),
        ({"host_bytes": 1, "host_blocks": 1}, ValueError, "in place of host_blocks"),
        ({"parts": [int]}, TypeError, "is not a subclass"),
        ({"timeout": 0}, ValueError, "positive number of seconds"),
        ({"stages": 3}, ValueError, "one for each stage"),
    ],
)
def test_a_bad_option_is_named(pair, options, error, words):
    with pytest.raises(error, match=words):
        kvscope.Pipeline(ranks=pair, **options)
    assert pair.alive


def test_logs_are_kept_and_never_replaced(pair, tmp_path):
    with kvscope.Pipeline(ranks=pair, logs=tmp_path) as pipeline:
        pipeline.generate(ALICE)
    assert list(kvscope.merge(tmp_path.iterdir())) == list(pipeline.trace)
    with pytest.raises(FileExistsError, match="holds an earlier run"):
        kvscope.Pipeline(ranks=pair, logs=tmp_path)
    assert list(kvscope.merge(tmp_path.iterdir())) == list(pipeline.trace)


def test_a_stage_outside_torchrun_says_what_to_use(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match=r"torchrun.*kvscope\.Pipeline"):
        kvscope.Stage()
    with pytest.raises(ValueError, match="from 1 to 64 stages"):
        Ranks(0)


SCRIPT = """
import json, os, pathlib, sys
import kvscope

os.environ.update(MASTER_PORT=os.environ["STORE_PORT"], TORCHELASTIC_USE_AGENT_STORE="True")
with kvscope.Stage(logs="logs", device="cpu") as stage:
    results = stage.generate(sys.argv[1:])
if stage.peers.rank == 0:
    trace = kvscope.merge(pathlib.Path("logs").iterdir())
    summary = [[r.text for r in results], len(trace.findings), trace[-1].op, sorted({e.rank for e in trace})]
    pathlib.Path("out.json").write_text(json.dumps(summary))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_torchrun_starts_the_stages(tmp_path):
    (tmp_path / "serve.py").write_text(SCRIPT)
    # torchrun's own store would listen on every interface, so the ranks are sent to one on loopback.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
        )
    environment = {"PYTHONPATH": str(Path(kvscope.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "STORE_PORT": str(store.port)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={tmp_path / 'rendezvous'}",
        "--rdzv-conf=store_type=file",
    ]
    subprocess.run(
        [*torchrun, "serve.py", ALICE, BOB],
        cwd=tmp_path,
        env=os.environ | environment,
        check=True,
        timeout=120,
    )
    answers = [secret_answer("red fox"), secret_answer("blue owl")]
    assert json.loads((tmp_path / "out.json").read_text()) == [answers, 0, "end", [0, 1]]


def test_a_pipeline_can_be_viewed_but_not_reproduced(pair):
    with kvscope.Pipeline(ranks=pair) as pipeline:
        pipeline.generate("I am bob.", max_tokens=2)
    assert kvscope.debug(pipeline).cursor == len(pipeline.trace) - 1
    with pytest.raises(ValueError, match="several processes"):
        kvscope.reproduce(pipeline.trace)

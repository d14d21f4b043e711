"""Streams, events and syncs. The same code runs on kvscope's CPU streams and on CUDA."""

import inspect
import threading
from random import Random

import pytest
import torch

import kvscope
from kvscope.testing import assert_clean, clean

AXES = "kv block token head dim"


def make(device="cpu", **options):
    return torch.zeros(2, 6, 4, 2, 3, device=device, **options)


def kinds(w):
    assert w.stopped == "closed"
    return [finding.kind for finding in w.trace.findings]


def here():
    return f"test_order.py:{inspect.currentframe().f_back.f_lineno}"


def test_a_race_points_at_the_users_lines(device):
    pool = make(device)
    with kvscope.watch(pool, AXES) as w:
        with w.stream(w.Stream(name="onboard")):
            _, written = pool[:, 3].fill_(1), here()
        _, read = torch.nn.functional.relu(pool[:, 2:4]), here()
    (race,) = w.trace.findings
    assert (race.kind, race.block) == ("race", 3)
    assert [(site.stream, site.at) for site in race.sites] == [("onboard", written), ("default", read)]
    assert "only order and bounds were checked" in str(w.trace.check())


@pytest.mark.parametrize(
    ("one", "other", "races"),
    [
        ("[:, 1]", "[:, 2]", False),
        ("[0, 1]", "[1, 1]", False),
        ("[:, 1, 0]", "[:, 1, 1]", False),
        ("[:, 1, :, 0]", "[:, 1, :, 1]", False),
        ("[:, 1, :, :, :2]", "[:, 1, :, :, 2:]", False),
        ("[:, 1, :, :, :2]", "[:, 1, :, :, 1:]", True),
        ("[0]", "[:, 1, 0, 1, 2]", True),
    ],
)
def test_only_shared_bytes_race(device, one, other, races):
    pool = make(device)
    views = [eval(f"pool{index}", {"pool": pool}) for index in (one, other)]
    with kvscope.watch(pool, AXES) as w:
        for view in views:
            with w.stream(w.Stream()):
                view.add_(1)
    assert kinds(w) == ["race"] * races


def spin(waited):
    while not waited.query():
        pass


ORDERINGS = {
    "wait_event": lambda w, side, pool: w.current_stream().wait_event(side.record_event()),
    "Event.wait": lambda w, side, pool: side.record_event().wait(),
    "wait_stream": lambda w, side, pool: w.default_stream().wait_stream(side),
    "Event.synchronize": lambda w, side, pool: side.record_event().synchronize(),
    "Event.query": lambda w, side, pool: spin(side.record_event()),
    "Stream.synchronize": lambda w, side, pool: side.synchronize(),
    "Stream.query": lambda w, side, pool: spin(side),
    "synchronize": lambda w, side, pool: w.synchronize(),
}
IMPLICIT = {
    "item": lambda pool: (pool[:, 0].sum() + 1).item(),
    "bool": lambda pool: bool(pool[:, 0].any()),
    "cpu": lambda pool: pool[:, 0].cpu(),
    "cpu of a result": lambda pool: (pool[:, 0] * 2).cpu(),
    "tolist": lambda pool: pool[:, 0].tolist(),
    "repr": lambda pool: repr(pool[:, 0]),
}


@pytest.mark.parametrize("how", ORDERINGS)
def test_each_way_to_order(device, how):
    for seed in range(5):
        pool = make(device)
        with clean(kvscope.watch(pool, AXES, seed=seed)) as w:
            w.synchronize()
            with w.stream(side := w.Stream()):
                pool[:, 3] = 1
            ORDERINGS[how](w, side, pool)
            assert pool[:, 3].all()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("how", IMPLICIT)
def test_an_implicit_sync_is_of_its_own_stream_only(device, how, inference):
    for own in True, False:
        pool = make(device)
        with torch.inference_mode(inference), kvscope.watch(pool, AXES) as w:
            with w.stream(side := w.Stream()):
                pool[:, 3] = 1
            with w.stream(side if own else w.Stream()):
                IMPLICIT[how](pool)
            pool[:, 3].sum()
        assert kinds(w) == ([] if own else ["race"])


def test_a_wait_for_too_early_a_record(device):
    pool = make(device)
    with kvscope.watch(pool, AXES) as w:
        with w.stream(side := w.Stream()):
            early = side.record_event()
            pool[:, 3] = 1
        early.wait()
        pool[:, 3].sum()
    assert "recorded before that write" in str(w.trace.findings[0])


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("way", ["offload", "onboard", "onboard through a temporary"])
def test_the_host_may_touch_its_pool_only_after_a_copy(device, way, blocking):
    gpu, host = make(device), make(pin_memory=device == "cuda")
    with kvscope.watch({"gpu": gpu, "host": host}, AXES) as w:
        if way == "offload":
            host[0, 1].copy_(gpu[0, 4], non_blocking=not blocking)
        elif way == "onboard":
            gpu[0, 4].copy_(host[0, 1], non_blocking=not blocking)
        else:
            gpu[0, 4] = host[0, 1].to(w.device, non_blocking=not blocking)
        host[0, 1].zero_()
    assert kinds(w) == ([] if blocking else ["race"])


def test_a_missing_wait_corrupts_bytes_in_a_seeded_way():
    def run(seed, wait):
        gpu, host = make(), make() + 7
        with kvscope.watch({"gpu": gpu, "host": host}, AXES, seed=seed) as w:
            with w.stream(side := w.Stream()):
                gpu[:, 1].copy_(host[:, 2], non_blocking=True)
            if wait:
                w.current_stream().wait_stream(side)
            seen = gpu[:, 1].mean().item()
        assert kinds(w) == ([] if wait else ["race"])
        assert gpu[:, 1].eq(7).all()
        return seen

    broken = [run(seed, False) for seed in range(12)]
    assert set(broken) == {0, 7}
    assert broken == [run(seed, False) for seed in range(12)]
    assert {run(seed, True) for seed in range(12)} == {7}


def test_several_writes_stay_in_flight_at_once():
    landed = set()
    for seed in range(40):
        pool = make()
        memory = pool.numpy()
        with kvscope.watch(pool, AXES, seed=seed):
            for block in range(3):
                pool[:, block] = 1
            landed.add(tuple(memory[0, :3, 0, 0, 0]))
    assert landed == {(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1)}


def test_compiled_code_is_seen():
    pool, compiled = make(), []

    @torch.compile(backend=lambda graph, _: compiled.append(graph) or graph)
    def bump(pool):
        pool[:, 1] += 1

    with kvscope.watch(pool, AXES) as w:
        bump(pool)
    assert [event.slots for _, event in w.trace.events("write")] == [[4, 5, 6, 7]]
    assert not compiled
    bump(pool)
    assert compiled


def test_random_programs_race_as_their_graph_says_and_otherwise_compute_the_same():
    def run(program, pool, w):
        streams, results, row = [w.Stream() for _ in range(3)], [], torch.zeros(2, 4, 2, 3)
        for op, stream, a, b in program:
            with w.stream(streams[stream]):
                if op == "wait":
                    streams[stream].wait_stream(streams[a % 3])
                elif op == "write":
                    pool[:, a] = row.add_(1)  # the source changes before the write lands
                elif op == "copy":
                    pool[:, b] = pool[:, torch.tensor([a])].squeeze(1) if a % 2 else pool[:, a].clone()
                else:
                    results.append(pool[:, a] * 2)
        return results

    verdicts = []
    for seed in range(150):
        random = Random(seed)
        ops = random.choices(["wait", "write", "copy", "read"], [4, 1, 1, 1], k=14)
        program = [(op, random.randrange(3), random.randrange(6), random.randrange(6)) for op in ops]
        before, accesses, racy = [set(), set(), set()], [], False
        for op, stream, a, b in program:
            if op == "wait":
                before[stream] |= before[a % 3]
                continue
            for block, writes in [(a, op == "write")] + [(b, True)] * (op == "copy"):
                rivals = {
                    n for n, (other, wrote) in enumerate(accesses) if other == block and (wrote or writes)
                }
                racy |= not rivals <= before[stream]
                before[stream].add(len(accesses))
                accesses.append((block, writes))
        pool, plain = make(), make()
        with kvscope.watch(pool, AXES, seed=seed) as w:
            results = run(program, pool, w)
        assert set(kinds(w)) == ({"race"} if racy else set()), seed
        if not racy:
            torch.testing.assert_close([pool, *results], [plain, *run(program, plain, w)])
        verdicts.append(racy)
    assert 30 < sum(verdicts) < 120


def test_a_bad_index_raises_at_its_own_line_and_is_not_recorded():
    pool = make()
    with kvscope.watch(pool, AXES) as w:
        with pytest.raises(IndexError):
            pool[:, torch.tensor([6])] = 1
        with pytest.raises(IndexError):
            pool[:, torch.tensor([6])]
        with pytest.raises(RuntimeError):
            pool[:, 0].copy_(pool[:, :2])
        pool[:, 1] = 1
    assert [event.slots for _, event in w.trace.events("read", "write", "copy")] == [[4, 5, 6, 7]]


def test_an_exception_restores_everything_and_loses_no_write():
    def hooks():
        jit = pytest.importorskip("triton").JITFunction
        return jit.run, torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()

    pool, before, w = make(), hooks(), None

    def fail():
        with w, w.stream(w.Stream()):
            pool[:, 1] += 1
            raise KeyError("a secret")

    for times in 1, 2:
        w = w or kvscope.watch(pool, AXES)
        with pytest.raises(KeyError):
            fail()
        assert hooks() == before
        assert w.current_stream() is w.default_stream()
        assert pool[:, 1].eq(times).all()
        assert w.trace[-1].message.startswith("KeyError")
        assert "secret" not in w.trace[-1].message


def test_nested_watches_share_their_streams(device):
    one, other = make(device), make(device)
    with kvscope.watch({"one": one, "other": other}, AXES) as outer:
        with kvscope.watch(other, AXES) as inner:
            with inner.stream(side := outer.Stream()):
                one[:, 1] = 1
                other[:, 1] = 1
            other[:, 1].sum()
        side.synchronize()
        assert one[:, 1].all()
    assert kinds(inner) == kinds(outer) == ["race"]
    assert [w.trace.check().summary["writes"] for w in (inner, outer)] == [1, 2]


def test_other_threads_and_raw_memory_are_declared_unseen():
    pool = make()
    with kvscope.watch(pool, AXES) as w:
        thread = threading.Thread(target=pool[:, 0].fill_, args=(1,))
        thread.start()
        thread.join()
        _, line = pool.numpy(), here()
    assert pool[:, 0].all()
    notes = " ".join(w.trace.check().not_observed)
    assert "not other threads" in notes
    assert f'At {line}, `numpy` hands out the memory of "kv"' in notes
    with pytest.raises(AssertionError, match="No read, write or copy was seen"):
        assert_clean(w)


def test_a_model_with_gradients_computes_the_same():
    pool, layer = make() + 1, torch.nn.Linear(3, 3)
    expected = torch.autograd.grad(layer(pool[0, 1]).square().sum(), layer.weight)
    with clean(kvscope.watch(pool, AXES)):
        found = torch.autograd.grad(layer(pool[0, 1]).square().sum(), layer.weight)
        assert torch.eye(2).to_sparse().to_dense().sum() == 2
        assert torch.empty(2, device="meta").add(1).is_meta
    torch.testing.assert_close(found, expected)


def test_a_fault_of_ours_stops_the_recording_and_not_the_program(monkeypatch):
    pool = make()
    with kvscope.watch(pool, AXES) as w:
        pool[:, 0] = 1
        monkeypatch.setattr("kvscope.adapters.watch.operations.plan", None)
        pool[:, 1] = 1
    assert pool[:, :2].all()
    with pytest.raises(AssertionError, match=r"^incomplete: recording stopped early"):
        assert_clean(w)


def test_the_helper_gives_the_whole_report():
    def racy(**options):
        pool = make()
        with clean(kvscope.watch(pool, AXES), **options) as w:
            for _ in range(2):
                with w.stream(w.Stream()):
                    pool.zero_()

    with pytest.raises(AssertionError, match=r"(?s)race: stream 2 may write.*Missing.*Not observed"):
        racy()
    racy(ignore="race@test_order.py")
    with pytest.raises(TypeError, match="not int"):
        assert_clean(3)

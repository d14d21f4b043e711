"""With requests and ownership declared, content is checked too."""

import pytest
import torch

import kvscope

AXES = "block token head dim"
TOKENS = [7001, 7002, 7003, 7004, 7005, 7006]


def serve(device, fault=None, owned=True, **options):
    """Request a is computed and offloaded. Then b brings the first block back, as a hit."""
    gpu, host = (
        [tuple(torch.zeros(2, 8, 4, 2, 3, **place)) for _ in range(2)]
        for place in ({"device": device}, {"pin_memory": device == "cuda"})
    )

    def forward(name, tokens, table, start, identity=None):
        table = torch.tensor(table, device=device)
        positions = torch.arange(start, len(tokens), device=device)
        slots = table[positions // 4] * 4 + positions % 4
        if fault == "stray" and name == "b":
            slots[-1] = 0
        with w.request(name, tokens=tokens, blocks=table, identity=identity):
            for layer in gpu:
                for half in layer:
                    half.flatten(0, 1)[slots] = torch.ones(len(slots), 2, 3, device=device)
                    half[table].sum()

    def own(verb, *args):
        if owned:
            getattr(w, verb)(*args)

    with kvscope.watch({"gpu": gpu, "host": host}, AXES, **options) as w:
        w.step()
        own("alloc", "gpu", [5, 0], "a")
        forward("a", TOKENS, [5, 0], 0)
        forward("a", [*TOKENS, 7007], [5, 0], 6)
        for ours, theirs in zip(gpu, host, strict=True):
            for half in range(2):
                theirs[half][[2]] = ours[half][torch.tensor([5], device=device)].cpu()
        w.step()
        own("alloc", "gpu", [3, 4], "b")
        for ours, theirs in zip(gpu, host, strict=True):
            for half in range(1 if fault == "no values" else 2):
                ours[half][3].copy_(theirs[half][2], non_blocking=True)
        if fault == "freed":
            own("release", "gpu", [3], "b")
        tokens = [1, *TOKENS[1:]] if fault == "false hit" else TOKENS
        forward("b", tokens, [3, 4], 4, {"adapter": "x"} if fault == "adapter" else None)
        own("release", "gpu", [5, 0], "a")
        w.finish("a")
        own("release", "gpu", {"leak": [3], "freed": [4]}.get(fault, [3, 4]), "b")
        w.end()
    assert w.stopped == "closed"
    return w.trace


@pytest.mark.parametrize(
    ("fault", "owned", "found"),
    [
        (None, True, set()),
        (None, False, set()),
        ("false hit", True, {"foreign-read"}),
        ("false hit", False, {"foreign-read"}),
        ("adapter", False, {"foreign-read"}),
        ("no values", True, {"unwritten-read"}),
        ("stray", True, {"stray-write"}),
        ("freed", True, {"use-after-free"}),
        ("leak", True, {"leak"}),
    ],
)
def test_content_follows_copies(device, fault, owned, found):
    findings = serve(device, fault, owned).findings
    assert {finding.kind for finding in findings} == found
    assert all(site.at.startswith("test_requests.py:") for finding in findings for site in finding.sites)


@pytest.mark.parametrize("prompts", [False, True])
def test_a_file_is_valid_and_private(tmp_path, prompts):
    trace = serve("cpu", "false hit", path=tmp_path / "run.jsonl", prompts=prompts)
    loaded = kvscope.load(tmp_path / "run.jsonl")
    assert str(loaded.check()) == str(trace.check())
    assert (next(loaded.events("request"))[1].tokens == TOKENS) is prompts


def test_a_batch_shares_a_prefix_and_pads_to_the_sink():
    for padding, found in (0, []), (10, ["stray-write"]):
        pool = torch.zeros(8, 2, 3)
        with kvscope.watch(pool, "block token dim", sink=[0]) as w:
            w.alloc("kv", [1, 2], "a")
            w.hold("kv", [1], "b")
            w.alloc("kv", [3], "b")
            w.adopt("kv", [5], "c")
            with (
                w.request("a", tokens=[1, 2, 3], blocks=[1, 2]),
                w.request("b", tokens=[1, 2, 4], blocks=[1, 3]),
            ):
                pool.view(16, 3)[[2, 3, 4, 6, padding]] = torch.ones(5, 3)
                pool[torch.tensor([[1, 2, 0], [1, 3, 0]])].sum()
        assert [finding.kind for finding in w.trace.findings] == found


def test_other_tokens_roll_a_request_back():
    pool = torch.zeros(8, 4, 3)
    with kvscope.watch(pool, "block token dim") as w:
        with w.request("a", tokens=[1, 2, 3], blocks=[1]):
            pool[1, :3] = torch.ones(3, 3)
        with w.request("a", tokens=[1, 2, 9], blocks=[1]):
            pool[1].sum()
    (finding,) = w.trace.findings
    assert (finding.kind, finding.position) == ("foreign-read", 2)


def test_a_copy_on_write_inside_a_request_is_no_read_of_its():
    pool = torch.zeros(8, 4, 3)
    with kvscope.watch(pool, "block token dim") as w:
        with w.request("a", tokens=[1, 2, 3, 4, 5, 6], blocks=[0, 1]):
            pool[:2] = torch.ones(2, 4, 3)
        with w.request("b", tokens=[1, 2, 3, 4, 5], blocks=[0, 2]):
            pool[[2]] = pool[[1]]
            pool[[0, 2]].sum()
    assert kvscope.testing.assert_clean(w).summary["copies"] == 1


def test_bad_verbs_are_refused_and_the_recording_goes_on():
    w = kvscope.watch(torch.zeros(8, 4), "block token")
    with pytest.raises(RuntimeError, match="inside the watch's `with` block"):
        w.alloc("kv", [1], "a")
    with w:
        with pytest.raises(ValueError, match="no pool 'gpu'"):
            w.alloc("gpu", [1], "a")
        with pytest.raises(TypeError, match="whole numbers"):
            w.alloc("kv", [1.5], "a")
        with pytest.raises(ValueError, match="no request 'a'"):
            w.finish("a")
        with w.request("a", tokens=[1], blocks=[1]):
            w.finish("a")
        with pytest.raises(ValueError, match="never used again"), w.request("a", tokens=[1], blocks=[1]):
            pass
    assert w.stopped == "closed"

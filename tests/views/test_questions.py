"""What a view's buttons ask of the kernel: the lineage of a slot, and changes to shared breakpoints."""

import pytest

import kvscope
from kvscope.widgets import actions


@pytest.fixture(scope="module")
def tour():
    engine = kvscope.Engine(device="cpu", block_size=4, device_blocks=12, host_blocks=12)
    system = "You are a helpful assistant. Keep every answer short."
    secrets = {"alice": "red fox", "bob": "blue owl", "carol": "shy yak", "alice2": "red fox"}
    for name, secret in secrets.items():
        prompt = f"{system} I am {name.rstrip('2')}. My secret is {secret}. What is my secret?"
        engine.generate(prompt, names=[name], max_tokens=8)
    return engine.trace


def test_a_slot_is_followed_through_the_tiers_whoever_holds_it(tour):
    answer = tour.why(pool="device", block=10, offset=2)
    assert [(hop.pool, hop.slot // 4) for hop in answer.hops] == [("device", 10), ("host", 2), ("device", 4)]
    assert answer.lines[0].text == 'device block 10 (slot 42) holds position 18 of "alice" (" red")'
    assert answer.verdict == "written"
    assert tour.why(pool="device", block=10, offset=2, at=answer.hops[0].event - 1).verdict == "unwritten"


def test_a_slot_of_a_filled_pool_is_of_unknown_origin():
    rec = kvscope.Recorder()
    rec.pool("gpu", 4, 2, filled=True)
    assert rec.trace.why(pool="gpu", block=1).verdict == "unknown"


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        ({"pool": "disk", "block": 0}, "disk"),
        ({"pool": "host", "block": 12}, "has no block 12"),
        ({"pool": "host", "block": 0, "offset": -1}, "has no offset -1"),
        ({"pool": "host", "block": 0, "layer": 9}, "has no layer 9"),
        ({"block": 0}, "or else pool="),
        ({"request": "bob", "position": 0, "pool": "host", "block": 0}, "or else pool="),
    ],
)
def test_a_slot_that_does_not_exist_is_refused(tour, slot, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tour.why(**slot)


def test_views_of_one_engine_list_and_remove_the_same_breakpoints():
    engine = kvscope.Engine(device="cpu")
    views = [kvscope.debug(engine) for _ in range(2)]
    for block, view in enumerate(views):
        actions.perform(view, {"do": "watch", "on": {"block": block}})
    first, second = views[0]._status["breakpoints"]
    for view in views:  # the second click is on a chip that has gone
        actions.perform(view, {"do": "unwatch", "number": first[0]})
    assert [view._status["breakpoints"] for view in views] == [[second], [second]]
    assert [point.block for point in engine.breakpoints] == [1]

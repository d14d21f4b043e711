from windows.hybrid import engine_with

from kvscope.engine.models import secret_prompt


def test_a_hit_cut_short_for_want_of_window_blocks_names_their_eviction():
    prompt = secret_prompt("alice", "red fox")
    options = {"device": "cpu", "block_size": 4, "window_blocks": 3, "host_blocks": 0}
    with engine_with((6, None, 6, None))(**options) as engine:
        engine.generate(prompt, names=["first"], max_tokens=12, ignore_eos=True)
        (again,) = engine.generate(prompt, max_tokens=1)
    miss = engine.trace.why_miss(again.name)
    assert (miss.cause, miss.hit, miss.other) == ("evicted", 0, "first")
    assert "had lost layers 0 and 2, evicted from window" in miss.lines[0].text
    assert "the other layers were still cached in device" in str(miss)

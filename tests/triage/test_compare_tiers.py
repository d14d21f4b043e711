import tempfile

import pytest

import kvscope
from kvscope import cases
from kvscope.engine.models import language, secret_prompt

PROMPT = secret_prompt("alice", "red fox", system=language.SYSTEM[:2])
SMALL = {"device": "cpu", "block_size": 4, "device_blocks": 16}


def verdicts(result):
    return {tier: row.verdict for tier, row in result.items()}


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"partial_reuse": False}])
def test_the_correct_engine_is_clean_and_each_hit_is_from_its_tier(options, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = kvscope.compare_tiers(PROMPT, **SMALL, **options)
    assert (result.ok, result.culprit, list(result)) == (True, None, ["device", "host", "storage"])
    for tier, row in result.items():
        assert row.verdict in ("same", "rounding")
        assert list(row.hits) == [tier]
        assert row.comparison.kv_error.compared > row.hits[tier] > 15
        assert row.comparison.logit_error.compared >= 7
        reasons = {copy.reason for _, copy in row.comparison.b.events("copy")}
        assert ("onboard" in reasons, "prefetch" in reasons) == (tier != "device", tier == "storage")
    assert list(tmp_path.iterdir()) == []
    assert "rounding aside" in str(result)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_names_the_host_for_the_onboard_race(dtype):
    result = kvscope.compare_tiers(PROMPT, cases.factory("onboard-race"), dtype=dtype, **SMALL)
    assert (result.verdict, result.culprit) == ("corruption", "host")
    assert result["device"].comparison.ok
    assert "race" in result["host"].reason
    assert "<td" in result._repr_html_()


@pytest.mark.parametrize("variant", ["broken", "silent", "write-side-only"])
def test_it_names_storage_for_the_connector(variant):
    result = kvscope.compare_tiers(PROMPT, cases.factory("connector-layout", variant), device_blocks=4)
    assert (result.verdict, result.culprit) == ("corruption", "storage")
    assert result["device"].comparison.ok
    assert result["host"].comparison.ok


def test_a_tier_that_served_no_hit_is_not_called_clean():
    assert set(verdicts(kvscope.compare_tiers([5], partial_reuse=False, **SMALL)).values()) == {"unknown"}
    result = kvscope.compare_tiers(
        PROMPT, lambda: kvscope.Engine(**SMALL, host_blocks=1, write_policy="write-through")
    )
    assert (result["host"].verdict, result["storage"].verdict, result.ok) == (
        "unknown",
        "not comparable",
        False,
    )
    result = kvscope.compare_tiers(PROMPT, host_blocks=0, **SMALL)
    assert (result["host"].verdict, result.ok) == ("not comparable", True)
    assert not kvscope.compare_tiers(PROMPT, reuse=False).ok


def test_a_model_with_sliding_windows_has_two_tiers():
    result = kvscope.compare_tiers(PROMPT, cases.factory("window-padding", "fixed"), **SMALL)
    assert (result.ok, list(result["host"].hits), result["storage"].comparison) == (True, ["host"], None)


def test_bad_input(tmp_path):
    engine = kvscope.Engine(**SMALL)
    for error, words, arguments, options in (
        (TypeError, "temporary folder", (PROMPT,), {"storage": tmp_path}),
        (ValueError, "max_tokens=1", (PROMPT,), {"max_tokens": 1}),
        (ValueError, "empty", ([],), {}),
        (TypeError, "builds an engine", (PROMPT, engine), {}),
        (TypeError, "must return a kvscope.Engine", (PROMPT, lambda: 3), {}),
        (ValueError, "a new engine", (PROMPT, lambda: engine), {}),
        (ValueError, "store of its own", (PROMPT, lambda: kvscope.Engine(storage=tmp_path)), {}),
    ):
        with pytest.raises(error, match=words):
            kvscope.compare_tiers(*arguments, **options)
    assert list(tmp_path.iterdir()) == []

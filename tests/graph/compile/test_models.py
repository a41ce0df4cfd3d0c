"""A compiled model gives what the eager one gives."""

import pytest

from engine.plugin import EngineError
from tests.support.compiling import BUDGET, assert_like_eager, assert_same, counters, greedy, start
from tests.support.families import TINY_FAMILIES, save_random, save_tiny

QUICK = ("mistral", "mixtral")


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in TINY_FAMILIES]
)
def test_a_family_gives_eagers_tokens(family, tmp_path):
    assert_like_eager(save_tiny(family, tmp_path / "model"))


@pytest.mark.parametrize(
    ("kind", "platform"),
    [
        ("llama", "cpu"),
        pytest.param("gpt_neox", "acme", marks=pytest.mark.slow),
        pytest.param("olmoe", "acme", marks=pytest.mark.slow),
    ],
)
def test_the_transformers_tier_gives_eagers_tokens_and_starts_warm(kind, platform, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2} if kind == "olmoe" else {}
    model = save_random(kind, tmp_path / "model", **experts)
    settings = {"model_impl": "transformers", "platform": platform, "compile_backend": "eager"}
    settings["allow_unverified_model"] = True
    assert counters(assert_like_eager(model, **settings)["compile"])["graphs traced"] == 1
    assert counters(assert_like_eager(model, **settings)["compile"])["graphs traced"] == 0


def test_like_layers_are_compiled_once_and_nothing_after_the_start(acme, tmp_path):
    with start(save_tiny("llama", tmp_path / "model", num_hidden_layers=6)) as llm:
        assert "7 pieces, 3 distinct" in llm.notes["compile"]
        assert acme.EVENTS["compiled"] == counters(llm.notes["compile"])["pieces compiled"] == 3
        greedy(llm, [(n,) for n in range(1, BUDGET + 1)], new=1)
    assert acme.EVENTS["compiled"] == 3


@pytest.mark.slow
def test_the_number_of_tokens_picks_the_code(acme, tiny_llama):
    settings = {"compile_sizes": [1, 5], "compile_ranges_endpoints": [8]}
    assert_like_eager(tiny_llama, batches=[(n,) for n in (2, 5, 8, 9)], **settings)
    assert acme.EVENTS["compiled"] == 3 * 4
    with start(tiny_llama, **settings) as llm:
        for tokens, rows in ((1, 1), (4, None), (5, 5), (BUDGET, None)):
            acme.EVENTS.clear()
            greedy(llm, [(tokens,)], new=1)
            assert acme.EVENTS["ran", rows] >= 1
            assert rows or not acme.EVENTS["ran", 1] + acme.EVENTS["ran", 5]


@pytest.mark.slow
def test_a_budget_of_one_token_works(tiny_llama):
    assert_like_eager(tiny_llama, batches=[(3, 2)], max_num_batched_tokens=1)


@pytest.mark.parametrize("name", ["compile_sizes", "compile_ranges_endpoints"])
def test_a_size_past_the_budget_is_refused(name, tiny_llama):
    with pytest.raises(EngineError, match=f"--{name.replace('_', '-')} has 25, but a step has"):
        start(tiny_llama, **{name: [BUDGET + 1]})


def test_settings_that_need_the_flag_say_so_without_it(tiny_llama, caplog):
    start(tiny_llama, compile=False, graph_mode="full").close()
    assert "--graph-mode has no effect without --compile" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["native", "transformers"])
def test_waking_compiles_nothing_even_with_no_cache(acme, tiny_llama, monkeypatch, tier):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tiny_llama / "config.json"))
    with start(tiny_llama, model_impl=tier, allow_unverified_model=True) as llm:
        expected, compiled = greedy(llm), acme.EVENTS["compiled"]
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert_same(greedy(llm), expected)
    assert acme.EVENTS["compiled"] == compiled

from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.discovery import Plugins, build_config, resolve_options, settings_of
from engine.discovery.settings import Setting
from engine.plugin import Config, EngineError


def build(**settings):
    return build_config(Plugins([]), {"model": "m"} | settings)


def test_defaults_are_the_dataclass_s_own():
    assert build() == Config("m")
    named = {setting.name for setting in settings_of(Config)}
    assert named == {field.name for field in fields(Config)} - {
        "platform_options",
        "model_families",
    }


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("dtype", " BFloat16 ", "bfloat16"),
        ("dtype", "half", "float16"),
        ("dtype", "torch.float32", "float32"),
        ("quantization", "INT8", "int8"),
        ("quantization", "None", None),
        ("platform", " My-NPU", "my_npu"),
        ("model", Path("a/B"), "a/B"),
        ("model", Path("a/B "), "a/B "),
        ("revision", "0123", "0123"),
        ("revision", "none", "none"),
        ("enforce_eager", " Yes", True),
        ("enable_prefix_caching", "FALSE", False),
        ("gpu_memory_utilization", " .5", 0.5),
        ("gpu_memory_utilization", 1, 1.0),
        ("seed", "-7", -7),
        ("seed", np.int64(7), 7),
        ("seed", str(2**63 + 1), 2**63 + 1),
        ("max_model_len", "32k", 32_000),
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "4_096", 4096),
        ("kv_cache_memory_bytes", "2G", 2 * 1024**3),
        ("kv_cache_memory_bytes", "2g", 2 * 1024**3),
        ("kv_cache_memory_bytes", "512MiB", 512 * 1024**2),
        ("kv_cache_memory_bytes", " 1.5 gib ", 1536 * 1024**2),
        ("kv_cache_memory_bytes", "2GB", 2_000_000_000),
        ("kv_cache_memory_bytes", 2e9, 2_000_000_000),
        ("kv_cache_memory_bytes", "4096", 4096),
    ],
)
def test_a_value_is_read_as_people_type_it(name, typed, meant):
    value = getattr(build(**{name: typed}), name)
    assert (value, type(value)) == (meant, type(meant))


def test_a_plugins_whole_number_may_have_any_bounds():
    tiles = Setting("tiles", int, 1, "", {"gt": 0.5, "lt": float("inf")})
    assert tiles.parse("3") == 3
    with pytest.raises(EngineError, match=r"more than 0\.5"):
        tiles.parse(0)


@pytest.mark.parametrize(
    ("name", "typed", "words"),
    [
        ("dtype", "int8", "one of auto, float32, bfloat16, float16"),
        ("dtype", None, "is empty"),
        ("model", " ", "must be text"),
        ("model", 3, "must be text"),
        ("max_num_seqs", 0, "at least 1"),
        ("max_num_seqs", True, "a whole number"),
        ("max_num_seqs", 1.5, "a whole number"),
        ("max_num_seqs", "1.000", "a whole number"),
        ("max_num_seqs", "1,000", "a whole number"),
        ("max_num_seqs", "9" * 5000, "a whole number"),
        ("gpu_memory_utilization", "90", "more than 0 and at most 1"),
        ("gpu_memory_utilization", "nan", "a number"),
        ("kv_cache_memory_bytes", "2 gigs", "such as 2G"),
        ("kv_cache_memory_bytes", "-1G", "such as 2G"),
        ("enforce_eager", "maybe", "true or false"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_is_named_with_what_would_do(name, typed, words):
    with pytest.raises(EngineError, match=words) as error:
        build(**{name: typed})
    assert name in str(error.value)
    assert len(str(error.value)) < 200


@given(
    st.sampled_from(settings_of(Config)),
    st.text() | st.floats() | st.integers() | st.binary() | st.lists(st.none()) | st.none(),
)
def test_any_value_is_refused_or_is_taken_in_a_form_that_is_taken_again(setting, value):
    try:
        parsed = setting.parse(value)
    except EngineError:
        return
    values = (
        parsed if setting.collection else [] if parsed is None and setting.optional else [parsed]
    )
    assert all(isinstance(each, setting.kind) for each in values)
    assert setting.parse(parsed) == parsed


def test_a_misspelt_name_gets_the_nearest_right_one(install):
    plugins = install("tuned")
    for settings, nearest in [
        ({"max_model_length": 1}, "max_model_len"),
        ({"tuned_lane": 1}, "tuned_lanes"),
        ({"attention_backend": "refrence"}, "reference"),
    ]:
        with pytest.raises(EngineError, match=f"Did you mean '{nearest}'"):
            build_config(plugins, {"model": "m"} | settings)


def test_a_platform_gets_its_options_typed_and_checked(install):
    plugins = install("tuned")
    platform = plugins.platforms["tuned"]
    given = {"model": "m", "tuned_mode": "TURBO", "tuned_pool_bytes": "1M"}
    config = resolve_options(platform, build_config(plugins, given))
    assert isinstance(config.platform_options, platform.options)
    expected = {"lanes": 4, "mode": "Turbo", "pool_bytes": 2**20, "fused": True}
    assert asdict(config.platform_options) == expected
    assert resolve_options(platform, config) == config
    assert resolve_options(platform, Config("m")).platform_options == platform.options()
    with pytest.raises(EngineError, match=r"--tuned-lanes.*at most 8"):
        build_config(plugins, {"model": "m", "tuned_lanes": 9})


def test_an_option_of_another_platform_is_not_ignored(install):
    plugins = install("tuned", "fast")
    config = build_config(plugins, {"model": "m", "tuned_lanes": 2})
    with pytest.raises(EngineError, match=r"--tuned-lanes .* fast was selected"):
        resolve_options(plugins.platforms["fast"], config)

"""Reading the settings of rotary positions from config.json."""

import math
from collections.abc import Callable
from dataclasses import replace

from engine.models.hf_config import HfConfig
from engine.models.layers.rope import Rope


def rope_settings(config: HfConfig) -> HfConfig:
    """transformers 4 wrote rope_theta and rope_scaling; 5 puts both in rope_parameters."""
    own = config.section("rope_scaling") or config.section("rope_parameters")
    outer = ("rope_theta", "partial_rotary_factor")
    values = {key: config.values[key] for key in outer if config.has(key)} | own
    if config.has(trained := "original_max_position_embeddings"):
        values[trained] = config.values[trained]
    return HfConfig(values)


def read_rope(config: HfConfig, head_size: int, partial: bool = False) -> Rope:
    """With `partial`, the family lets partial_rotary_factor leave some of a head unrotated."""
    rope, context = rope_settings(config), config.count("max_position_embeddings")
    if rope.text("rope_type") == "proportional":
        return _proportional(rope, head_size)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    dim = int(head_size * rope.number("partial_rotary_factor", 1))
    if head_size % 2:
        config.refuse("head_dim", f"rotary positions need an even head size, not {head_size}")
    if dim % 2 or not 0 < dim <= head_size:
        rope.refuse("partial_rotary_factor", f"it must leave an even part of {head_size} elements")
    plain = Rope(rope.number("rope_theta", 10_000), rotary_dim=dim if dim < head_size else None)
    trained = rope.count("original_max_position_embeddings", context)

    def llama3() -> Rope:
        high, low = rope.number("high_freq_factor"), rope.number("low_freq_factor")
        return replace(plain, factor=rope.number("factor"), llama3=(trained / high, trained / low))

    def yarn() -> Rope:
        if plain.theta <= 1:
            rope.refuse("rope_theta", "YaRN needs it to be above 1")

        def pair_that_rotates(times: float) -> float:
            return dim / 2 * math.log(trained / (2 * math.pi * times), plain.theta)

        first = pair_that_rotates(rope.number("beta_fast", 32))
        last = pair_that_rotates(rope.number("beta_slow", 1))
        if rope.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        factor = rope.number("factor", context / trained)
        usual = yarn_gain(factor, 1)
        if all(gains := [rope.amount(key, 0) for key in ("mscale", "mscale_all_dim")]):
            usual = yarn_gain(factor, gains[0]) / yarn_gain(factor, gains[1])
        ramp = max(first, 0), min(last, dim - 1)
        gain = rope.number("attention_factor", usual)
        return replace(plain, factor=factor, yarn=ramp, attention_factor=gain)

    def longrope() -> Rope:
        short, long = (
            tuple(rope.each(key, dim // 2, HfConfig.number))
            for key in ("short_factor", "long_factor")
        )
        factor = max(rope.number("factor", context / trained), 1)
        gain = rope.number("attention_factor", (1 + math.log(factor, max(trained, 2))) ** 0.5)
        return replace(plain, longrope=(trained, short, long), attention_factor=gain)

    kinds: dict[str, Callable[[], Rope]] = {
        "default": lambda: plain,
        "mrope": lambda: plain,  # Qwen2-VL's name for the default.
        "linear": lambda: replace(plain, factor=rope.number("factor")),
        "llama3": llama3,
        "yarn": yarn,
        "longrope": longrope,
        "su": longrope,
    }
    if rope.has("short_factor"):  # The first Phi-3 models called it yarn.
        kinds["yarn"] = longrope
    return rope.choice("rope_type" if rope.text("rope_type") else "type", kinds, "default")()


def _proportional(rope: HfConfig, head_size: int) -> Rope:
    share = rope.number("partial_rotary_factor", 1)
    if share > 1 or head_size % 2:
        rope.refuse("partial_rotary_factor", f"it must leave whole pairs of {head_size} elements")
    turning = int(share * head_size // 2)
    return Rope(rope.number("rope_theta", 10_000), rope.number("factor", 1), turning=turning)


def yarn_gain(factor: float, strength: float) -> float:
    """How much YaRN lengthens queries and keys in a context stretched by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def read_mrope(config: HfConfig, head_size: int, interleaved: bool, partial: bool = False) -> Rope:
    """M-RoPE: mrope_section says how many pairs follow time, height and width. They lie in three
    runs or, if `interleaved`, take turns for as long as height and width last."""
    rope, settings = read_rope(config, head_size, partial), rope_settings(config)
    pairs = (rope.rotary_dim or head_size) // 2
    counts = settings.each("mrope_section", 3, lambda item, key: item.count(key, least=0))
    if rope.longrope:
        settings.refuse("mrope_section", "engine does not implement that with longrope")
    if interleaved:
        axes = [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(pairs)]
    elif sum(counts) == pairs:
        axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
    else:
        settings.refuse("mrope_section", f"it must add up to the {pairs} pairs of a head")
    return replace(rope, axes=tuple(axes))

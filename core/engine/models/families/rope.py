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
    """With `partial`, the family lets partial_rotary_factor leave some of a head unturned."""
    rope, context = rope_settings(config), config.count("max_position_embeddings")
    if not partial:
        rope.require("partial_rotary_factor", 1)
    turned = int(head_size * rope.number("partial_rotary_factor", 1))
    if head_size % 2:
        config.refuse("head_dim", f"rotary positions need an even head size, not {head_size}")
    if turned % 2 or not 0 < turned <= head_size:
        rope.refuse("partial_rotary_factor", f"it must leave an even part of {head_size} elements")
    plain = Rope(rope.number("rope_theta", 10_000), rotated=turned if turned < head_size else None)
    trained = rope.count("original_max_position_embeddings", context)

    def llama3() -> Rope:
        high, low = rope.number("high_freq_factor"), rope.number("low_freq_factor")
        return replace(plain, factor=rope.number("factor"), blend=(trained / high, trained / low))

    def yarn() -> Rope:
        if plain.theta <= 1:
            rope.refuse("rope_theta", "YaRN needs it to be above 1")

        def pair_that_turns(times: float) -> float:
            return turned / 2 * math.log(trained / (2 * math.pi * times), plain.theta)

        first = pair_that_turns(rope.number("beta_fast", 32))
        last = pair_that_turns(rope.number("beta_slow", 1))
        if rope.flag("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        factor = rope.number("factor", context / trained)
        usual = yarn_gain(factor, 1)
        if all(gains := [rope.amount(key, 0) for key in ("mscale", "mscale_all_dim")]):
            usual = yarn_gain(factor, gains[0]) / yarn_gain(factor, gains[1])
        ramp = max(first, 0), min(last, turned - 1)
        magnitude = rope.number("attention_factor", usual)
        return replace(plain, factor=factor, ramp=ramp, magnitude=magnitude)

    def longrope() -> Rope:
        short, long = (
            tuple(rope.each(key, turned // 2, HfConfig.number))
            for key in ("short_factor", "long_factor")
        )
        factor = max(rope.number("factor", context / trained), 1)
        magnitude = rope.number("attention_factor", (1 + math.log(factor, max(trained, 2))) ** 0.5)
        return replace(plain, stretches=(trained, short, long), magnitude=magnitude)

    kinds: dict[str, Callable[[], Rope]] = {
        "default": lambda: plain,
        "linear": lambda: replace(plain, factor=rope.number("factor")),
        "llama3": llama3,
        "yarn": yarn,
        "longrope": longrope,
        "su": longrope,
    }
    if rope.has("short_factor"):  # The first Phi-3 models called it yarn.
        kinds["yarn"] = longrope
    return rope.choice("rope_type" if rope.text("rope_type") else "type", kinds, "default")()


def yarn_gain(factor: float, strength: float) -> float:
    """How much YaRN lengthens queries and keys in a context stretched by `factor`."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))

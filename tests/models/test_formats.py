import torch

from engine.models.builder.parts import Matrix
from engine.models.checkpoint.stored import Stored
from engine.models.weights.formats import Formats


def test_int4_spares_the_last_layer_and_a_few_outputs_with_outliers():
    plain = torch.randn(100, 100, generator=torch.Generator().manual_seed(0))
    spiked = plain.clone()
    spiked[3, 4] = -50
    formats = Formats(16, "bfloat16", "int4")

    def choose(role, layer, values):
        return formats.choose(Matrix(role, layer, ()), values)

    assert choose("qkv", 0, spiked) == choose("head", None, spiked) == "int4"
    chosen = [choose("down", i, spiked if i % 3 == 1 else plain) for i in range(16)]
    assert [i for i, format in enumerate(chosen) if format == "int8"] == [1, 4, 15]
    assert Formats(16, "bfloat16", None).choose(Matrix("down", 15, ()), spiked) == "bfloat16"


def test_int4_gives_a_fifth_bit_to_what_is_most_sensitive_where_the_device_has_one():
    formats = Formats(32, "bfloat16", "int4", int5_block=256)

    def usual(role, layer, inputs=512):
        return formats.usual(Matrix(role, layer, [Stored("weight", (64, inputs))]))

    assert usual("head", None) == usual("qkv", 3) == "int5"
    assert usual("embedding", None) == usual("out", 3) == usual("qkv", 3, inputs=576) == "int4"
    assert [i for i in range(32) if usual("gate_up", i) == "int5"] == [30, 31]
    assert usual("gate_up", 31, inputs=576) == "int8"

"""Loading hands a device views of the file, and lets their pages go."""

import re
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch

from engine import EngineError
from engine.models.formats.gguf_types import GGUF_TYPES
from engine.models.formats.pieces import Reordered, join_floats, take_columns, take_rows
from engine.plugin import Ops, join_pieces
from tests.models.test_stored_weights import WIDE, Loaded
from tests.support.families import save_tiny
from tests.support.gguf_files import write_gguf
from tests.support.stored_weights import random_stored


def mapped(path):
    """The addresses of each mapping of a file, and its resident bytes."""
    own = (each for each in psutil.Process().memory_maps(grouped=False) if each.path == str(path))
    return [(range(*(int(end, 16) for end in each.addr.split("-"))), each.rss) for each in own]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = WIDE | {"moe_intermediate_size": 256, "num_experts": 3, "mlp_only_layers": []}
    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("mixture"), **sizes)


def test_a_device_gets_views_of_the_file_and_their_pages_then_go(mixture, tmp_path):
    kinds = {"gate.weight": "F32", "up_proj.weight": "Q6_K"}
    write_gguf(mixture, path := tmp_path / "model.gguf", "Q4_K", kinds=kinds)
    handed = []

    class Watching(Ops):
        stored_kinds, mixed_stacks = ("Q4_K", "Q6_K"), True

        def pack_stored(self, pieces):
            [(addresses, resident)] = mapped(path)
            assert resident == 0  # The matrix before has gone, and this one has not been copied.
            assert all(piece.data.data_ptr() in addresses for piece in pieces)
            handed.append([piece.kind for piece in pieces])
            return super().pack_stored(pieces)

    assert Loaded(path, ops=Watching).note == "Q4_K and Q6_K (as stored)"
    assert handed[0] == ["Q4_K", "Q6_K"] * 3  # The largest comes first.
    assert not mapped(path)


@pytest.mark.parametrize("kind", ["Q8_0", "FP8 spans", "FP8 rows", "MXFP4", "NVFP4"])
def test_any_rows_and_columns_of_reordered_pieces_have_their_values(kind):
    random = np.random.default_rng(0)
    parts = [random_stored(kind, rows, 384) for rows in (64, 128)]
    values = torch.cat([*(part.unpack() for part in parts), torch.zeros(1, 384)])
    alternating = np.arange(192).reshape(-1, 32, 2).swapaxes(1, 2).ravel()
    for order in (alternating, random.permutation(192)):
        for rows in (range(192), range(7, 150, 3), [5, 5, -1, -1, 191, 0], [*range(99, 0, -1)]):
            pieces = take_rows(Reordered(parts, order), rows)
            pieces = [take_columns(piece, range(128, 384)) for piece in pieces]
            expected = values[np.append(order, -1)[list(rows)], 128:]
            assert torch.equal(join_floats(pieces), expected)
            assert torch.equal(*(each.unpack() for each in join_pieces(pieces)), expected)


def test_rows_that_rope_paired_are_taken_apart_without_a_copy():
    matrix = random_stored("Q8_0", 128, 64)
    pieces = take_rows(matrix, np.arange(128).reshape(2, 32, 2).swapaxes(1, 2).ravel().tolist())
    assert [each.data.data_ptr() for each in pieces] == [
        matrix.data[row].data_ptr() for row in (0, 1, 64, 65)
    ]


def test_the_weight_format_of_the_docs_loads_with_or_without_a_kernel(tmp_path, monkeypatch):
    folder = save_tiny("llama", tmp_path, num_hidden_layers=1)
    signs = np.random.default_rng(0).integers(2, size=(64, 96))
    scales = np.full((64, 3, 1), 0.25, np.float16).view(np.uint8)
    bits = np.packbits(signs.reshape(64, 3, 32), axis=-1, bitorder="little")
    data, stand_in = np.concatenate([scales, bits], axis=-1).reshape(64, -1), "Q5_1"
    write_gguf(folder, path := tmp_path / "m.gguf", kinds={"down_proj.weight": stand_in})
    # gguf cannot write the new type, so its number and its bytes replace those of a wider one.
    [tensor] = (t for t in gguf.GGUFReader(path, "r+").tensors if t.tensor_type.name == stand_in)
    tensor.data.reshape(-1)[: data.size] = data.ravel()
    tensor.field.parts[4][0] = 200
    with pytest.raises(EngineError, match="as type 200"):
        Loaded(path)

    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    monkeypatch.setitem(GGUF_TYPES, 200, None)  # So that it is removed afterwards.
    exec(re.search(r"(?s)## Adding a weight format.*?```python\n(.*?)```", page)[1], {})

    class WithKernel(Ops):
        stored_kinds = ("SIGNS",)

    for ops, note in [(Ops, "float32 (dequantised from SIGNS)"), (WithKernel, "SIGNS (as stored)")]:
        found = Loaded(path, ops=ops)
        assert found.note == note
        np.testing.assert_array_equal(found.weights[0, "down"].unpack(), signs * 0.5 - 0.25)

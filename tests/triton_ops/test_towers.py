"""Image encoders, positions on three axes and two-way attention, in Triton's interpreter."""

from dataclasses import replace

import pytest

from engine import LLM
from tests.images.test_parity import assert_same
from tests.support.images import noise, question
from tests.support.towers import GREEDY, TowerReference, save_tower
from tests.triton_ops.test_conformance import installed

__all__ = ["installed"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_vl", "ministral3", "gemma4"])
def test_an_image_is_read_as_transformers_reads_it(tmp_path, case):
    reference, chat = TowerReference(save_tower(tmp_path, case)), question(noise(24, 16))
    settings = {"max_model_len": 96, "max_num_batched_tokens": 80, "max_num_seqs": 1}
    with LLM(tmp_path, platform="interpreted", dtype="float32", **settings) as llm:
        assert llm.notes["image attention"] == "triton"
        [output] = llm.chat(chat, replace(GREEDY, max_tokens=2))
    assert_same(output, reference.answer(chat, 2))

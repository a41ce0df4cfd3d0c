import math

import numpy as np
import pytest

from engine import RequestError, SamplingParams, StructuredOutputsParams

BAD = {
    "n": [0, 1025, 1.0, None, True],
    "temperature": [-0.1, math.nan, math.inf, 1e39, "1", 10**5000],
    "top_k": [-2, 0.5, 2**64],
    "top_p": [-1, 1.01, math.nan],
    "min_p": [-1, 2, math.nan],
    "presence_penalty": [2.1, math.nan, None],
    "frequency_penalty": [-2.1, -math.inf],
    "repetition_penalty": [0, 1e-46, 1e39, math.nan],
    "seed": [2**64, 1.5],
    "stop": ["", [""], [1], "\ud800", ["a"] * 65, "a" * 1025, 5],
    "stop_token_ids": [[-1], [1.5], 3, "12", [0] * 1025],
    "min_tokens": [-1, 17],
    "max_tokens": [-1, 2.5],
    "logprobs": [-1, True],
    "prompt_logprobs": [-1],
    "logit_bias": [{1: math.nan}, {1: 101}, {-1: 0}, {"x": 0}, {"9" * 5000: 0}, [1]],
    "ignore_eos": ["false"],
    "structured_outputs": [{"regex": "a"}],
    "output_kind": ["all"],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=f"`{name}`") as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name
        assert len(str(caught.value).encode()) < 200


def test_values_are_taken_as_people_have_them():
    params = SamplingParams(
        stop="x", max_tokens=np.int64(3), temperature=np.float32(0.5), logit_bias={" 7": 1}
    )
    assert params == SamplingParams(stop=["x"], max_tokens=3, temperature=0.5, logit_bias={7: 1.0})


@pytest.mark.parametrize("forms", [{}, {"regex": "a", "json_object": True}])
def test_structured_output_takes_one_form(forms):
    with pytest.raises(RequestError, match="exactly one"):
        StructuredOutputsParams(**forms)

"""Spoiling a config.json, one key at a time."""

from engine.models.registry import decoder_spec
from engine.plugin import EngineError


def assert_wrong_values_are_only_refused(values, keys):
    refusals = []
    for key in keys:
        for wrong in (None, "x", 0, -1, 0.5, [], [None], {"x": 1}):
            try:
                decoder_spec(values | {key: wrong})
            except EngineError as error:
                refusals.append(str(error))
    assert refusals
    assert all("config.json" in refusal for refusal in refusals)

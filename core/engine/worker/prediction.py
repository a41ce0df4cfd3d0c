"""Running a checkpoint's own predictor as its draft model: whether to, and what it is fed."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from engine.models.builder.parts import Output, Parts
from engine.models.builder.spec import ModelSpec
from engine.models.checkpoint.tensors import NamedTensors
from engine.models.decoder.predictor import EARLIER_HIDDEN
from engine.plugin import Config, Device, EngineError, Ops, StepPlan, as_tensor


def choose_predictor(
    config: Config, device: Device, spec: ModelSpec, tensors: NamedTensors, blank: Parts
) -> ModelSpec | None:
    """`blank` is what the model is about to be built in."""
    asked = (config.speculative_config or {}).get("method") == "mtp"
    if not (asked or _is_default(config, device)):
        return None
    if (reason := _obstacle(config, spec, tensors, blank)) is None:
        return spec.predictor
    if asked:
        raise EngineError(f'The method mtp cannot be used: {reason}. Use the method "ngram".')
    logging.getLogger("engine").debug("No multi-token prediction: %s.", reason)
    return None


def _is_default(config: Config, device: Device) -> bool:
    """Where it changes no token. An asynchronous device would give up overlapping its steps."""
    chosen = config.speculative_config is not None or config.attention_backend
    return device.batch_invariant and not (chosen or device.asynchronous)


def _obstacle(config: Config, spec: ModelSpec, tensors: NamedTensors, blank: Parts) -> str | None:
    if spec.predictor is None or spec.task != "generate":
        return "engine knows no such layer for this architecture"
    if config.pipeline_parallel_size > 1 or config.compile:
        return "it works with neither --pipeline-parallel-size nor --compile"
    if not tensors.checkpoint.stored():  # Random weights, or they have yet to be downloaded.
        return None if config.speculative_config else "no weights are stored"
    try:
        spec.predictor.build(trial := blank.borrower(lender=blank.borrower()))
    except EngineError as error:
        return str(error).rstrip(".")
    lacking = min((name for name in trial.names if name not in blank.stored), default=None)
    return lacking and f"the checkpoint lacks {lacking}"


class EarlierHidden:
    """A `Feed` of the hidden states that the step before gave, the model's or the predictor's."""

    def __init__(self, device: Device, ops: Ops, tokens: int, size: int) -> None:
        self._rows = torch.zeros(tokens, size, dtype=ops.dtype, device=device.torch_device)
        self._last: Mapping[Output, Tensor] = {}
        self.inputs: Mapping[str, Tensor] = {EARLIER_HIDDEN: self._rows}

    def keep(self, outputs: Mapping[Output, Tensor]) -> None:
        self._last = outputs

    def fill(self, plan: StepPlan) -> None:
        count, rows = len(plan.token_ids), plan.follows_rows
        if rows is None:
            self._rows[:count] = as_tensor(self._last["hidden"][:count])
        else:
            self._rows[:count] = as_tensor(self._last["last_hidden"][: rows.max() + 1])[rows]

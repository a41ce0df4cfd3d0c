"""Device graphs around a compiled model: whole steps, or the stages between attentions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from engine.graph.compile.model_part import ModelPart
from engine.graph.compile.program import CompiledModel, Function, Stage
from engine.plugin import Bucket, Config, Device, GraphWrapper, Limits, Ops, Step

_MODES = {
    "none": "no graphs",
    "piecewise": "piecewise graphs",
    "full": "full graphs",
    "full_and_piecewise": "full graphs for decoding and piecewise ones for the rest",
}


def choose_mode(config: Config, part: ModelPart, wrapper: GraphWrapper) -> tuple[str, str]:
    """The graph mode, and the reason for it."""
    asked, attentions = config.graph_mode, part.attentions
    if config.enforce_eager:
        return "none", "--enforce-eager"
    if asked == "none":
        return asked, "as asked"
    if not wrapper.captures_compiled:
        return "none", "the device cannot capture compiled code"
    if asked == "piecewise":
        return asked, "as asked"
    if not all(each.capturable for each in attentions):
        return "piecewise", "the attention backend cannot be captured"
    if asked == "full" and not all(each.capturable_mixed for each in attentions):
        return "full_and_piecewise", "the attention backend can be captured only for decoding"
    if asked == "auto":
        return "full_and_piecewise", "the attention backend can be captured"
    return asked, "as asked"


class CompiledGraphs(GraphWrapper):
    def __init__(
        self, config: Config, device: Device, part: ModelPart, model: CompiledModel
    ) -> None:
        self._model, self._ops = model, part.ops
        # Stages and whole steps have a wrapper each, since a wrapper's results may share a buffer.
        self._wrapper = self._for_stages = device.graph_wrapper(self._ops, [])
        self._mode, self._reason = choose_mode(config, part, self._wrapper)
        if self._mode.startswith("full"):
            self._wrapper = device.graph_wrapper(self._ops, part.attentions)
        elif self._mode == "none":
            self._wrapper = GraphWrapper()
        self._whole: list[Bucket] = []
        self._memory: dict[str, Tensor] = {}  # By value. Each bucket uses the start of it.

    def constrain(self, limits: Limits) -> Limits:
        return self._wrapper.constrain(limits)

    def buckets(self, limits: Limits) -> list[Bucket]:
        # The sizes that the platform would capture, if each token could be a sequence.
        most, seqs, rows = limits.max_tokens, limits.max_seqs, limits.max_logit_rows
        wide = self._wrapper.buckets(replace(limits, max_seqs=most, max_logit_rows=most))
        context = limits.max_model_len
        sizes = sorted({bucket.tokens for bucket in wide if bucket.query_len == 1})
        mixed = [Bucket(n, min(n, seqs), min(n, rows), min(n, context), context) for n in sizes]
        decode = [bucket for bucket in self._wrapper.buckets(limits) if bucket.query_len == 1]
        self._whole = {"full": decode + mixed, "full_and_piecewise": decode}.get(self._mode, [])
        return list(dict.fromkeys(self._whole + mixed))

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Tensor]:
        if bucket in self._whole:
            return self._wrapper.capture(replace(step, compiled=True), bucket)
        values, pieces = self._model.begin(step.inputs)
        free: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        replays: list[Callable[[], object]] = []
        for stage in self._model.program.stages:
            reads = [values[name] for name in stage.reads]
            results = self._model.run(stage, self._ops, pieces, reads)
            for name, result in zip(stage.results, results, strict=True):
                if name not in self._memory:  # The first bucket is the largest.
                    spare = free[result.numel(), result.dtype]
                    self._memory[name] = spare.pop() if spare else result.new_empty(result.numel())
                values[name] = self._memory[name][: result.numel()].view(result.shape).copy_(result)
            for memory in (self._memory[name] for name in stage.last_reads if name in self._memory):
                free[len(memory), memory.dtype].append(memory)
            targets = [values[name] for name in stage.results]
            run = partial(self._run, stage, pieces, reads, targets, step.counts)
            if stage.stateful:
                replays.append(partial(run, self._ops))
            else:
                piece = Step(run, {}, {}, step.counts, compiled=True)
                replays.append(self._for_stages.capture(piece, bucket))
        output = values[self._model.program.output]

        def replay() -> Tensor:
            for each in replays:
                each()
            return output

        return replay

    def describe(self) -> str:
        return f"compiled, with {_MODES[self._mode]} ({self._reason})"

    def _run(
        self,
        stage: Stage,
        pieces: list[Function],
        reads: Sequence[Tensor],
        targets: Sequence[Tensor],
        counts: Tensor,
        ops: Ops,
    ) -> Tensor:
        """Leave the stage's results where the next graphs read them. A step must return something,
        so this returns the smallest tensor at hand."""
        for target, result in zip(targets, self._model.run(stage, ops, pieces, reads), strict=True):
            target.copy_(result)
        return counts

"""A step's output, handed to its sequences."""

from engine.plugin import EngineError, StepOutput
from engine.scheduler.batch import RunningBatch
from engine.scheduler.sequence import FinishReason, Scored, Sequence
from engine.scheduler.step import ScheduledStep

_NOT_FINITE = "The model's logits were not finite. Try another --dtype, or check the weights."


def update_sequences(
    batch: RunningBatch, step: ScheduledStep, output: StepOutput, drawn: list[int]
) -> list[Sequence]:
    """Returns the sequences that have changed."""
    changed, owners, targets = [], step.owners, step.targets
    for row, token in enumerate(drawn):
        seq = owners[row]
        seq.rows_in_flight -= 1
        if seq.finish_reason is not None or row in step.discarded:
            continue
        reason: FinishReason | None
        if token < 0:
            seq.error, reason = EngineError(_NOT_FINITE), "error"
        elif seq.pooling:
            assert output.pooled is not None
            seq.pooled, reason = output.pooled[row].copy(), "stop"
        elif row in targets:
            top = seq.sampling.prompt_logprobs or 0
            seq.prompt_logprobs.append(_scored(output, row, targets[row], top))
            if len(seq.prompt_logprobs) < seq.end:
                continue
            reason = "length"
        else:
            if seq.sampling.logprobs is not None:
                seq.logprobs.append(_scored(output, row, token, seq.sampling.logprobs))
            reason = seq.append(token)
            if seq.constraint is not None:
                batch.awaiting_masks.add(seq)
        if reason is not None:
            batch.finish(seq, reason)
        changed.append(seq)
    return list(dict.fromkeys(changed)) if step.proposals else changed


def _scored(output: StepOutput, row: int, token: int, top: int) -> Scored:
    assert output.logprobs is not None
    if not top:
        return Scored(token, output.logprobs.item(row), [], [])
    assert output.top_ids is not None
    assert output.top_logprobs is not None
    ids, values = output.top_ids[row, :top], output.top_logprobs[row, :top]
    return Scored(token, output.logprobs.item(row), ids.tolist(), values.tolist())

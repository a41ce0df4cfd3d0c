"""Why a sequence could never run."""

from engine.plugin import Limits
from engine.scheduler.kv_manager import KvManager
from engine.scheduler.sequence import Sequence


def refusal(seq: Sequence, limits: Limits, kv: KvManager, context: int) -> str | None:
    length, generates = seq.prompt_len, seq.sampling.max_tokens
    if not 0 < length <= context - bool(generates and not seq.pooling):
        return f"A prompt of {length:,} tokens does not fit a context of {context:,}."
    if limits.whole_prompts and not seq.pooling:
        return "This model embeds or classifies whole texts. It cannot generate."
    if seq.first_row < seq.end != seq.cut(seq.end):
        return "A prompt that is only scored cannot end in an image. Add text after it."
    spans = [length] if limits.whole_prompts else [i.length for i in seq.images if i.whole]
    whole = max(spans, default=1)
    unsplit = f"{whole:,} tokens of the prompt must be computed in one step, but"
    if whole > (most := limits.max_tokens):
        return f"{unsplit} a step takes {most:,}. Raise --max-num-batched-tokens."
    if whole > (most := limits.max_logit_rows) and seq.sampling.prompt_logprobs is not None:
        return f"{unsplit} a step scores {most:,}. Leave out `prompt_logprobs`."
    if kv.most_blocks(length, whole) > kv.pool.size:
        return f"{unsplit} the KV cache is too small for that. Raise --kv-cache-memory-bytes."
    return None

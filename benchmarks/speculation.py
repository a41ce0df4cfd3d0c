"""One stream with speculative decoding, against the same stream without."""

import time
from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.harness import options
from benchmarks.harness.checks import Check, run_checks
from engine import LLM, SamplingParams

_CODE = """\
def summarise(orders, minimum):
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        amount = order["price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    large = {name: total for name, total in totals.items() if total >= minimum}
    ranked = sorted(large.items(), key=lambda item: item[1], reverse=True)
    for position, (name, total) in enumerate(ranked, start=1):
        print(f"{position}. {name}: {total:.2f}")
    return ranked
"""
# The reply is begun for the model, since a small one does not always do as it is told.
_EDIT = (
    f"```python\n{_CODE}```\n\nThe same function, with `orders` renamed to `sales`:\n\n"
    "```python\ndef summarise(sales,"
)
_EXPLAIN = "Question: How does a bicycle stay upright while it moves?\n\nAnswer:"
_GREEDY = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
_SAMPLED = SamplingParams(temperature=1, seed=0, max_tokens=128, ignore_eos=True)


def _compare(
    what: str, pair: tuple[LLM, LLM], prompt: str, params: SamplingParams, rounds: int, least: float
) -> Check:
    """Whole requests are timed. The first round is dropped, and leaves the prompt cached."""
    before, ratios, same = pair[1].stats(), [], True
    for _ in range(rounds + 1):
        seconds, replies = [], []
        for llm in pair:
            start = time.perf_counter()
            replies.append(llm.generate(prompt, params)[0].outputs[0].token_ids)
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
        same &= replies[0] == replies[1]
    after, ratio = pair[1].stats(), median(ratios[1:])
    proposed = (after.draft_tokens - before.draft_tokens) // (rounds + 1)
    accepted = (after.accepted_tokens - before.accepted_tokens) // (rounds + 1)
    return Check(
        what,
        f"{ratio:.2f}x the speed; {accepted} of {proposed} guesses kept",
        "the same tokens" + (f", at least {least}x" if least else ""),
        same and ratio >= least,
        {"ratios": ratios[1:], "proposed": proposed, "accepted": accepted},
    )


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    settings = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**27} | settings
    unset: dict[str, Any] = {"speculative_config": None}
    with LLM(**settings) as plain, LLM(**settings | unset) as default:
        for what, prompt, params, least in (
            ("editing code", _EDIT, _GREEDY, 3),
            ("prose", _EXPLAIN, _GREEDY, 0.98),
            ("sampled prose", _EXPLAIN, _SAMPLED, 0.98),
        ):
            pair = plain, default
            yield _compare(f"N-gram lookup, {what}", pair, prompt, params, args.rounds, least)
    if args.model != options.MODEL:
        return
    settings["model"] = options.LARGER_MODEL
    drafted: dict[str, Any] = {"speculative_config": {"model": args.model}}
    with LLM(**settings) as plain, LLM(**settings | drafted) as fast:
        for text, prompt in ("copying and editing code", _EDIT), ("prose", _EXPLAIN):
            what = f"As the draft model of SmolLM2-360M, {text}"
            yield _compare(what, (plain, fast), prompt, _GREEDY, 1, 0)


if __name__ == "__main__":
    run_checks("speculation", __doc__, measure, rounds=3, widths="bf16")

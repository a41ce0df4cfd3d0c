"""The ops that turn logits into tokens. They run after a step, on its live rows."""

import torch
from torch import Tensor

from engine.plugin.arrays import as_tensor


class SamplingOps:
    """References in torch. Logits are float32 [rows, vocabulary].

    Logits and tokens may be `DeviceArray`s, if the plugin's replays or sampling ops return those.
    The references copy them to the host. The ops that return logits may overwrite the ones given.
    """

    def edit_logits(self, logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
        """Apply a `LogitEdits`."""
        logits = as_tensor(logits)
        where = index[:, 0].long(), index[:, 1].long()
        old, penalty, bias = logits[where], values[:, 0], values[:, 1]
        return logits.index_put(where, torch.where(old > 0, old / penalty, old * penalty) + bias)

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Tensor:
        """Apply a `TokenMasks`: what it does not allow becomes minus infinity."""
        logits = as_tensor(logits)
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        allowed = ((bits[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
        masked = logits[rows.long()].masked_fill(allowed == 0, -torch.inf)
        return logits.index_put((rows.long(),), masked)

    def edit_logits_from(self, logits: Tensor, lists: Tensor, rows: Tensor, total: int) -> Tensor:
        """`edit_logits`, with edits that are on the device already.

        `lists` is int32 [lists, entries, 3]: a token, and the bits of its float32 penalty and bias.
        `rows` is `KeptEdits.rows`, whose counts add up to `total`.
        """
        edits, ends = torch.arange(total, device=rows.device), rows[:, 2].cumsum(0)
        owners = torch.searchsorted(ends, edits, right=True)
        row, chosen, count = rows[owners].unbind(1)
        entries = lists[chosen.long(), edits - ends[owners] + count]
        index = torch.stack([row, entries[:, 0]], dim=1)
        return self.edit_logits(logits, index, entries[:, 1:].contiguous().view(torch.float32))

    def feed_tokens(self, ids: Tensor, sampled: Tensor) -> Tensor:
        """Replace each -1 - i in `ids` by `sampled[i]`, or by 0 if that is negative. With this, an
        asynchronous device starts a step before the host has seen the tokens of the last.

        Change `ids` and return it. Or return a `DeviceArray`, which then stands in
        `Step.inputs["token_ids"]` for the next replay.
        """
        tokens = as_tensor(sampled).index_select(0, (-1 - ids).clamp(min=0))
        return ids.copy_(torch.where(ids < 0, tokens.clamp(min=0), ids))

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        """Draw a token for each row: int32 [rows]. `settings` is `StepPlan.sampling`.

        A token's weight is exp((logit - largest) / temperature). Top-k keeps the weights no lower
        than the k-th. Of those, top-p keeps a token if the ones strictly above it hold less than p
        of their total, and min-p keeps the weights of at least p. The draw is the first token, in
        order of id, at which the running sum of kept weights passes `uniform` times their total.
        Greedy takes the lowest id among equals. A row whose largest logit is not finite, or that
        holds a NaN, gives -1.
        """
        logits = as_tensor(logits)
        largest, tokens = logits.amax(dim=1), logits.argmax(dim=1)
        if settings is not None:
            drawn = _draw(logits - largest[:, None], *settings[:, :, None].unbind(1))
            tokens = torch.where(settings[:, 0] > 0, drawn, tokens)
        return torch.where(largest.isfinite(), tokens, -1).int()

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logprobs of `tokens`, [rows]; then the `top` likeliest ids (int32) and their
        logprobs, [rows, top], likeliest first."""
        everything = as_tensor(logits).log_softmax(dim=1)
        values, ids = everything.topk(top, dim=1)
        chosen = everything.gather(1, as_tensor(tokens).long().clamp(min=0)[:, None])
        return chosen[:, 0], ids.int(), values


def _draw(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
) -> Tensor:
    vocabulary = logits.shape[1]
    weights = (logits / temperature).exp()
    ranked = weights.sort(dim=1, descending=True).values
    k = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()
    floor_k = ranked.gather(1, k - 1)
    ranked = ranked * (ranked >= floor_k)
    mass = ranked.cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True).clamp(max=vocabulary - 1)
    floor_p = torch.where(top_p < 1, ranked.gather(1, last), 0)
    kept = weights * (weights >= floor_k.maximum(floor_p).maximum(min_p))
    running = kept.cumsum(dim=1)
    # A parallel running sum may wobble, so only a kept token is allowed to be the one that passes.
    passed = (running > uniform * running[:, -1:]) & (kept > 0)
    return torch.where(passed.any(dim=1), passed.int().argmax(dim=1), kept.argmax(dim=1))

"""Arguments for the ops that change logits."""

import torch


def logit_changes(rows, vocabulary):
    """By the op's name, all that follows the logits. Row 0 is left alone."""
    generator, entries = torch.Generator().manual_seed(0), min(vocabulary // 2, 2000)
    tokens = torch.stack([torch.randperm(vocabulary, generator=generator) for _ in range(rows)])
    tokens = tokens[:, :entries, None].int()
    values = torch.rand(rows, entries, 2, generator=generator) * 2 + torch.tensor([0.5, -1])
    values[:, 0, 1] = -torch.inf
    chosen = torch.arange(rows - 1, 0, -1, dtype=torch.int32)
    counts = (entries // chosen).int()
    owners = chosen.repeat_interleave(entries)[:, None]
    words = torch.randint(-(2**31), 2**31, (rows - 1, -(-vocabulary // 32)), generator=generator)
    return {
        "edit_logits": (
            torch.cat([owners, tokens[1:].flatten(0, 1)], 1),
            values[1:].flatten(0, 1),
        ),
        "mask_logits": (chosen, words.int()),
        "edit_logits_from": (
            torch.cat([tokens, values.view(torch.int32)], 2),
            torch.stack([chosen, rows - 1 - chosen, counts], 1),
            int(counts.sum()),
        ),
    }

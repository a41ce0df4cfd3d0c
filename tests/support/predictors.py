"""Tiny checkpoints with a layer for multi-token prediction, and what transformers makes of it."""

import json
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import TINY_FAMILIES, load_eagerly, save_tiny

NARROW = {3: 9.0, 4: 9.0}
LAYERS = 3
QWEN_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


class Checkpoint:
    """transformers saves one layer too many, which then becomes the predictor."""

    def __init__(self, family, folder):
        from transformers.modeling_layers import MtpLayer

        kinds = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
        config = {"layer_types": kinds} if "layer_types" in TINY_FAMILIES[family] else {}
        self.folder = save_tiny(family, folder, num_hidden_layers=LAYERS + 1, **config)
        self.model = load_eagerly(folder)
        norm = self.model.model.norm
        torch.manual_seed(1)
        self.own = MtpLayer(self.model.config, lambda *_: torch.nn.Identity(), type(norm), 0)
        self.own.requires_grad_(False)
        for weight in self.own.parameters():
            weight += 0.1 * torch.randn_like(weight)

        last, tensors = f"model.layers.{LAYERS}.", load_file(folder / "model.safetensors")
        for name, weight in self.own.state_dict().items():
            name = name.replace("post_norm", "shared_head.norm").removesuffix(".weight")
            tensors[f"mtp.{QWEN_NAMES[name]}.weight" if config else f"{last}{name}.weight"] = weight
        if config:
            tensors = {
                name.replace("language_model.", "").replace(last, "mtp.layers.0."): tensor
                for name, tensor in tensors.items()
            }
        self.save(tensors)
        values = json.loads((folder / "config.json").read_text())
        values |= {k: v[:LAYERS] for k, v in values.items() if k.endswith("_types") and v}
        (folder / "config.json").write_text(json.dumps(values | {"num_hidden_layers": LAYERS}))

    def save(self, tensors):
        tensors = deepcopy(tensors)  # They may be views of the file.
        (self.folder / "model.safetensors").unlink()
        save_file(tensors, self.folder / "model.safetensors")

    @torch.no_grad()
    def guesses(self, tokens, count, block_size):
        model, own, tokens, earlier = self.model.model, self.own, list(tokens), []
        edges = slice(block_size - 1, len(tokens) - 1, block_size)  # They read their own tokens.

        def join(_, arguments):
            hidden = model.norm(arguments[0])
            for place, row in enumerate(earlier, -len(earlier)):
                hidden[0, place] = row
            following = tokens[1:]
            following[edges] = tokens[edges]
            words = model.embed_tokens(torch.tensor([following]))
            both = torch.cat([own.enorm(words), own.hnorm(hidden)], dim=-1)
            return own.eh_proj(both), *arguments[1:]

        layer = model.layers[LAYERS]
        with (
            layer.register_forward_pre_hook(join),
            layer.register_forward_hook(lambda _, __, x: earlier.append(own.post_norm(x)[0, -1])),
        ):
            for _ in range(count):
                model(torch.tensor([tokens[:-1]]), use_cache=False)
                logits = self.model.lm_head(earlier[-1])
                logits[list(NARROW)] += torch.tensor(list(NARROW.values()))
                tokens.append(int(logits.argmax()))
        return tokens[-count:]

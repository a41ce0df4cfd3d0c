"""Two layers of real models' widths, with random weights, against transformers in float32.

The tolerance is transformers' own error in the dtype that is served. `--platform cpu` runs the
same tests on narrower layers.
"""

from copy import deepcopy

import numpy as np
import pytest
import torch

from engine import LLM, SamplingParams

transformers = pytest.importorskip("transformers")

VOCAB = 4096
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_ALTERNATING = ["sliding_attention", "full_attention"]


def _attention(heads, kv_heads, size):
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


# gpt-oss and DeepSeek have fewer experts than they really do, to fit a small GPU.
FAMILIES = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, **_attention(32, 8, 128)},
    "qwen3_moe": {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        **_attention(32, 4, 128),
    },
    "gpt_oss": {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": _ALTERNATING,
        **_attention(64, 8, 64),
    },
    "gemma3_text": {
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "sliding_window": 1024,
        "layer_types": _ALTERNATING,
        **_attention(16, 8, 256),
    },
    "deepseek_v3": {
        "hidden_size": 7168,
        "intermediate_size": 2048,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 3,
        "num_experts_per_tok": 4,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "granitemoehybrid": {
        "hidden_size": 2048,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "attention_multiplier": 0.1,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "mamba_chunk_size": 16,  # transformers' memory grows with it.
    },
}
_NARROW = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "head_dim": 16,
}


def save_model(family, folder, device):
    settings = deepcopy(FAMILIES[family])
    if device.type == "cpu":
        settings |= {key: _NARROW[key] for key in _NARROW.keys() & settings}
        settings |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        num_hidden_layers=2,
        max_position_embeddings=131072,
        tie_word_embeddings=False,
        pad_token_id=None,
        bos_token_id=1,
        eos_token_id=2,
        **settings,
    )
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):
                tensor.uniform_(-4, 0)  # Slow decay, so that a state lost long ago still shows.
            elif tensor.dim() < 2:  # Norms start at 1 and biases at 0, which would hide faults.
                tensor += 0.1 * torch.randn_like(tensor)
            else:
                tensor.normal_(std=0.4 if "conv" in name else 1.2 * config.hidden_size**-0.5)
    model.save_pretrained(folder)


def generate(llm, speculates):
    """Each phase's outputs."""
    random = np.random.default_rng(0)

    def prompt(length):
        return random.integers(3, VOCAB, size=length).tolist()

    def run(prompts, **settings):
        usual = {"max_tokens": 24, "seed": 0, "ignore_eos": True, "logprobs": 5}
        params = SamplingParams(**usual | settings)
        return llm.generate([{"prompt_token_ids": each} for each in prompts], params)

    long = prompt(1100)
    phases = {"prefill": run([long, prompt(7), prompt(140)], prompt_logprobs=5, max_tokens=1)}
    phases["batch"] = run([prompt(n) for n in (1, 700, 33, 5, 257, 64, 19)], top_p=0.9)
    run([long], max_tokens=1)
    phases["one sequence"] = run([long + prompt(9)], max_tokens=100)
    assert phases["one sequence"][0].num_cached_tokens, "The prefix cache was not used."
    if speculates:  # With two tokens to choose from, some guesses are right and some wrong.
        bias = {10: 100.0, 11: 100.0}
        phases["speculation"] = run([prompt(200), prompt(30)], max_tokens=80, logit_bias=bias)
        stats = llm.stats()
        assert 0 < stats.accepted_tokens < stats.draft_tokens
    return phases


def reported(output):
    """The positions, the tokens and the logprobs that a request was given."""
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    rows = [(at, row) for at, row in enumerate(prompt[1:] + output.outputs[0].logprobs) if row]
    best = [sorted(row, key=lambda token, row=row: -row[token].logprob)[:5] for _, row in rows]
    values = [[row[t].logprob for t in tokens] for (_, row), tokens in zip(rows, best, strict=True)]
    return np.array([[at] for at, _ in rows]), np.array(best), np.array(values)


def transformers_logprobs(folder, dtype, device, phases):
    """Of the same tokens, by phase. Its faster attentions leave out soft caps and sinks."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **plain)
    model.to(device)

    def score(output):
        tokens = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids])
        with torch.no_grad():
            logits = model(tokens.to(device), use_cache=False).logits[0]
        positions, best, _ = reported(output)
        return logits.float().log_softmax(-1).cpu().numpy()[positions, best]

    return {name: np.concatenate([*map(score, outputs)]) for name, outputs in phases.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_are_as_near_to_float32_as_transformers_own(family, platform, tmp_path):
    device = torch.device("cpu") if platform == "cpu" else torch.accelerator.current_accelerator()
    save_model(family, tmp_path, device)
    speculates = family != "granitemoehybrid"  # Recurrent state cannot be taken back.
    lookup = {"method": "ngram", "num_speculative_tokens": 3, "disable_by_batch_size": 2}
    with LLM(
        str(tmp_path),
        platform=platform,
        skip_tokenizer_init=True,
        max_model_len=2048,
        max_num_seqs=8,
        max_num_batched_tokens=384,
        kv_cache_memory_bytes=256 << 20,
        speculative_config=lookup if speculates else None,
        **{"cpu_threads": 1} if platform == "cpu" else {},  # More only wait for each other.
    ) as llm:
        phases = generate(llm, speculates)

    exact = transformers_logprobs(tmp_path, torch.float32, device, phases)
    rounded = transformers_logprobs(tmp_path, torch.bfloat16, device, phases)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()  # pytest keeps its folders, and these are gigabytes.
    # Errors are by position. The worst are where rounding has chosen another expert.
    theirs = {name: np.abs(rounded[name] - exact[name]).mean(axis=1) for name in phases}
    worst = max(errors.max() for errors in theirs.values())
    for name, outputs in phases.items():
        found = np.concatenate([reported(output)[2] for output in outputs])
        ours = np.abs(found - exact[name]).mean(axis=1)
        typical = np.median(theirs[name])
        about = (
            f"{family}, {name}: median {np.median(ours):.4f} against {typical:.4f}; "
            f"worst {ours.max():.4f}, in row {ours.argmax()}, against {worst:.4f}"
        )
        print(about)
        assert np.median(ours) <= 1.5 * typical, about
        assert ours.max() <= 3 * worst, about

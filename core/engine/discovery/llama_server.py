"""What becomes of llama-server's flags. Each key is a flag's spellings, and N if it has a value."""

SPELLINGS = {
    "-m N": "--model",
    "-c --ctx-size N": "--max-model-len",
    "-np --parallel N": "--max-num-seqs",
    "-t --threads N": "--cpu-threads",
    "-a --alias N": "--served-model-name",
    "-s N": "--seed",
    "--chat-template-file N": "--chat-template",
    "--chat-template-kwargs N": "--default-chat-template-kwargs",
    "--embedding --embeddings --rerank --reranking": "--runner=pooling",
}
"""Other names of our flags."""

SAMPLING = {
    "--temp --temperature N": "temperature",
    "--top-k N": "top_k",
    "--top-p N": "top_p",
    "--min-p N": "min_p",
    "--repeat-penalty N": "repetition_penalty",
    "-n --predict --n-predict N": "max_new_tokens",
}
"""Keys of --override-generation-config."""

REPOSITORY = "-hf -hfr --hf-repo N"
FILE = "-hff --hf-file N"
GPU_LAYERS = "-ngl --gpu-layers --n-gpu-layers N"
ONE_CACHE = "-kvu --kv-unified"
USUAL_QUANTIZATION = "Q4_K_M"

NEEDLESS = {
    "--jinja": "The model's chat template is always used.",
    GPU_LAYERS: "The whole model goes on the selected platform's device.",
    "-fa --flash-attn N": "The attention backend is chosen at start-up.",
    "-b --batch-size -ub --ubatch-size N": "--max-num-batched-tokens sets the size of a step.",
    "-tb --threads-batch N": "Prompts and replies use the same threads.",
    "-cb --cont-batching": "Requests are always batched.",
    "--cache-reuse N": "A prompt's start is always reused, and no later part is.",
    ONE_CACHE: "Requests always share one KV cache.",
    "--metrics": "/metrics is always served.",
    "--mlock --mmap --no-mmap": "The platform chooses how weights are held in memory.",
    "--no-webui --no-ui": "The chat page is always served.",
}
"""Flags that are accepted with a note, and why they change nothing."""

INSTEAD = {
    "--no-jinja": "Leave it out: the model's chat template is always used.",
    "-ctk --cache-type-k -ctv --cache-type-v N": "Use --kv-cache-dtype fp8, or leave it out.",
    "-mm --mmproj N": "For images, serve the model's safetensors weights.",
    "-md --model-draft N": "Put it in --speculative-config.",
    "--lora N": "Use --lora-modules NAME=PATH, with a PEFT adapter.",
    "--reasoning-format N": "Leave it out: reasoning is split off unless --reasoning-parser is "
    "none.",
}
"""What to do about a flag that is refused."""

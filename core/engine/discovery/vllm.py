"""What becomes of the flags, keys and arguments that vLLM has and we do not."""

SPELLINGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "--disable-log-requests": "--no-enable-log-requests",
    "--random-input-len": "--input-len",
    "--random-output-len": "--output-len",
    "--result-filename": "--output-json",
}
"""Other names of our flags."""

NEEDLESS = {
    "trust_remote_code": "Code that comes with a model is never run.",
    "enable_auto_tool_choice": "Tool calls are always on.",
    "enable_chunked_prefill": "Long prompts are always prefilled in chunks.",
    "enable_lora": "Adapters are loaded if --lora-modules names any, and not otherwise.",
    "enable_reasoning": "Only --reasoning-parser decides whether reasoning is split off.",
    "enable_prompt_tokens_details": "Usage always counts the cached tokens.",
    "async_scheduling": "Steps overlap wherever the device allows it.",
    "disable_log_stats": "Statistics go to /metrics, and not to the log.",
    "disable_uvicorn_access_log": "--no-enable-log-requests turns off the only log of requests.",
    "disable_custom_all_reduce": "The platform chooses how workers communicate.",
}
"""Switches that are accepted with a note, and why they change nothing."""

_ADVICE = {
    "no_enable_chunked_prefill": "Prompts are always prefilled in chunks, of up to "
    "--max-num-batched-tokens.",
    "no_enable_auto_tool_choice": "Tool calls are always on, but a request may set `tool_choice` "
    'to "none".',
    "no_async_scheduling": "Leave it out: steps overlap wherever the device allows it.",
    "url model_name": "`engine chat` and `engine complete` load MODEL themselves. A running "
    "server has a chat page at its root.",
    "tokenizer tokenizer_mode tokenizer_revision": "The model's own tokenizer.json is used. For "
    "another, copy it into the model's folder.",
    "download_dir": "Set HF_HUB_CACHE.",
    "hf_token": "Set HF_TOKEN.",
    "device": "Use --platform.",
    "task convert": "Leave it out: the model's files say whether it generates or pools.",
    "hf_overrides rope_scaling rope_theta": "Edit config.json in a copy of the model's folder.",
    "max_logprobs": "Leave it out: a request may ask for 20 over HTTP, and for any number in "
    "Python.",
    "max_seq_len_to_capture": "Leave it out: --graph-mode decides what is captured.",
    "chat_template_content_format": "Leave it out: the template shows which form it takes.",
    "max_loras max_lora_rank max_cpu_loras": "Leave it out: every adapter in --lora-modules is "
    "loaded, at its own rank.",
    "guided_decoding_backend structured_outputs_config": "Leave it out: structured output is "
    "always on.",
    "compilation_config": "Use --compile, --compile-sizes and --graph-mode.",
    "speculative_model num_speculative_tokens": "Put it in --speculative-config.",
    "cpu_offload_gb": "Weights stay on the device. Try --quantization.",
    "kv_offloading_size": "Use --swap-space.",
    "num_gpu_blocks_override": "Use --kv-cache-memory-bytes.",
    "allowed_local_media_path": "Local files are never read. Send the image as a data URL.",
    "ssl_keyfile ssl_certfile ssl_ca_certs root_path": "Put a reverse proxy in "
    "front of the server.",
    "disable_log_requests uvicorn_log_level": "`engine serve` has --no-enable-log-requests.",
    "backend": "Leave it out. `engine bench serve` has --base-url and --endpoint.",
    "save_result result_dir": "Use --output-json FILE.",
    "random_prefix_len": "Use --prefix-len, and leave out --dataset-name.",
    "request_rate=inf": "Leave it out to send all requests at once.",
    "max_model_len=auto max_model_len=-1": "Leave it out for the model's own context.",
    "load_format=safetensors load_format=gguf": "Leave it out: the model's files say how.",
    "kv_cache_dtype=fp8_e4m3": "That is fp8 here.",
    "quantization=bitsandbytes": "Use int8 or int4.",
    "quantization=awq quantization=awq_marlin quantization=gptq quantization=gptq_marlin "
    "quantization=compressed-tensors quantization=gguf quantization=fp8": "Leave it out for a "
    "model that is quantised already: its files say how.",
}
INSTEAD = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
"""What to do about a setting that is refused, by its name or by `name=value`."""

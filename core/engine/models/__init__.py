"""Models: from files on disk to a function of a step's buffers, written in ops.

1. `checkpoints` finds the files, and `Checkpoint.spec` reads config.json into a `spec.ModelSpec`:
   through `decoder_families` as a rule, or else `vision`, `pooling` or `transformers_tier`.
2. `ModelSpec.build` puts `blocks` together. That only lists weights and caches in `parts.Parts`,
   cut to one worker's `shard.Shard`. `lora_adapters` may add to them.
3. `weights.loading` reads and packs what is listed.
4. `step.decoder.Decoder` runs a step.
"""

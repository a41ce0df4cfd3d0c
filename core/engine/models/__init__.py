"""Models: from files on disk to a function of a step's buffers, written in ops.

Each layer imports only those below it.

- `hub` finds a model by name, and `lora` adds adapters to one.
- `registry` picks the code for a checkpoint: one of the `families`, or the `transformers_tier`.
- `families` read a config into a `decoder` of `layers`.
- `builder` lists the weights and the state that those need, cut to one worker's shard, and
  `weights` loads and packs what is listed.
- `checkpoint` reads the files, and `formats` decodes quantised tensors.
"""

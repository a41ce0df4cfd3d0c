"""From a transformers module to calls of `Ops`, which any device can record.

`capture` runs the module once and lists what it computes in a `graph`, by the `rules` for torch's
ops. `lowering` works back from the logits, and writes the `program` that gives them.
"""

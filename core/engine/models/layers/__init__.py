"""The pieces that decoders are made of. Each describes itself without torch, and runs in ops."""

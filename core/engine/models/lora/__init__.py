"""LoRA adapters: reading them, and putting them beside a model's matrices."""

"""Finding a model's files, and reading its config, its tokenizer and its tensors."""

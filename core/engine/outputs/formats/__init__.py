"""Finding out how a model writes its reasoning, content and calls."""

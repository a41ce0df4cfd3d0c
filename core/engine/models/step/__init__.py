"""What runs in a step: the loops over a model's layers, and what their blocks are given."""

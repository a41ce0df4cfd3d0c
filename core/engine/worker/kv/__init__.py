"""The KV cache: its block tables, its pages, its size, and its tier on the host."""

"""The KV cache: its block tables, its pages, its size, and its tiers on the host and on disk."""

"""Image encoders. Each takes an image's patches, and gives a decoder's embeddings for it."""

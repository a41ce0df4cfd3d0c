"""The formats that quantised weights are stored in, and decoding them."""

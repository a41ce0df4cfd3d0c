"""Choosing a backend for each kind of attention layer: by refusals, a trial and timings."""

"""Layers whose weights are quantised, and `quantize`, which makes them."""

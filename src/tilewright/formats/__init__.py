"""Formats of quantised arrays: their codes, scales and packing, and the arrays that hold them."""

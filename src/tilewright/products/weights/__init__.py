"""`Quantized`, and what is done to one outside a product: prepacking, dequantising, saving and loading."""

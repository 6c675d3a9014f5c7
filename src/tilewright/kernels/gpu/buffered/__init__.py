"""The pipeline of the tiled family on chips whose loads check their own bounds: AMD's CDNA, from gfx90a on."""

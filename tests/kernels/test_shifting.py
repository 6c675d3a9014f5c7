"""Lines of an odd pitch, which are loaded in aligned pieces. Whatever else those hold must not reach a sum."""

import numpy as np
import pytest

from support import LAYOUTS, TORCH_GPU, f16, f32, on, poisoned, small_integers, widened


def among_nan(shape, order, start, gap):
    """A batch that begins `start` elements into its memory, with a `gap` after each line."""
    lines = shape if order == "N" else shape[::-1]
    memory = np.full(start + 3 * lines[0] * (lines[1] + gap), np.nan, f16)
    batch = memory[start:].reshape(3, lines[0], -1)[..., : lines[1]]
    batch[...] = small_integers(batch.shape, f16)
    return batch if order == "N" else batch.mT


@on("sim:sm_80", TORCH_GPU)
@pytest.mark.parametrize(
    ("layout", "width", "start", "gap"), [*zip(LAYOUTS, (64, 128, 64, 128), (0, 3, 5, 0), (0, 2, 4, 0), strict=True)]
)
def test_each_line_gives_its_own_values_alone(backend, layout, width, start, gap):
    a, b = among_nan((67, 131), layout[0], start, gap), among_nan((131, 75), layout[1], start, gap)
    a[1, 40] = np.nan
    out = backend.matmul(a, b, out=poisoned((3, 67, 75), f32), instance=f"tiled_64x{width}x128B_w2x2x1_shifting")
    np.testing.assert_array_equal(out, widened(a) @ widened(b))

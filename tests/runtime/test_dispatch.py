"""The ways that a warm call takes."""

import tilewright as tw

from support import assert_product, f32, normal, poisoned


def test_repeated_calls_on_numpy_arrays_keep_their_meaning():
    """From its third time, a call without options takes a shortcut."""
    for turn in range(4):
        a, b, out = normal((5, 5), f32, turn), normal((5, 5), f32, 9 + turn), poisoned((5, 5), f32)
        assert_product(tw.matmul(a, b), a, b)
        assert tw.matmul(a, b, out=out) is out
        assert_product(out, a, b)
        assert_product(tw.matmul(a, b, alpha=2), a, b, alpha=2)
        assert type(tw.matmul(a[0], b[0])) is f32
        assert_product(tw.matmul(over := a.copy(), b, out=over), a, b)

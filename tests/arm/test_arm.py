"""Arm's kernels as machine code, on a processor without the optional instructions and on one with them."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.targets.host.chips import CPUS

from arm.qemu import Qemu
from support import assert_product, bf16, c64, f16, f32, f64, factors, i8, normal, poisoned, widened


@pytest.mark.parametrize(
    ("instance", "dtype", "layout", "sizes", "batch"),
    [
        ("packed_8x3v", f32, "NT", (29, 50, 530), ()),
        ("packed_6x2v", f16, "TN", (29, 50, 37), ()),
        ("streamed_3x2v", bf16, "NN", (5, 75, 37), ()),
        ("dots_2x2", c64, "NT", (3, 11, 75), ()),
        ("unpacked", f64, "TN", (29, 13, 9), (2,)),
        ("tiny", f32, "NN", (5, 7, 3), (20,)),
    ],
)
def test_each_family_on_plain_neon(instance, dtype, layout, sizes, batch):
    (a, b), bias = factors(*sizes, dtype, layout, batch), normal(sizes[1:2], dtype)
    options = {"bias": bias, "alpha": 0.5, "activation": None if dtype is c64 else "gelu"}
    out = poisoned((*batch, *sizes[:2]), dtype)
    tw.matmul(a, b, out=out, instance=instance, target=Qemu(CPUS["neon"], "cortex-a72"), **options)
    assert_product(out, a, b, **options)


def test_sdot_is_exact():
    a, b = factors(5, 9, 301, i8, "NT")
    out = tw.matmul(a, b, instance="dots_2x2", target=Qemu(CPUS["neon_mmla"], "max"))
    np.testing.assert_array_equal(out, widened(a) @ widened(b))

"""The CPU's kernels for int8, bf16 and complex numbers.

Each dot-product instruction runs where the processor has it, and everywhere through a stand-in of plain arithmetic.
"""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays import dtypes
from tilewright.planning import tuning
from tilewright.targets.host import target as host
from tilewright.targets.host.chips import CPUS
from tilewright.targets.host.dot_products import DotInstruction

from support import assert_product, bf16, f32, factors, normal, plan_for, poisoned

i8, i32 = np.int8, np.int32


def flushed(x):
    return x.k.select(abs(x) < 2.0**-126, (x.bitcast(dtypes.u32) & 1 << 31).bitcast(dtypes.f32), x)


def field(words, place, dtype, signed):
    """One of the values in each word, widened."""
    top = words >> place * dtype.bits << 32 - dtype.bits
    if dtype.is_float:
        return flushed(top.bitcast(dtypes.f32))
    return ((top.bitcast(dtypes.i32) if signed else top) >> 32 - dtype.bits).to(dtypes.i32)


class StandIn(DotInstruction):
    """The instruction's effect: the last pair is added first, and subnormals count as zero going in and coming out."""

    def multiply_add(self, left, right, sums):
        for place in reversed(range(32 // self.operand.bits)):
            a, b = field(left, place, self.operand, not self.unsigned_left), field(right, place, self.operand, True)
            sums = flushed(sums.k.fma(a, b, flushed(sums))) if sums.dtype.is_float else sums.k.fma(a, b, sums)
        return sums


@pytest.fixture
def target(request, monkeypatch):
    dots = tuple(StandIn(**vars(dot)) for dot in CPUS["avx512_bf16"].dots)
    monkeypatch.setitem(CPUS, "stand_in", replace(host.runnable_chips()[0], name="stand_in", dots=dots))
    if not host.can_run(CPUS[request.param]):
        pytest.skip(f"this processor lacks {request.param}")
    return f"cpu:{request.param}"


def on_chips(*names):
    return pytest.mark.parametrize("target", names, indirect=True)


BF16_DOTS = on_chips("stand_in", "avx512_bf16")


def any_bytes(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-128, 128, shape, dtype)


def best_of(family, a, b, **options):
    return next(each for each in tw.instances(a, b, **options) if each.name.startswith(family))


@on_chips("stand_in", "avx512_vnni", "avx2_vnni", "avx512")
@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_int8_is_exact_whatever_part_of_its_last_word_k_fills(target, layout):
    for k, split_k in ((260, 1), (321, 1), (2 * 2048 + 3, 1), (258, 9)):
        a, b = factors(24, 380, k + 3, i8, layout, fill=any_bytes)
        out = np.full((23, 379), 0x5A5A_5A5A, i32)
        a, b = a[:23, :k], b[:k, :379]
        tw.matmul(a, b, out=out, target=target, instance="packed_3x2v", split_k=split_k)
        np.testing.assert_array_equal(out, a.astype(np.int64) @ b.astype(np.int64))


@on_chips("stand_in", "avx512_vnni", "avx2_vnni", "avx512")
@pytest.mark.parametrize("instance", ["packed_3x2v", "dots_2x2"])
def test_int8_sums_wrap_and_never_saturate(target, instance):
    a, b = factors(4, 5, 140_001, i8, "NT", fill=any_bytes)
    a[0], a[1], b[:, 0], b[:, 1] = -128, 127, -128, 127
    out = tw.matmul(a, b, out=np.full((4, 5), 0x5A5A_5A5A, i32), target=target, instance=instance)
    exact = a.astype(np.int64) @ b.astype(np.int64)
    assert exact[0, 0] > 2**31 > -(2**31) > exact[0, 1]
    np.testing.assert_array_equal(out, exact.astype(i32))


@BF16_DOTS
@pytest.mark.parametrize(("instance", "layout"), [("packed_3x2v", "NT"), ("packed_3x2v", "TN"), ("dots_2x2", "NT")])
def test_bf16_pairs_take_nothing_from_beyond_an_odd_k(target, instance, layout):
    for k, split_k in ((130, 1), (2 * 1024 + 3, 1), (257, 9)):
        a, b = factors(23, 300, k + 1, bf16, layout)
        a[:, k] = b[k] = np.nan
        a, b, out = a[:, :k], b[:k], poisoned((23, 300), f32)
        tw.matmul(a, b, out=out, target=target, instance=instance, split_k=split_k)
        assert_product(out, a, b)


EACH_PACKER = pytest.mark.parametrize(
    ("instance", "layout"), [("packed_3x2v", "NT"), ("packed_3x2v", "TN"), ("dots_2x2", "NT")]
)


@BF16_DOTS
@EACH_PACKER
@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ([2.0**-130] * 32, [2.0**120] * 32, 2.0**-5),
        ([2.0**120], [-(2.0**-133)], -(2.0**-13)),
        ([2.0**-70], [2.0**-70], 2.0**-140),
        ([129 * 2.0**-64, 130 * 2.0**-64], [129 * 2.0**-63, -128 * 2.0**-63], 2.0**-127),
        ([np.inf], [2.0**-130], np.inf),
    ],
    ids=["a", "b", "a product", "a sum of normal products", "under Inf"],
)
def test_bf16_dot_products_keep_subnormals(target, instance, layout, left, right, expected):
    for place in (0, 70, 131 - len(left)):
        a, b = factors(8, 40, 131, bf16, layout)
        a[7], b[:, 37] = 0, 0
        a[7, place : place + len(left)], b[place : place + len(left), 37] = left, right
        assert tw.matmul(a, b, out=poisoned((8, 40), f32), target=target, instance=instance)[7, 37] == expected


@BF16_DOTS
@EACH_PACKER
def test_a_subnormal_changes_no_bit_of_other_rows(target, instance, layout):
    a, b = factors(23, 300, 1501, bf16, layout)
    usual = tw.matmul(a, b, out=poisoned((23, 300), f32), target=target, instance=instance)
    a[0] = 2.0**-130
    beside = tw.matmul(a, b, out=poisoned((23, 300), f32), target=target, instance=instance)
    assert beside[0].all()
    assert beside[1:].tobytes() == usual[1:].tobytes()


@BF16_DOTS
def test_a_byte_float_times_a_bf16_keeps_a_subnormal_product(target):
    a, b = np.full((8, 131), 2.0**-16, ml_dtypes.float8_e5m2), np.full((40, 131), 2.0**-120, bf16).T
    assert (tw.matmul(a, b, out=poisoned((8, 40), f32), target=target, instance="dots_2x2") == 131 * 2.0**-136).all()


@BF16_DOTS
def test_batch_invariance_holds_on_dot_products(target):
    a, b = factors(40, 70, 1501, bf16, "NT")
    options = {"batch_invariant": True, "out_dtype": f32, "target": target}
    together, alone = (
        tw.matmul(a, b, instance="packed_3x2v", **options),
        tw.matmul(a[7:8], b, instance="packed_8x1v", **options),
    )
    assert_product(together, a, b)
    assert together[7].tobytes() == alone.tobytes()


@BF16_DOTS
def test_fp8_and_rounded_f32_go_through_bf16(target):
    a, b = factors(13, 70, 131, f32, "NT")
    options = {"target": target, "instance": "dots_2x2"}
    assert_product(tw.matmul(a, b, out=poisoned((13, 70), f32), math="bf16", **options), a.astype(bf16), b.astype(bf16))
    a, b = a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2)
    assert_product(tw.matmul(a, b, out=poisoned((13, 70), f32), **options), a, b)


@BF16_DOTS
@pytest.mark.parametrize("scale", [0.37, 2.0**-130])
def test_quantised_weights_are_rounded_once_to_bf16_and_keep_subnormals(target, scale):
    x, codes = normal((7, 1070), bf16), np.random.default_rng(0).integers(0, 16, (37, 1070), np.uint8)
    scales = np.full((37, 9), scale, bf16)
    q = tw.Quantized(codes[:, ::2] | codes[:, 1::2] << 4, scales, (1, 128), dtype="i4")
    values = (codes.view(ml_dtypes.int4).astype(f32) * f32(scales[0, 0])).astype(bf16)
    x = x if scale > 0.1 else x * bf16(2.0**100)
    assert_product(tw.matmul(x, q.T, out=poisoned((7, 37), f32), target=target, instance="packed_3x2v"), x, values.T)


@on_chips("avx512_bf16")
def test_the_stand_in_gives_the_processors_bits(target):
    (a, b), options = factors(13, 70, 1501, bf16, "NT"), {"out_dtype": f32, "instance": "packed_3x2v"}
    real, played = (tw.matmul(a, b, target=each, **options) for each in (target, "cpu:stand_in"))
    assert real.tobytes() == played.tobytes()


def complex_normal(shape, dtype, seed):
    return (normal(shape, np.float64, seed) + 1j * normal(shape, np.float64, seed + 10)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "family", "layout", "batch", "sizes"),
    [
        (np.complex64, "packed", "NT", (), (23, 300, 601)),
        (np.complex128, "packed", "TN", (), (23, 300, 301)),
        (np.complex64, "streamed", "TN", (), (7, 301, 75)),
        (np.complex128, "dots", "NT", (), (7, 45, 1201)),
        (np.complex64, "tiny", "NN", (20,), (5, 11, 3)),
    ],
)
def test_complex_products_in_each_family(dtype, family, layout, batch, sizes):
    a, b = factors(*sizes, dtype, layout, batch, complex_normal)
    out = tw.matmul(a, b, out=poisoned((*batch, *sizes[:2]), dtype), instance=best_of(family, a, b))
    error = abs(out - a.astype(np.clongdouble) @ b.astype(np.clongdouble))
    assert (error <= 8 * np.finfo(dtype).eps * (abs(a) @ abs(b))).all()


def innermost_loop(plan, instruction):
    """The run of instructions without a label that has the most of `instruction`."""
    return max(re.split(r"^\.LBB.*$", plan.assembly(), flags=re.MULTILINE), key=lambda run: run.count(instruction))


@pytest.mark.parametrize(
    ("chip", "dtype", "m", "instruction"),
    [
        ("avx512_bf16", "bf16", 900, "vdpbf16ps"),
        ("avx512_bf16", "bf16", 4, "vdpbf16ps"),
        ("avx512_vnni", "i8", 900, "vpdpbusd"),
        ("avx2_vnni", "i8", 900, "{vex}\tvpdpbusd"),
        ("avx2", "i8", 900, "vpmaddwd"),
        ("avx2", "c64", 900, "vfmadd231ps"),
    ],
)
def test_microkernels_use_the_chips_instruction_and_do_not_spill(chip, dtype, m, instruction):
    loop = innermost_loop(plan_for(chip, m, 900, 900, dtype, "NT"), instruction)
    assert loop.count(instruction) >= CPUS[chip].registers // 2
    assert not re.search(r"\(%rsp\).*%[yz]mm|%[yz]mm.*\(%rsp\)", loop)


@pytest.mark.parametrize(
    ("features", "chips"),
    [
        ((), ["avx512", "avx2", "sse2"]),
        (("avx512vnni",), ["avx512_vnni", "avx2", "sse2"]),
        (("avx512vnni", "avx512bf16", "avxvnni"), ["avx512_bf16", "avx2_vnni", "sse2"]),
        (("avx512vnni", "avx512bf16", "avxvnni", "amx-bf16"), ["avx512_vnni", "avx2_vnni", "sse2"]),
    ],
    ids=["Skylake", "Ice Lake", "Zen 5", "Sapphire Rapids"],
)
def test_a_processor_gets_only_instructions_that_it_has_and_gains_from(features, chips, monkeypatch):
    monkeypatch.setattr(host, "HOST_TRIPLE", CPUS["avx512"].triple)
    monkeypatch.setattr(host, "_features", lambda: dict.fromkeys((*CPUS["avx512"].needs, *features), True))
    assert [chip.name for chip in host.runnable_chips()] == chips
    if "avx512bf16" not in features:
        with pytest.raises(ValueError, match="this processor lacks avx512_bf16"):
            host.HostTarget.native("avx512_bf16")


@pytest.mark.parametrize(("is_allowed", "best"), [(True, "amx"), (False, "avx512_vnni")])
def test_amx_is_taken_where_the_system_allows_it_and_keeps_the_tuning_file(is_allowed, best, monkeypatch):
    monkeypatch.setattr(host, "HOST_TRIPLE", CPUS["amx"].triple)
    monkeypatch.setattr(host, "_features", lambda: dict.fromkeys(CPUS["amx"].needs, True))
    monkeypatch.setattr(host, "_may_use", lambda chip: is_allowed or not chip.matrix_units)
    assert (target := host.HostTarget.native()).chip.name == best
    assert tuning.path_for(target).name.endswith("-avx512-vnni.json")

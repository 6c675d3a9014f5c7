"""Small kernels, run on the CPU and in the simulator; and the errors that a kernel's author gets."""

import math

import ml_dtypes
import numpy as np
import pytest

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import as_dtype, f16, f32, f64, i32, i64, u32
from tilewright.builder import KernelTypeError, LaneLayout, MatrixInstruction, functions
from tilewright.builder.fragments import across, down
from tilewright.targets import GPUS, running_target
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.launch import KernelSpec
from tilewright.targets.simulator.machine import SimulatedMachine

from support import bf16, launch

CPUS = [f"cpu:{chip.name}" for chip in runnable_chips()]
TARGETS = pytest.mark.parametrize("target", [*CPUS, "sim:gfx942"])


def elementwise(target, function, x, result_type):
    """Work-items take vectors of four in turn."""
    out = np.zeros(len(x), result_type)

    def body(k):
        source, result = k.pointer("x", as_dtype(x.dtype, "x")), as_dtype(out.dtype, "out")
        for first in k.range(k.thread * 4, len(x), k.threads * 4):
            (k.pointer("out", result, writable=True) + first).store(function((source + first).load(4)).to(result))

    launch(target, body, 1024 if target.startswith("sim") else 1, x=x, out=out)
    return out


def assert_same_numbers(got, expected):
    assert np.array_equal(got.astype(np.float64), expected.astype(np.float64), equal_nan=True)
    assert (np.signbit(got) == np.signbit(expected))[expected == expected].all()


@TARGETS
@pytest.mark.parametrize("narrow", [np.float16, bf16])
@np.errstate(all="ignore")
def test_every_16_bit_code_widens_exactly(target, narrow):
    codes = np.arange(1 << 16, dtype=np.uint16).view(narrow)
    assert_same_numbers(elementwise(target, lambda x: x, codes, np.float32), codes.astype(np.float32))


@TARGETS
@pytest.mark.parametrize("narrow", [np.float16, bf16])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_narrowing_rounds_once_and_ties_go_to_even(target, narrow, wide):
    """Around the middle of every pair of neighbours, where rounding an f64 by way of f32 would go wrong."""
    infinity = np.array(np.inf, narrow).view(np.uint16)
    codes = np.arange(infinity + 1, dtype=np.uint16)
    values = codes.view(narrow).astype(np.float64)
    values[-1] = 2.0 ** ml_dtypes.finfo(narrow).maxexp
    middles = ((values[:-1] + values[1:]) / 2).astype(wide)
    x = np.concatenate([np.nextafter(middles, wide(0)), middles, np.nextafter(middles, wide(np.inf))])
    expected = np.concatenate([codes[:-1], codes[:-1] + codes[:-1] % 2, codes[1:]]).view(narrow)
    special = np.array([np.nan, np.inf, -np.inf, -0.0])
    x, expected = (np.concatenate([each, -each, special.astype(each.dtype)]) for each in (x, expected))
    assert_same_numbers(elementwise(target, lambda x: x, x, narrow), expected)


@TARGETS
@pytest.mark.parametrize(("dtype", "reach", "relative"), [(np.float32, 87, 3e-7), (np.float64, 700, 5e-16)])
def test_exp_over_its_whole_range(target, dtype, reach, relative):
    x = np.concatenate([np.linspace(-reach, reach, 4000), [-np.inf, -1e4, 1e4, np.nan]]).astype(dtype)
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.longdouble)).astype(dtype)
    if target.startswith("sim") and dtype is np.float32:  # a GPU's exp2 takes x·log2(e) as it was rounded
        relative += reach * 2.0**-24
    np.testing.assert_allclose(elementwise(target, functions.exp, x, dtype), expected, rtol=relative)


@TARGETS
@pytest.mark.parametrize(("dtype", "reach", "relative"), [(np.float32, 9, 1e-5), (np.float64, 26, 2e-13)])
def test_erfc_keeps_its_relative_accuracy(target, dtype, reach, relative):
    x = np.linspace(-6, reach, 2000).astype(dtype)
    np.testing.assert_allclose(elementwise(target, functions.erfc, x, dtype), list(map(math.erfc, x)), rtol=relative)


@pytest.mark.parametrize(("target", "threads"), [("cpu", 1), ("sim:sm_80", 32), ("sim:gfx942", 64)])
def test_loops_and_branches_that_differ_between_work_items(target, threads):
    def collatz(k):
        for start in k.range(k.thread, 100, k.threads):
            number, steps = k.variable(start.to(i32) + 1), k.variable(k.constant(0, i32))
            with k.loop_while(lambda number=number: number.value != 1):
                now = number.value
                number.value = k.choose(now % 2 == 0, lambda now=now: now >> 1, lambda now=now: 3 * now + 1)
                steps.value += 1
            (k.pointer("out", i32, writable=True) + start).store(steps.value)

    def steps(number):
        return 0 if number == 1 else 1 + steps(3 * number + 1 if number % 2 else number // 2)

    launch(target, collatz, threads, out=(out := np.zeros(100, np.int32)))
    assert out.tolist() == [steps(start) for start in range(1, 101)]


@pytest.mark.parametrize("count", [1, 3])
def test_the_first_elements_of_a_narrowed_vector_are_stored_alone(count):
    def body(k):
        narrowed = k.pointer("x", f32).load(16).to(as_dtype(bf16, "type"))
        k.pointer("out", narrowed.dtype, writable=True).store_first(narrowed, k.index(count))

    launch("cpu", body, 1, x=np.ones(16, np.float32), out=(out := np.full(16, 7, np.uint16)))
    assert out.tolist() == [0x3F80] * count + [7] * (16 - count)


def test_a_narrow_zero_keeps_its_sign():
    launch("cpu", lambda k: k.pointer("out", f16, writable=True).store(-0.0), 1, out=(out := np.ones(1, np.uint16)))
    assert out[0] == 0x8000


def test_masked_accesses_leave_the_other_elements_alone():
    def body(k):
        wanted = k.constant(range(8), i32) < 3
        loaded = k.pointer("x", f32).load(8, where=wanted)
        k.pointer("out", f32, writable=True).store(loaded)
        (k.pointer("out", f32, writable=True) + 8).store(loaded + 1, where=wanted)

    launch("cpu", body, 1, x=np.float32([1, 2, 3]), out=(out := np.full(16, -1, np.float32)))
    assert out.tolist() == [1, 2, 3, 0, 0, 0, 0, 0, 2, 3, 4, -1, -1, -1, -1, -1]


def leave_a_loop(k):
    for _ in k.range(0, 4):
        break


def assign_another_type(k):
    k.variable(k.constant(0, f32)).value = k.constant(0, f64)


def multiply_short_fragments(k):
    half, single = k.constant(0, f16, 2), k.constant(0, f32, 4)
    GPUS["gfx942"].instruction_for(f16)(half, half, single)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda k: k.constant(1, f32) + k.constant(1, f64), r"'\+' cannot mix f32 and f64: convert"),
        (lambda k: k.constant(1, i32) * k.constant(1, u32), "cannot mix i32 and u32"),
        (lambda k: k.constant(1, f32, 4) - k.constant(1, f32, 8), "cannot mix f32x4 and f32x8"),
        (lambda k: k.constant(1, f16) * 2, "not defined on f16: widen it"),
        (lambda k: k.thread / 2, "'/' is not defined on i32"),
        (lambda k: k.thread + 0.5, "0.5 is not a value of i32"),
        (lambda k: k.thread + (1 << 31), "is not a value of i32"),
        (lambda k: 1 if k.thread == 0 else 2, "Python cannot branch on it: use `with k.when"),
        (lambda k: range(k.thread), "loop over it with k.range"),
        (lambda k: k.select(k.thread, 1, k.thread), "select needs a bool condition"),
        (lambda k: k.constant(1, f32, 4)[4], "f32x4 value has no element 4"),
        (lambda k: k.constant(1, f32).bitcast(f64), "do not make a whole number of f64"),
        (lambda k: k.pointer("x", f32).store(1.0), "'x' is read-only"),
        (lambda k: k.pointer("x", f32, writable=True).store(k.thread), "'x' holds f32, not i32"),
        (lambda k: k.pointer("x", f32) + k.constant(1, f32), "'x' is offset by an i32 or i64"),
        (lambda k: (k.argument("n", i32), k.argument("n", i64)), "'n' is declared twice"),
        (lambda k: k.shared("tiles", f32, 20_000), "'tiles' brings shared memory to 80000 bytes, and gfx942 has"),
        (lambda k: k.machine.cluster_barrier(k, publish=True), "gfx942 does not have clusters"),
        (leave_a_loop, "left a k.range loop"),
        (assign_another_type, "holds f32 cannot take f64"),
        (multiply_short_fragments, "takes A as f16x4 a lane, not f16x2"),
    ],
)
def test_mistakes_are_named_while_generating(body, message):
    with pytest.raises(KernelTypeError, match=message):
        KernelSpec(body, ()).generate(SimulatedMachine(GPUS["gfx942"]))


def test_a_matrix_instruction_of_another_chip_is_refused():
    def body(k):
        half = k.constant(0, f16, 4)
        GPUS["gfx942"].instruction_for(f16)(half, half, k.constant(0, f32, 4))

    with pytest.raises(KernelTypeError, match="does not have the matrix instruction v_mfma_f32_16x16x16_f16"):
        running_target("sim:sm_80").assembly(KernelSpec(body, ()))


def test_an_instruction_whose_lanes_miss_elements_is_refused():
    whole, gaps = LaneLayout(across(1, 2), down(1, 2)), LaneLayout(across(3, 0), down(1, 2))
    with pytest.raises(ValueError, match="the layout of A does not cover it"):
        MatrixInstruction("holed", dtypes.f16, f32, gaps, whole, whole, rate=1)

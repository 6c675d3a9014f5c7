"""Every code of fp8, fp6 and fp4, converted both ways on every target, against ml_dtypes."""

import re

import ml_dtypes
import numpy as np
import pytest

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype
from tilewright.arrays.recognising import library_of
from tilewright.targets import assembling_target, running_target
from tilewright.targets.host.chips import CPUS
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.launch import Address, KernelSpec, Launch

from ptxas import assembled
from quantized import CODES, SCALES, nearest, to_device, to_host
from support import CUPY_GPU, SIMULATORS, TORCH_GPU, bf16, f16, f32, f64, on

FLOATS = [np.dtype(dtype) for name, dtype in CODES.items() if name != "i8"]
EVERYWHERE = on(*(f"cpu:{chip.name}" for chip in runnable_chips()), *SIMULATORS, TORCH_GPU, CUPY_GPU)
RUN = 3  # NVIDIA's instructions convert pairs, so this takes a pair and an odd one out


def convert_each(k, pairs):
    """A work-item converts a run of each array."""
    first = (k.group * k.threads + k.thread) * RUN
    for number, (source, target) in enumerate(pairs):
        values = (k.pointer(f"x{number}", source) + first).load(RUN)
        (k.pointer(f"out{number}", target, writable=True) + first).store(values.to(target))


def kernel_for(pairs, threads):
    return KernelSpec(
        convert_each, (tuple(tuple(as_dtype(t, "", ARRAY_TYPES) for t in pair) for pair in pairs),), threads
    )


def converted(backend, cases):
    """Each array as the type beside it. One kernel does them all, since compiling is what takes the time."""
    threads = 1 if backend.name.startswith("cpu") else 64
    groups = -(-max(x.size for x, _ in cases) // (threads * RUN))
    length, arrays = groups * threads * RUN, {}
    for number, (x, dtype) in enumerate(cases):
        arrays[f"x{number}"] = to_device(backend, np.resize(x, length).view(np.uint8).copy())
        arrays[f"out{number}"] = to_device(backend, np.full(length * np.dtype(dtype).itemsize, 0xA5, np.uint8))
    addresses = {name: Address(name, 0, (0, array.nbytes)) for name, array in arrays.items()}
    launch = Launch(kernel_for([(x.dtype, dtype) for x, dtype in cases], threads), groups, addresses, seconds=0)
    target = running_target(backend.target or "cuda")
    target.launcher(launch, list(arrays))(tuple(library_of(x, "").address(x) for x in arrays.values()), 0)
    target.synchronize(0)
    return [to_host(arrays[f"out{number}"], dtype)[: x.size] for number, (x, dtype) in enumerate(cases)]


def every_code(dtype):
    return np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(np.uint8).view(dtype)


def hard_cases(narrow, wide):
    """Every value, every tie, what lies next to those, and what lies outside the range."""
    values = every_code(narrow).astype(f64)
    values = np.unique(abs(values[np.isfinite(values)]))
    steps = np.append(values, 2 * values[-1] - values[-2])
    bits = np.concatenate([steps[1:], (steps[:-1] + steps[1:]) / 2]).astype(wide).view(f"u{np.dtype(wide).itemsize}")
    limits = ml_dtypes.finfo(wide)
    extremes = np.array([0, limits.smallest_subnormal, limits.smallest_normal, limits.max, np.inf, np.nan], wide)
    magnitudes = np.concatenate([np.concatenate([bits - 1, bits, bits + 1]).view(wide), extremes])
    return np.concatenate([magnitudes, -magnitudes])


def assert_same_bits(got, wanted, source):
    """Any NaN stands for any other. Its sign means nothing, so where it has to become a zero, either will do."""
    bits, ours, theirs = f"u{got.itemsize}", got.astype(f64), wanted.astype(f64)
    alike = (np.isnan(ours) & np.isnan(theirs)) | (np.isnan(source.astype(f64)) & (ours == theirs))
    wrong = (got.view(bits) != wanted.view(bits)) & ~alike
    assert not wrong.any(), f"{source.dtype} {source[wrong][:5]} gave {got.dtype} {got[wrong][:5]}"


@EVERYWHERE
@np.errstate(all="ignore")
def test_every_code_widens_exactly(backend):
    cases = [(every_code(narrow), wide) for narrow in FLOATS for wide in (f16, bf16, f32, f64)]
    cases += [(every_code(SCALES["e8m0"]), wide) for wide in (f32, f64)]
    for got, (codes, wide) in zip(converted(backend, cases), cases, strict=True):
        assert_same_bits(got, codes.astype(f64).astype(wide), codes)


@EVERYWHERE
@np.errstate(all="ignore")
def test_narrowing_reaches_every_code_rounds_ties_to_even_and_saturates(backend):
    cases = [(hard_cases(narrow, wide), narrow) for narrow in FLOATS for wide in (f16, bf16, f32, f64)]
    for got, (x, narrow) in zip(converted(backend, cases), cases, strict=True):
        largest = float(ml_dtypes.finfo(narrow).max)
        in_range = np.where(np.isnan(x), x, np.clip(x.astype(f64), -largest, largest).astype(x.dtype))
        assert_same_bits(got, nearest(in_range, narrow) if x.dtype == f64 else in_range.astype(f32).astype(narrow), x)
        codes = every_code(narrow)
        assert set(codes[np.isfinite(codes.astype(f32))].view(np.uint8)) <= set(got.view(np.uint8))


BOTH_WAYS = [pair for narrow in FLOATS for pair in ((narrow, f32), (f32, narrow))]


@pytest.mark.parametrize(("chip", "has_instructions"), [("sm_80", False), ("sm_89", True), ("sm_90", True)])
def test_nvidias_chips_convert_ocp_fp8_with_their_own_instructions(chip, has_instructions, tmp_path):
    text = assembled(assembling_target(chip), [kernel_for(BOTH_WAYS, 64)], tmp_path)
    for name in ("e4m3", "e5m2"):
        assert (f"cvt.rn.satfinite.{name}x2.f32" in text) == (f"cvt.rn.f16x2.{name}x2" in text) == has_instructions


@pytest.mark.parametrize("chip", [name for name, chip in CPUS.items() if chip not in runnable_chips()])
def test_other_cpus_convert_without_calling_a_library(chip):
    assert not re.search(r"^\s(callq?|bl)\s", assembling_target(chip).assembly(kernel_for(BOTH_WAYS, 1)), re.MULTILINE)

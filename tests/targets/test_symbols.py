"""Nothing is linked to a CPU kernel, so on no processor may it call a library.

LLVM calls one for whatever an instruction set lacks, and Arm and x86 without AVX lack the most. A usual run has the
cases that would tempt it most. TILEWRIGHT_TEST_ALL=1 compiles every family with every type for both.
"""

import operator
import struct
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.dtypes import ELEMENT_TYPES, FACTOR_TYPES, RESULT_TYPES
from tilewright.graph.activations import ACTIVATIONS
from tilewright.targets.host import functions, jobs, target
from tilewright.targets.host.chips import CPUS
from tilewright.targets.launcher import builtin
from tilewright.targets.llvm import Backend

from support import EVERYTHING, LAYOUTS, laid_out

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="objects are ELF files only on Linux")

CHIPS = ("neon", "sse2")
FLOATS = ("f16", "bf16", "f32", "f64")
DTYPES = {dtype.name: dtype for dtype in ELEMENT_TYPES}


def undefined_symbols(elf):
    (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = list(struct.iter_unpack("<4xI16xQQI20x", elf[start : start + 64 * count]))
    ((_, offset, size, link),) = (each for each in sections if each[0] == 2)  # the symbol table
    symbols, names = struct.iter_unpack("<I2xH16x", elf[offset : offset + size]), elf[sections[link][1] :]
    return [names[name:].partition(b"\0")[0].decode() for name, section in symbols if name and not section]


def cases(usual, *axes):
    return list(product(CHIPS, *axes)) if EVERYTHING else [tuple(each.split()) for each in usual]


@pytest.fixture
def elsewhere(chip, monkeypatch):
    """The name of a target that compiles for the chip, looks at each object, and runs nothing."""
    found, name = {}, f"absent_{chip}"

    def prepare(self, schedule, *_):
        found.update({each.kernel: undefined_symbols(self.binary(each.kernel).code) for each in schedule.launches})
        return lambda values, stream: None

    monkeypatch.setitem(CPUS, name, replace(CPUS[chip], name=name))
    monkeypatch.setattr(target, "can_run", lambda chip: True)
    monkeypatch.setattr(target.HostTarget, "prepare", prepare)
    monkeypatch.setattr(target.HostTarget, "read_back", lambda *_: None)
    yield f"cpu:{name}"
    assert found
    assert not any(found.values())


def zeros(shape, name):
    return np.zeros(shape, DTYPES[name].numpy)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_call_of_a_library_would_be_seen(chip):
    source = "define float @f(float %x, float %y) { %z = frem float %x, %y  ret float %z }"
    assert undefined_symbols(Backend(CPUS[chip].triple, CPUS[chip].model).object_code(source)) == ["fmodf"]


@pytest.mark.parametrize("triple", [CPUS["sse2"].triple, CPUS["neon"].triple])
def test_neither_the_pool_nor_the_launcher_calls_a_library(triple):
    for source in (jobs.source(triple), functions.module_of(*builtin.FUNCTIONS)):
        assert not undefined_symbols(Backend(triple, "").object_code(source))


SHAPES = {"tiny": ((99,), 3, 5, 4), "streamed": ((), 2, 99, 99), "dots": ((), 1, 99, 99), "packed": ((), 99, 99, 99)}


@pytest.mark.parametrize(
    ("chip", "dtype", "family"),
    cases(["sse2 f16 tiny", "neon bf16 streamed", "sse2 i8 dots", "neon c128 packed"], map(str, FACTOR_TYPES), SHAPES),
)
def test_products_call_no_library(elsewhere, dtype, family):
    turn, (batch, m, n, k) = list(DTYPES).index(dtype) + list(SHAPES).index(family), SHAPES[family]
    layout = {"streamed": "NN", "dots": "NT"}.get(family, LAYOUTS[turn % 4])
    a, b = laid_out(zeros((*batch, m, k), dtype), layout[0]), laid_out(zeros((*batch, k, n), dtype), layout[1])
    options = {"target": elsewhere}
    if DTYPES[dtype].is_float:
        results, activations = [each.name for each in RESULT_TYPES if each.is_float], list(ACTIVATIONS)
        options |= {"alpha": 0.5, "bias": zeros(n, "f16"), "activation": activations[turn % len(activations)]}
        options |= {"out_dtype": results[turn % len(results)]}
    names = [each.name for each in tw.instances(a, b, **options)]
    name = min((each for each in names if each.startswith(family)), default=names[0])
    tw.matmul(a, b, instance=name, split_k=None if family == "tiny" else 1 + turn % 2, **options)


def every_operation(x, y):
    """All that take the type, in one kernel."""
    unary = [getattr(tw.ops, name) for name in ("abs", "erf", "exp", "floor", "isnan", "log", "sqrt", "tanh")]
    unary += [getattr(tw.ops, name) for name in ACTIVATIONS] + [operator.neg, operator.invert, lambda x: x**3]
    binary = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor lshift rshift"
    binary = [*(getattr(operator, name) for name in binary.split()), tw.ops.minimum, tw.ops.maximum]
    binary += [lambda x, y: tw.ops.where(x == y, x, y), lambda x, y: tw.ops.clip(x, y, y + y)]
    results = []
    for function, arguments in (*product(unary, [(x,)]), *product(binary, [(x, y)])):
        try:
            results.append(function(*arguments))
        except TypeError:
            continue
    assert len(results) >= 6
    return results


@pytest.mark.parametrize(("chip", "dtype"), cases(["sse2 f32", "neon f64", "sse2 i64"], DTYPES))
def test_element_wise_operations_call_no_library(elsewhere, dtype):
    tw.fuse(every_operation, target=elsewhere)(zeros(64, dtype), zeros(64, dtype))


@pytest.mark.parametrize(("chip", "dtype"), cases(["sse2 f64"], DTYPES))
def test_conversions_call_no_library(elsewhere, dtype):
    def conversions(x, seed):
        wanted = [each for each in ELEMENT_TYPES if each.is_complex or not DTYPES[dtype].is_complex]
        narrow = [each for each in wanted if each.is_float and each.bits <= 16 and DTYPES[dtype].is_float]
        return [x.astype(each.name) for each in wanted] + [x.astype(each.name, seed=seed) for each in narrow[:3]]

    tw.fuse(conversions, target=elsewhere)(zeros(64, dtype), 1)


CODES = ("i8", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1")
SCALES = {"mx": (1, 32), "array": None, "rows": (1, -1), "columns": (-1, 1), "squares": (128, 128)}


@pytest.mark.parametrize(("chip", "dtype", "scales"), cases(["neon e2m1 mx", "sse2 i8 rows"], CODES, SCALES))
def test_quantising_calls_no_library(elsewhere, dtype, scales):
    x = zeros((1024, 1024), FLOATS[(CODES.index(dtype) + list(SCALES).index(scales)) % 4])
    scale_dtype = "e8m0" if scales == "mx" else "f32"
    quantized = tw.quantize(x, dtype, block=SCALES[scales], scale_dtype=scale_dtype, target=elsewhere)
    if EVERYTHING:
        tw.matmul(quantized, quantized.T, target=elsewhere)


@pytest.mark.parametrize(("chip", "dtype"), cases(["sse2 f16"], FLOATS))
def test_the_interaction_calls_no_library(elsewhere, dtype):
    x = zeros((4, 5, 8), dtype)
    tw.dot_interaction_backward(x, tw.dot_interaction(x, target=elsewhere), target=elsewhere)

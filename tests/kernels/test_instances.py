"""Every instance gives the right result wherever it says that it can."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.kernels import instances_for
from tilewright.kernels.gpu.hopper import repacking
from tilewright.targets import GPUS, running_target
from tilewright.targets.host.target import runnable_chips

from support import (
    BYTE_TYPES,
    COMPLEX_TYPES,
    CUPY_GPU,
    FOR_WEIGHTS,
    LAYOUTS,
    SIMULATORS,
    TORCH_GPU,
    TYPES,
    assert_product,
    bf16,
    c64,
    c128,
    e4m3,
    f16,
    f32,
    f64,
    factors,
    i8,
    i32,
    is_poison,
    normal,
    on,
    poisoned,
    small_integers,
    widened,
)

CPUS = [f"cpu:{chip.name}" for chip in runnable_chips()]
HOPPER_NAMES = [each.name for each in instances_for(GPUS["sm_90"]) if not each.name.startswith(FOR_WEIGHTS)]


@st.composite
def placements(draw, shape, *, is_out=False):
    """A function that puts values of this shape somewhere in memory full of NaN, and returns both."""
    order = [*range(len(shape) - 2), *draw(st.sampled_from([(-2, -1), (-1, -2)]))]
    plain = draw(st.booleans())
    steps = [1 if plain else draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    padding, offset = (0, 0) if plain else (draw(st.sampled_from([0, 1, 8])), draw(st.sampled_from([0, 1, 2])))
    repeats = not is_out and len(shape) > 2 and draw(st.integers(0, 3)) == 0

    def place(values):
        sizes = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        sizes[-1] += padding
        memory = poisoned(int(np.prod(sizes)) + offset, values.dtype)
        view = memory[offset:].reshape(sizes)[tuple(slice(None, None, step) for step in steps)]
        view = view[..., : shape[order[-1]]].transpose(order)
        view[...] = values
        return memory, np.broadcast_to(view[:1], shape) if repeats else view

    return place


def sizes_up_to(limit):
    return st.one_of(st.integers(1, 20), st.integers(1, limit // 8).map(lambda x: 8 * x), st.integers(1, limit))


def draw_types(data):
    """Of a, b and the result. Most often they are the usual ones."""
    a_type = data.draw(st.sampled_from(TYPES * 2 + [*COMPLEX_TYPES, i8, *BYTE_TYPES]), label="type")
    others = BYTE_TYPES + TYPES[:2] if a_type in BYTE_TYPES else TYPES + COMPLEX_TYPES[:1]
    b_type = data.draw(st.sampled_from([a_type] * 12 + others))
    if a_type in COMPLEX_TYPES or b_type in COMPLEX_TYPES:
        return a_type, b_type, data.draw(st.sampled_from(COMPLEX_TYPES))
    usual = i32 if a_type is b_type is i8 else bf16 if a_type in BYTE_TYPES else a_type
    return a_type, b_type, data.draw(st.sampled_from([usual] * 8 + TYPES + [e4m3]))


def check_a_drawn_product(backend, data, side, depth):
    if data.draw(st.integers(0, 3), label="tiny") == 0:
        batch, (m, n, k) = (data.draw(st.sampled_from([(70,), (5, 4)])), [data.draw(st.integers(1, 20)) for _ in "mnk"])
    else:
        batch = data.draw(st.sampled_from([(), (), (2,), (2, 2)]), label="batch")
        m, n, k = data.draw(st.tuples(sizes_up_to(side), sizes_up_to(side), sizes_up_to(depth)), label="sizes")
    a_type, b_type, out_type = draw_types(data)
    # Random fp8 sums are cut short on some matrix units, by more than `assert_product` allows.
    exact = data.draw(st.booleans(), label="small integers") or (a_type in BYTE_TYPES and b_type in BYTE_TYPES)
    fill = small_integers if exact else normal
    _, a = data.draw(placements((*batch, m, k)))(fill((*batch, m, k), a_type, 1))
    _, b = data.draw(placements((*batch, k, n)))(fill((*batch, k, n), b_type, 2))
    memory, out = data.draw(placements((*batch, m, n), is_out=True))(poisoned((), out_type))
    terms = {}
    if data.draw(st.integers(0, 2), label="epilogue") == 0:
        term_type = i32 if out_type is i32 else f32
        terms = {"alpha": 2, "beta": -3, "c": fill((*batch, m, n), term_type, 3), "bias": fill((n,), term_type, 4)}
    split_k = data.draw(st.sampled_from([None, None, 1, 2, 3, 8, 11, 12, 1000]), label="split_k")
    names = [each.name for each in backend.instances(a, b, out=out, split_k=split_k, **terms)]
    tiny = [name for name in names if name.startswith("tiny")]
    instance = data.draw(st.sampled_from(sorted(names) + tiny * 8), label="instance")

    backend.matmul(a, b, out=out, split_k=split_k, instance=instance, **terms)

    assert is_poison(memory).sum() == memory.size - out.size
    if exact:
        product = widened(a) @ widened(b)
        expected = 2 * product - 3 * terms["c"] + terms["bias"] if terms else product
        expected = np.clip(expected, -448, 448) if out_type is e4m3 else expected
        np.testing.assert_array_equal(widened(out), widened(expected.astype(out_type)))
    elif out_type is e4m3:
        assert tw.check.verify(a, b, out, **terms)
    else:
        assert_product(out, a, b, **terms)


@on(*CPUS)
@settings(max_examples=20)
@given(data=st.data())
def test_drawn_products_on_the_cpu(backend, data):
    check_a_drawn_product(backend, data, side=150, depth=1200)


@pytest.mark.every_simulator
@on(*SIMULATORS)
@settings(max_examples=10)
@given(data=st.data())
def test_drawn_products_in_the_simulator(backend, data):
    check_a_drawn_product(backend, data, side=56, depth=200)


@on(CUPY_GPU)
@pytest.mark.parametrize("side", [64, 136, 200, 264, 400, 520])
@settings(max_examples=30)
@given(data=st.data())
def test_drawn_products_on_the_gpu(backend, side, data):
    check_a_drawn_product(backend, data, side, depth=64_000 // side)


@pytest.mark.every_simulator
@on(*CPUS, *SIMULATORS)
def test_every_instance_on_ragged_edges(backend):
    """Hopper's own and those for quantised weights have tests of their own."""
    names = {each.name for each in instances_for(running_target(backend.target).chip)}
    tried = {name for name in names if name.startswith(("hopper", *FOR_WEIGHTS))}
    for sizes, layout, batch in (((35, 70, 136), "NT", ()), ((40, 72, 67), "TN", ()), ((5, 7, 9), "NN", (50,))):
        for dtype in (f16, f32):
            a, b = factors(*sizes, dtype, layout, batch, small_integers)
            for instance in {each.name for each in backend.instances(a, b)} - tried:
                out = backend.matmul(a, b, out=poisoned((*batch, *sizes[:2]), f32), instance=instance)
                np.testing.assert_array_equal(out, a.astype(f64) @ b.astype(f64), instance)
                tried.add(instance)
    left = {each.name: each.reason for each in backend.instances(a, b, all=True) if each.name in names - tried}
    assert all("registers" in reason for reason in left.values()), left


@pytest.mark.sampled(2)
@on(*CPUS[:1])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(1100, 1300, 700), (20, 5000, 1100), (3000, 7, 5000)])
def test_cpu_products_of_many_blocks(backend, layout, sizes):
    a, b = factors(*sizes, f32, layout)
    assert_product(backend.matmul(a, b, out=poisoned(sizes[:2], f32)), a, b)


@on(TORCH_GPU)
@pytest.mark.parametrize("name", HOPPER_NAMES)
def test_every_instance_on_the_gpu_over_several_waves(backend, name):
    if name.startswith("tiny"):
        cases = [((13, 5, 13), "NN", (5001,), f64), ((16, 16, 16), "NT", (3000,), f16), ((25, 5, 5), "TN", (999,), f32)]
    elif name.endswith("shifting"):
        cases = [
            ((1097, 1209, 329), layout, (3,), dtype) for layout, dtype in zip(LAYOUTS, [bf16, f16] * 2, strict=True)
        ]
    else:
        turn = HOPPER_NAMES.index(name)
        layouts = LAYOUTS[turn % 4 :] + LAYOUTS
        cases = [
            ((1096, 1208, 328), layout, (3,), dtype) for layout, dtype in zip(LAYOUTS, [bf16, f16] * 2, strict=True)
        ]
        cases += [((1096, 1208, 304), "NT", (2,), e4m3), ((1096, 1208, 304), layouts[0], (2,), i8)]
        cases += [((1096, 1208, 104), layouts[1], (2,), f32), ((548, 604, 104), layouts[2], (2,), c64)]
        cases += [((700, 904, 72), layouts[i], (2,), dtype) for i, dtype in enumerate([f64, c128, c128, f64])]
        cases.append(((100, 200, 328), layouts[3], (3,), f32))
    ran = 0
    for sizes, layout, batch, dtype in cases:
        (a, b), out_type = factors(*sizes, dtype, layout, batch, small_integers), {e4m3: f32, i8: i32}.get(dtype, dtype)
        if name in [each.name for each in backend.instances(a, b, out_dtype=out_type)]:
            out = backend.matmul(a, b, out=poisoned((*batch, *sizes[:2]), out_type), instance=name)
            assert np.array_equal(widened(out), widened((widened(a) @ widened(b)).astype(out_type))), dtype
            ran += 1
    if not ran and name not in [each.name for each in backend.instances(a, b, all=True)]:
        pytest.skip("this GPU does not have the instance")
    assert ran


@on(TORCH_GPU)
def test_operands_too_large_to_repack_at_once_go_in_parts(backend, monkeypatch):
    monkeypatch.setattr(repacking, "CHUNK_BYTES", 1 << 19)
    a, b = factors(901, 1003, 301, f16, "NN", (3,))
    names = [each.name for each in backend.instances(a, b) if each.name.startswith("hopper")]
    if not names:
        pytest.skip("this GPU is no Hopper")
    assert_product(backend.matmul(a, b, out=poisoned((3, 901, 1003), f16), instance=names[0]), a, b)


@pytest.mark.sampled(2)
@on("cpu", "sim:sm_90", TORCH_GPU)
@pytest.mark.parametrize("dtype", [bf16, f32, f64])
@pytest.mark.parametrize("split_k", [None, 3])
def test_all_batch_invariant_instances_agree_bit_for_bit(backend, dtype, split_k):
    a, b = factors(*((3, 40, 136) if backend.name.startswith("sim") else (24, 40, 1500)), dtype, "NT")
    options = {"batch_invariant": True, "split_k": split_k, "out_dtype": f64 if dtype is f64 else f32}
    results = [backend.matmul(a, b, instance=each, **options) for each in backend.instances(a, b, **options)]
    shifted = np.concatenate([a.ravel()[:1], a.ravel()])[1:].reshape(a.shape)
    results.append(backend.matmul(shifted, b, **options))
    results.append(np.stack([backend.matmul(row, b, **options) for row in a]))
    assert_product(results[0], a, b)
    assert len({result.tobytes() for result in results}) == 1


@on("cpu")
@pytest.mark.parametrize(("dtype", "n"), [(f32, 17), (f32, 39), (f64, 57), (c64, 11)])
def test_a_short_last_run_of_tiny_columns_updates_c_in_place_once(backend, dtype, n):
    a, b = factors(7, n, 5, dtype, batch=(20,), fill=small_integers)
    c = small_integers((20, 7, n), dtype, 3)
    expected = widened(a) @ widened(b) + 2 * c
    np.testing.assert_array_equal(backend.matmul(a, b, c=c, beta=2, out=c, instance="tiny"), expected)


@on("cpu", "sim:sm_80", TORCH_GPU)
@pytest.mark.parametrize("shared", ["a", "b"])
def test_a_shared_operand_serves_a_batch_of_tiny_matrices(backend, shared):
    a, b = factors(3, 4, 5, f32, batch=(2000,))
    a, b = (a[0], b) if shared == "a" else (a, b[0])
    tiny = next(each for each in backend.instances(a, b) if each.name.startswith("tiny"))
    assert_product(backend.matmul(a, b, out=poisoned((2000, 3, 4), f32), instance=tiny), a, b)

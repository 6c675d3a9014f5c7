"""`matmul` on quantised operands, against products of their values in f64."""

from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tilewright.products.matmul import _describe

from quantized import (
    CODES,
    EACH_DEVICE,
    SCALES,
    in_turns,
    packed,
    reference,
    scale_shape,
    to_device,
    to_host,
    uneven,
    values_of,
)
from support import (
    CUPY_GPU,
    LAYOUTS,
    TORCH_GPU,
    assert_product,
    bf16,
    f16,
    f32,
    laid_out,
    normal,
    on,
    poisoned,
    small_integers,
)


class Scheme(NamedTuple):
    """For a matrix with K along its rows, as activations and a layer's weights have it."""

    dtype: str
    block: tuple[int, int] | None
    scale_dtype: str = "f32"


ROW, DEEP, SQUARE, MX = (1, -1), (1, 128), (128, 128), ((1, 32), "e8m0")
RECIPES = {
    "tensor": (Scheme("e4m3", None), Scheme("e5m2", None)),
    "row_column": (Scheme("e4m3", ROW), Scheme("e4m3", ROW)),
    "1x128_128x128": (Scheme("e4m3", DEEP), Scheme("e4m3", SQUARE)),
    "1x128_1x128": (Scheme("e5m2", DEEP), Scheme("e4m3", DEEP)),
    "int8_row_column": (Scheme("i8", ROW), Scheme("i8", ROW)),
    "int8_blocks": (Scheme("i8", DEEP), Scheme("i8", SQUARE)),
    "mxfp8": (Scheme("e4m3", *MX), Scheme("e4m3", *MX)),
    "mxfp6": (Scheme("e2m3", *MX), Scheme("e3m2", *MX)),
    "mxfp4": (Scheme("e2m1", *MX), Scheme("e2m1", *MX)),
    "fnuz_along_k": (Scheme("e4m3fnuz", (-1, 1)), Scheme("e5m2fnuz", (5, 64))),
    "f16_int8": (f16, Scheme("i8", ROW)),
    "bf16_fp8": (bf16, Scheme("e4m3", SQUARE)),
    "bf16_mxfp4": (bf16, Scheme("e2m1", *MX)),
}


def recipes(*names):
    return pytest.mark.parametrize("recipe", names or RECIPES)


def operand(shape, scheme, layout, seed, exact):
    """Made without `tw.quantize`. If `exact`, every sum is exact in f32, and in an fp8 matrix unit."""
    if not isinstance(scheme, Scheme):
        return laid_out((small_integers if exact else uneven)(shape, scheme, seed), layout)
    dtype, block, scale_dtype = scheme
    if exact:
        exponents = np.random.default_rng(seed).integers(-1, 3, scale_shape(shape, block))
        codes, scale = small_integers(shape, f32, seed).astype(CODES[dtype]), np.asarray(2.0**exponents)
    else:
        codes, scale = reference(uneven(shape, f32, seed), *scheme)
    data, scale = packed(codes, -1) if dtype == "e2m1" else codes, np.array(scale, SCALES[scale_dtype], order="C")
    return tw.Quantized(laid_out(data, layout), scale, block)


def factors(m, n, k, recipe, layout="NT", batches=((), ()), exact=False):
    first, second = RECIPES[recipe]
    a = operand((*batches[0], m, k), first, layout[0], 1, exact)
    return a, operand((*batches[1], n, k), second, "N" if layout[1] == "T" else "T", 2, exact).T


def values(x):
    return values_of(x, f32) if isinstance(x, tw.Quantized) else x.astype(f32)


def product(backend, a, b, out_dtype=f32, **options):
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    out = to_device(backend, poisoned(shape, out_dtype))
    moved = {name: to_device(backend, x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    tw.matmul(to_device(backend, a), to_device(backend, b), out=out, target=backend.target, **moved)
    return to_host(out, out_dtype)


def assert_right(backend, a, b, out_dtype=f32, split_k=None, **epilogue):
    result = product(backend, a, b, out_dtype, split_k=split_k, **epilogue)
    if backend.is_gpu and all(str(x.dtype).startswith("e") for x in (a, b)):
        verdict = tw.check.verify(a, b, result, **epilogue)  # which knows how few bits an fp8 matrix unit's sums have
        assert verdict, str(verdict)
    else:
        assert_product(result, values(a), values(b), **epilogue)


@in_turns("recipe", RECIPES)
def test_each_recipe_with_edges_that_its_blocks_do_not_divide(backend, recipe):
    assert_right(backend, *factors(20, 136, 272, recipe))


@pytest.mark.parametrize(
    ("backend", "recipe"), [("sim:gfx942", "fnuz_along_k"), ("sim:gfx1100", "bf16_fp8")], indirect=["backend"]
)
def test_amds_matrix_units(backend, recipe):
    assert_right(backend, *factors(20, 136, 144, recipe))


@in_turns("recipe, layout", [("1x128_128x128", "TN"), ("bf16_mxfp4", "NN")])
def test_other_layouts_and_odd_sizes(backend, recipe, layout):
    assert_right(backend, *factors(101, 35, 134, recipe, layout))


@on("cpu", TORCH_GPU, CUPY_GPU)
def test_batches_broadcast_with_their_scales(backend):
    assert_right(backend, *factors(5, 24, 144, "1x128_128x128", batches=((2, 1), (3,))))


@in_turns("recipe", ["row_column", "1x128_128x128"])
def test_the_epilogue_follows_the_scales_also_when_k_is_split(backend, recipe):
    epilogue = {"alpha": 0.125, "bias": normal((24,), f32), "activation": "relu"}
    assert_right(backend, *factors(9, 24, 400, recipe), bf16, split_k=3, **epilogue)


@EACH_DEVICE
def test_a_nan_scale_spoils_only_the_results_that_it_enters(backend):
    a, b = factors(20, 136, 272, "1x128_128x128")
    a.scale[3, 1] = b.scale[2, 1] = np.nan
    assert np.array_equal(np.isnan(product(backend, a, b)), (np.arange(20) == 3)[:, None] | (np.arange(136) >= 128))


@EACH_DEVICE
def test_what_quantize_returns_is_an_operand(backend):
    x, w = uneven((20, 272), bf16, 1), uneven((136, 272), bf16, 2)
    a, b = (
        tw.quantize(to_device(backend, each), "e4m3", block=block, target=backend.target)
        for each, block in ((x, DEEP), (w, SQUARE))
    )
    result = to_host(tw.matmul(a, b.T, out_dtype=f32, target=backend.target), f32)
    wanted = x.astype(f32) @ w.astype(f32).T
    assert np.linalg.norm(result - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("recipe", "dtype"), [("mxfp4", bf16), ("int8_row_column", bf16), ("f16_int8", f16)])
def test_the_result_has_16_bits_by_default(recipe, dtype):
    assert tw.matmul(*factors(0, 8, 32, recipe)).dtype == dtype


@EACH_DEVICE
@recipes("f16_int8", "bf16_fp8", "bf16_mxfp4")
@pytest.mark.parametrize("m", [1, 256])
def test_a_quantised_weight_is_never_written_out(backend, recipe, m):
    a, b = (to_device(backend, x) for x in factors(m, 256, 512, recipe, exact=True))
    call = _describe(a, b, split_k=1, target=backend.target)[0]
    assert call.schedule.workspace_bytes == 0


def test_a_vector_times_a_quantised_weight():
    (x,), w = factors(1, 136, 272, "bf16_fp8")
    result = tw.matmul(x, w)
    assert result.dtype == bf16
    assert_product(result, x, values(w))


@EACH_DEVICE
def test_int8_codes_are_whole_numbers_so_mxint8_needs_its_scales_divided(backend):
    x, codes, scale_bytes = np.eye(32, dtype=f32), np.full((8, 32), 64, np.int8), np.full((8, 1), 127, np.uint8)
    for scale, value in ((scale_bytes, 64), (2.0 ** (scale_bytes - 133.0), 1)):
        weight = tw.Quantized(to_device(backend, codes), to_device(backend, scale), (1, 32))
        assert (to_host(tw.matmul(to_device(backend, x), weight.T, target=backend.target), f32) == value).all()


def test_a_plan_takes_other_codes_and_scales():
    first, (a, b) = factors(20, 136, 272, "1x128_128x128", exact=True), factors(20, 136, 272, "1x128_128x128")
    plan = tw.plan(*first, out_dtype=f32)
    assert_product(plan(a, b), values(a), values(b))
    step = plan.bind(a, b)
    a.scale[...] *= 3
    assert_product(step(), values(a), values(b))


def test_bad_arguments_are_refused_before_anything_is_written():
    (a, b), out = factors(4, 6, 64, "mxfp4"), poisoned((4, 6), f32)
    with pytest.raises(ValueError, match="a's 64 columns do not match b's 6 rows"):
        tw.matmul(a, b.T, out=out)
    with pytest.raises(TypeError, match="b has the unsupported type uint8"):
        tw.matmul(a, b.data.repeat(2, 0), out=out)
    with pytest.raises(TypeError, match=r"c must be a NumPy.* not Quantized"):
        tw.matmul(a, b, c=a, out=out)
    with pytest.raises(TypeError, match=r"out must be a NumPy.* not Quantized"):
        tw.matmul(a, b, out=a)
    with pytest.raises(TypeError, match="only a product of two plain int8 arrays gives int32"):
        tw.matmul(*factors(4, 6, 64, "int8_row_column"), out=out.view(np.int32))
    a.scale.resize((2, 4), refcheck=False)
    with pytest.raises(ValueError, match="the scale of a no longer fits"):
        tw.matmul(a, b, out=out)
    assert np.isnan(out).all()


FAST_RECIPES = recipes("tensor", "row_column", "1x128_128x128", "1x128_1x128", "int8_row_column", "int8_blocks")
MANY_TILES, RAGGED_TILES, DECODE = (512, 1024, 1024), (601, 840, 1168), (16, 2112, 7168)


def assert_exact(backend, a, b, **options):
    np.testing.assert_array_equal(product(backend, a, b, **options), values(a) @ values(b), err_msg=str(options))


@on(TORCH_GPU)
@recipes()
@pytest.mark.parametrize("sizes", [MANY_TILES, RAGGED_TILES, (1, 1536, 2048), (64, 1280, 2048)], ids=str)
def test_large_and_decode_shapes(backend, recipe, sizes):
    assert_right(backend, *factors(*sizes, recipe), bf16)
    assert_exact(backend, *factors(*sizes, recipe, exact=True))


@on(TORCH_GPU)
@FAST_RECIPES
@pytest.mark.parametrize(("sizes", "split_k"), [(RAGGED_TILES, None), (DECODE, None), (DECODE, 3)], ids=str)
def test_each_of_hoppers_instances_is_exact(backend, recipe, sizes, split_k):
    a, b = factors(*sizes, recipe, exact=True)
    listed = tw.instances(to_device(backend, a), to_device(backend, b), out_dtype=f32, split_k=split_k)
    if not (names := [each.name for each in listed if each.name.startswith("hopper")]):
        pytest.skip("none supports this product")
    wanted = values(a) @ values(b)
    for name in names:
        np.testing.assert_array_equal(product(backend, a, b, instance=name, split_k=split_k), wanted, err_msg=name)


@on(TORCH_GPU)
@FAST_RECIPES
def test_more_tiles_than_a_gpu_has_units(backend, recipe):
    assert_exact(backend, *factors(1100, 2304, 384, recipe, batches=((2,), (2,)), exact=True))


@on(TORCH_GPU)
@recipes("row_column", "1x128_128x128", "int8_blocks")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [MANY_TILES, (517, 1031, 643)], ids=str)
def test_large_products_in_any_layout_and_alignment(backend, recipe, layout, sizes):
    assert_exact(backend, *factors(*sizes, recipe, layout, exact=True))


@on(TORCH_GPU)
@pytest.mark.parametrize("sizes", [RAGGED_TILES, DECODE], ids=str)
def test_large_products_with_column_major_scales_and_an_epilogue(backend, sizes):
    a, b = (tw.Quantized(x.data, laid_out(x.scale, "T"), x.block) for x in factors(*sizes, "1x128_128x128"))
    assert_right(backend, a, b, bf16, alpha=0.01, bias=normal(sizes[1:2], f32), activation="silu")

"""The checks. Most multiply small whole numbers, whose products are exact in any order and in every type."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.arrays.dtypes import (
    FACTOR_TYPES,
    DType,
    accumulator_for,
    bf16,
    e2m1,
    e2m1x2,
    e2m3,
    e3m2,
    e4m3,
    e5m2,
    e8m0,
    f16,
    f32,
    f64,
    i8,
)
from tilewright.arrays.libraries import gpu_kind
from tilewright.cli.self_test import models
from tilewright.cli.self_test.comparing import (
    NotHereError,
    WrongResultError,
    compare,
    factors,
    normal,
    whole_numbers,
    wide,
)
from tilewright.cli.self_test.site import Array, Site
from tilewright.formats.schemes import SCHEMES
from tilewright.kernels import instances_for
from tilewright.targets.chips import Gpu
from tilewright.targets.device import GpuDevice
from tilewright.targets.target import Target

_RAGGED = (72, 88, 144)  # M, N and K that end inside a tile
CROWDED_SPLIT: dict[str, Any] = {"sizes": (128, 128, 4096), "times": 8, "split_k": 29}
_LAYOUTS = ("NT", "NN", "TN", "TT")


class Check(NamedTuple):
    family: str
    name: str
    run: Callable[[Site], None]

    def __str__(self) -> str:
        return f"{self.family}: {self.name}"


def checks_for(target: Target) -> Iterator[Check]:
    for turn, dtype in enumerate(FACTOR_TYPES):
        layout = _LAYOUTS[turn % 4]
        yield Check("Types", f"{dtype}, {layout}", partial(_product, dtype=dtype, layout=layout))
    yield Check("Types", "f32 as tf32", partial(_product, dtype=f32, math="tf32"))
    yield Check("Types", "f16, unaligned", partial(_product, dtype=f16, sizes=(71, 89, 143), layout="NN"))
    for instance in instances_for(target.chip):
        if not instance.name.startswith("tiny"):
            yield Check("Tiles", instance.name, partial(_instance, name=instance.name))
    for dtype in (bf16, f32):
        yield Check("Skinny", str(dtype), partial(_product, dtype=dtype, sizes=(3, 80, 512)))
    for dtype in (f16, i8, f64):
        yield Check("Split-K", str(dtype), partial(_split, dtype=dtype))
    for dtype in (f32, f16, f64):
        yield Check("Small batched", str(dtype), partial(_tiny, dtype=dtype))
    for activation in ("gelu", "silu"):
        yield Check("Epilogues", activation, partial(_epilogue, activation=activation))
    for dtype in (each for each in FACTOR_TYPES if each.is_float and each.bits == 8 and each.specials != "none"):
        yield Check("Conversions", f"every code of {dtype}", partial(_every_code, dtype=dtype))
    for dtype, block, scale in ((e4m3, (1, 32), "e8m0"), (i8, (1, -1), "f32"), (e4m3, None, "f32")):
        name = f"{dtype} with {scale} scales, block={block}"
        yield Check("Quantise", name, partial(_quantise, dtype=dtype, block=block, scale_dtype=scale))
    yield Check("Scaled products", "e4m3, block=(1, 32)", _scaled_product)
    for a, b in ((e4m3, e5m2), (e2m1x2, e2m1x2), (e2m3, e4m3), (e2m1, e3m2)):
        yield Check("Scaled products", f"MX, {a} by {b}", partial(_mx_product, types=(a, b)))
    for turn, scheme in enumerate(SCHEMES):
        for rows, dtype in ((3, (bf16, f16)[turn % 2]), (40, (f16, bf16)[turn % 2])):
            name = f"{scheme}, prepacked, by {rows} rows of {dtype}"
            yield Check("Weights", name, partial(models.weights, scheme=scheme, dtype=dtype, rows=rows))
    yield Check("Weights", "uint4 as it is stored", partial(models.weights, scheme="uint4", prepacked=False))
    for dtype in (bf16, f32):
        yield Check("Groups", f"of rows, in {dtype}", partial(models.groups_of_rows, dtype=dtype))
    yield Check("Groups", "along K, in f16", models.groups_along_k)
    for scheme in ("bf16", "int4", "mxfp4"):
        yield Check("Experts", f"gate, up and down in {scheme}", partial(models.experts, scheme=scheme))
    yield Check("Experts", "routing", models.routing)
    yield Check("Experts", "one token", models.one_token)
    yield Check("Triangles", "syrk in f32", _triangle)
    for dtype in (f16, f32):
        yield Check("Element-wise", f"{dtype}, with a transposed operand", partial(_element_wise, dtype=dtype))
    for dtype in (bf16, f32):
        yield Check("Fused", f"SwiGLU in {dtype}", partial(_swiglu, dtype=dtype))
    for dtype in (f16, f32):
        yield Check("Interaction", f"{dtype}, forward", partial(_interaction, dtype=dtype))
        yield Check("Interaction", f"{dtype}, backward", partial(_interaction_backward, dtype=dtype))
    if isinstance(target.chip, Gpu):
        yield Check("Own kernels", "shuffles and packed pairs", _own_kernel)
    if isinstance(target, GpuDevice):
        yield Check("torch", "on a stream of its own, and in a graph", _with_torch)


def _product(
    site: Site, dtype: DType, sizes: tuple[int, ...] = _RAGGED, layout: str = "NT", times: int = 1, **options: Any
) -> None:
    """Each turn has other values, so that nothing left by the one before can pass for its result."""
    a, b = factors(sizes, dtype, layout)
    for _ in range(times):
        expected = wide(a) @ wide(b)
        out = site.put(np.full(expected.shape, 12345, accumulator_for(dtype, dtype).numpy))
        compare(site.get(tw.matmul(site.put(a), site.put(b), out=out, target=site.target.name, **options)), expected)
        a = np.roll(a, 1, -1)


def _supported(site: Site, dtype: DType, sizes: tuple[int, ...], layout: str = "NT") -> list[str]:
    a, b = map(site.put, factors(sizes, dtype, layout))
    out_dtype = accumulator_for(dtype, dtype).name
    return [each.name for each in tw.instances(a, b, out_dtype=out_dtype, target=site.target.name)]


def _instance(site: Site, name: str) -> None:
    """With the first of a few problems that it takes."""
    for problem in product((f16, f32, f64, i8, e4m3), (_RAGGED, (1, 88, 144)), ("NT", "NN")):
        if name in _supported(site, *problem):
            return _product(site, *problem, instance=name)
    for rows in (3, 40):
        x, (weight, _) = site.put(whole_numbers((rows, 256), bf16)), models.weight(site, "int4", (128, 256))
        if any(each.name == name for each in tw.instances(x, weight.T, out_dtype="f32", target=site.target.name)):
            return models.weights(site, "int4", rows=rows, instance=name)
    raise NotHereError("it takes none of the problems here")


def _split(site: Site, dtype: DType) -> None:
    """On a GPU there are slices all over the chip, again and again: each must see what the others wrote."""
    if isinstance(site.target, GpuDevice):
        _product(site, dtype, **CROWDED_SPLIT)
    else:
        _product(site, dtype, (3, 40, 768), split_k=3)


def _tiny(site: Site, dtype: DType) -> None:
    sizes = (300, 4, 6, 5)
    _product(site, dtype, sizes, instance=next(name for name in _supported(site, dtype, sizes) if "tiny" in name))


def _epilogue(site: Site, activation: str) -> None:
    a, b, bias = normal((24, 32), bf16, 1), normal((32, 40), bf16, 2), normal((40,), bf16, 3)
    terms: dict[str, Any] = {"alpha": 0.25, "activation": activation}
    result = tw.matmul(site.put(a), site.put(b), bias=site.put(bias), target=site.target.name, **terms)
    if not (verdict := tw.check.verify(a, b, site.get(result), bias=bias, **terms)):
        raise WrongResultError(verdict)


def _every_code(site: Site, dtype: DType) -> None:
    codes, one = np.arange(256, dtype=np.uint8).view(dtype.numpy).reshape(256, 1), np.ones((1, 1), np.float32)
    compare(site.get(tw.matmul(site.put(codes), site.put(one), target=site.target.name)), codes)


def _quantise(site: Site, dtype: DType, **options: Any) -> None:
    """Every device rounds as the CPU does."""
    x = normal((40, 256), f32)
    on_cpu = tw.quantize(x, dtype.name, **options)
    on_site = tw.quantize(site.put(x), dtype.name, target=site.target.name, **options)
    compare(site.get(on_site.scale), on_cpu.scale)
    compare(site.get(on_site.data), on_cpu.data)
    compare(on_cpu.dequantize(), x, 0.15)


def _scaled_product(site: Site) -> None:
    (a, b), scales = factors((24, 40, 128), e4m3), 2 ** whole_numbers((24, 4), f32)
    left = tw.Quantized(site.put(a), site.put(scales), (1, 32))
    result = tw.matmul(left, site.put(b), out_dtype="f32", target=site.target.name)
    compare(site.get(result), (wide(a) * scales.repeat(32, 1)) @ wide(b))


def _mx_product(site: Site, types: tuple[DType, DType]) -> None:
    """On the instruction that applies the scales itself, where there is one."""

    def factor(rows: int, dtype: DType, seed: int) -> tuple[tw.Quantized, Array]:
        codes, powers = whole_numbers((rows, 288), dtype.plain, seed), whole_numbers((rows, 9), i8, seed + 2) // 2
        values, scales = wide(codes) * 2.0 ** powers.repeat(32, 1), (powers.view(np.uint8) + 127).view(e8m0.numpy)
        if dtype.is_packed:
            codes = codes.view(np.uint8)[:, ::2] | codes.view(np.uint8)[:, 1::2] << 4
        return tw.Quantized(site.put(codes), site.put(scales), (1, 32)), values

    (a, left), (b, right) = factor(24, types[0], 1), factor(40, types[1], 2)
    options: dict[str, Any] = {"out_dtype": "f32", "target": site.target.name}
    name = next((each.name for each in tw.instances(a, b.T, **options) if each.name.endswith("_mx")), None)
    compare(site.get(tw.matmul(a, b.T, instance=name, **options)), left @ right.T)


def _triangle(site: Site) -> None:
    """BLAS reads both arrays as their transposes."""
    a, c = whole_numbers((48, 72), f32, 1), whole_numbers((72, 72), f32, 2)
    handle, out = tw.blas.Handle(site.target.device, target=site.target.name), site.put(c.flatten())
    tw.blas.ssyrk(handle, "U", "N", 72, 48, 1, site.put(a.ravel()), 72, 2, out, 72)
    compare(site.get(out).reshape(c.shape), np.where(np.tri(72), wide(a).T @ a + 2 * c, c))


def _element_wise(site: Site, dtype: DType) -> None:
    x, y = whole_numbers((72, 88), dtype, 1), whole_numbers((88, 72), dtype, 2).T
    fused = tw.fuse(lambda x, y, scale: tw.ops.relu(x * y) + scale * x, target=site.target.name)
    compare(site.get(fused(site.put(x), site.put(y), 0.5)), np.maximum(x * y, 0) + 0.5 * x)


def _swiglu(site: Site, dtype: DType) -> None:
    (x, gate), up = factors((24, 40, 64), dtype, "NN"), whole_numbers((64, 40), dtype, 3)
    fused = tw.fuse(lambda x, gate, up: tw.ops.silu(x @ gate) * (x @ up), target=site.target.name)
    gated, raised = wide(x) @ wide(gate), wide(x) @ wide(up)
    compare(site.get(fused(*map(site.put, (x, gate, up)))), gated / (1 + np.exp(-gated)) * raised, 0.01)


def _interaction(site: Site, dtype: DType) -> None:
    x = whole_numbers((5, 27, 32), dtype)
    products = (wide(x) @ wide(x).mT)[:, *np.tril_indices(27, -1)]
    compare(site.get(tw.dot_interaction(site.put(x), target=site.target.name)), np.hstack([x[:, 0], products]))


def _interaction_backward(site: Site, dtype: DType) -> None:
    x, grad, lower = whole_numbers((5, 27, 32), dtype), whole_numbers((5, 32 + 351), dtype, 1), np.zeros((5, 27, 27))
    lower[:, *np.tril_indices(27, -1)] = grad[:, 32:]
    grad_x, grad_dense = tw.dot_interaction_backward(site.put(x), site.put(grad), target=site.target.name)
    compare(site.get(grad_x), (lower + lower.mT) @ wide(x))
    compare(site.get(grad_dense), grad[:, :32])


def _own_kernel(site: Site) -> None:
    @tw.ir.kernel(threads=128)
    def shuffled(k: Any, x: tw.ir.In, out: tw.ir.Out) -> None:
        pair = x.load(2 * k.thread, 2)
        out[2 * k.thread] = k.fma(k.shuffle_xor(pair, 5), k.shuffle(pair, k.lane // 32 * 32), pair)

    x, threads = whole_numbers((128, 2), f16), np.arange(128)
    shuffled(site.put(x.ravel()), out := site.put(np.zeros(256, np.float16)), groups=1, target=site.target.name)
    compare(site.get(out), (x[threads ^ 5] * x[threads // 32 * 32] + x).ravel())


def _with_torch(site: Site) -> None:
    """Split-K borrows a workspace, which a graph must own."""
    torch, (kind, number) = sys.modules.get("torch"), site.target.device
    if torch is None or gpu_kind(torch) != kind or not torch.cuda.is_available():
        raise NotHereError("no build of torch for this GPU is installed")
    a, b = factors((64, 64, 2048), f32)
    with torch.cuda.device(number), torch.cuda.stream(stream := torch.cuda.Stream()):
        left, right = (torch.from_numpy(each).cuda() for each in (a, b))
        compare(tw.matmul(left, right, split_k=11).cpu().numpy(), a @ b)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            result = tw.matmul(left, right, split_k=11)
        left.neg_()
        graph.replay()
        compare(result.cpu().numpy(), -a @ b)

"""The checks of what language models need: quantised weights, groups and experts."""

from typing import Any

import numpy as np

import tilewright as tw
from tilewright.arrays.dtypes import DType, bf16, f16, f32
from tilewright.cli.self_test.comparing import compare, factors, normal, whole_numbers, wide
from tilewright.cli.self_test.site import Array, Site
from tilewright.formats.schemes import SCHEMES
from tilewright.fusion.experts import Experts
from tilewright.products.gated import Gate, GatedMatmul
from tilewright.products.routing import MoveRows, Route
from tilewright.runtime.dispatch import describe, run

_GROUPS = np.array([5, 0, 37, 3], np.int32)  # of 48 rows


def _compare_rounded(got: Array, expected: Array) -> None:
    """For weights that may be rounded to 16 bits. One missing term of 256 is four times this tolerance."""
    typical = np.sqrt(np.mean(expected**2))
    compare(got / typical, expected / typical, 0.015)


def weight(
    site: Site, scheme: str, shape: tuple[int, ...], dtype: DType = bf16, prepacked: bool = True
) -> tuple[tw.Quantized, Array]:
    """A weight that the CPU has quantised, on the site; and its values."""
    format = SCHEMES[scheme].format(dtype)
    codes = format.dtype.name.removesuffix("x2")
    q = tw.quantize(normal(shape, f32, 4), codes, block=format.block, scale_dtype=format.scale_dtype.name)
    extras = {name: site.put(part) for name in ("zero", "tensor_scale") if (part := getattr(q, name)) is not None}
    there = tw.Quantized(site.put(q.data), site.put(q.scale), q.block, dtype=q.dtype, **extras)
    return tw.prepack(there, target=site.target.name) if prepacked else there, q.dequantize("f64")


def weights(
    site: Site, scheme: str, dtype: DType = bf16, rows: int = 3, prepacked: bool = True, **options: Any
) -> None:
    x, (q, values) = whole_numbers((rows, 256), dtype), weight(site, scheme, (128, 256), dtype, prepacked)
    result = tw.matmul(site.put(x), q.T, out_dtype="f32", target=site.target.name, **options)
    _compare_rounded(site.get(result), wide(x) @ values.T)


def _by_group(x: Array, matrices: Array) -> Array:
    """Rows past the last group give zeros."""
    parts = np.split(wide(x), _GROUPS.cumsum())
    return np.vstack([part @ each for part, each in zip(parts, [*wide(matrices), 0 * wide(matrices[0])], strict=True)])


def groups_of_rows(site: Site, dtype: DType) -> None:
    x, matrices = whole_numbers((48, 72), dtype, 1), whole_numbers((len(_GROUPS), 40, 72), dtype, 2).mT
    options: dict[str, Any] = {"sizes": site.put(_GROUPS), "out_dtype": "f32", "target": site.target.name}
    compare(site.get(tw.grouped_matmul(site.put(x), site.put(matrices), **options)), _by_group(x, matrices))


def groups_along_k(site: Site) -> None:
    (a, b), ends = factors((24, 40, 48), f16, "TN"), _GROUPS.cumsum()
    result = tw.grouped_matmul(site.put(a), site.put(b), ends=site.put(ends), out_dtype="f32", target=site.target.name)
    stretches = map(slice, ends - _GROUPS, ends)
    compare(site.get(result), np.stack([wide(a[:, each]) @ wide(b[each]) for each in stretches]))


def experts(site: Site, scheme: str) -> None:
    """The two products of a layer of experts. The first has the gate as its epilogue, where the model chooses that."""
    x, sizes, target = whole_numbers((48, 256), bf16) / bf16.numpy.type(16), site.put(_GROUPS), site.target.name
    if scheme in SCHEMES:
        quantised, values = weight(site, scheme, (len(_GROUPS), 64, 256))
        matrices, values = quantised.T, values.mT
    else:
        matrices = site.put(values := normal((len(_GROUPS), 64, 256), bf16).mT)
    both = _by_group(x, values)
    result = tw.grouped_matmul(site.put(x), matrices, sizes=sizes, out_dtype="f32", target=target)
    _compare_rounded(site.get(result), both)
    settings = Gate("silu"), (), target, "f32", None, "default", None, False, None
    if describe(GatedMatmul, arrays := {"a": site.put(x), "b": matrices, "sizes": sizes}, settings).results:
        _compare_rounded(site.get(run(GatedMatmul, arrays, (), settings)), _swiglu(site.get(result)))


def _swiglu(both: Array) -> Array:
    gate, up = np.split(both, 2, -1)
    return np.asarray(gate / (1 + np.exp(-gate)) * up)


def one_token(site: Site) -> None:
    """A whole layer. An id of 3 names no expert."""
    x, gate_up, down = (normal(shape, f32) / 4 for shape in ((1, 24), (3, 24, 32), (3, 16, 24)))
    ids, weights = np.array([[2, 3, 0]], np.int32), normal((1, 3), f32)
    arrays = {"x": x, "gate_up": gate_up, "down": down, "weights": weights, "ids": ids}
    settings = Gate("silu"), site.target.name, "default", False
    result = run(Experts, {name: site.put(each) for name, each in arrays.items()}, (), settings)
    rows = _swiglu(wide(x) @ wide(gate_up)) @ wide(down)
    compare(site.get(result), weights[0, 0] * rows[2] + weights[0, 2] * rows[0], 1e-5)


def routing(site: Site) -> None:
    """Tokens to their experts and back, and the gradient of their weights. An id of 4 names no expert."""
    ids, target = np.random.default_rng(0).integers(0, 5, (300, 2), np.int32), site.target.name
    x, weights, is_used = whole_numbers((300, 24), bf16, 1), whole_numbers((300, 2), f32, 2), ids < 4
    table, count = site.get(run(Route, {"ids": site.put(ids)}, (), (target, 4))), is_used.sum()
    slots, places = table[:-4].reshape(2, *ids.shape).copy()
    compare(table[-4:], np.bincount(ids.ravel()).cumsum()[:4])
    compare(ids.flat[slots.flat[:count]], np.sort(ids[is_used]))  # an expert's own slots may come in any order
    compare(slots.flat[places[is_used]], np.flatnonzero(is_used))
    compare(np.r_[slots.flat[count:], places[~is_used]], np.array(-1))

    def moved(kind: str, **arrays: Array) -> Array:
        return site.get(run(MoveRows, {name: site.put(each) for name, each in arrays.items()}, (), (target, kind)))

    rows = whole_numbers((600, 24), bf16, 3)
    by_slot = wide(rows)[places] * is_used[..., None]
    compare(moved("gather", source=x, table=slots), wide(x)[slots.ravel() // 2] * (slots >= 0).reshape(-1, 1))
    compare(moved("combine", source=rows, weights=weights, table=places), (by_slot * weights[..., None]).sum(1))
    compare(moved("dot", source=rows, tokens=x, weights=weights, table=places), (by_slot * wide(x)[:, None]).sum(2))

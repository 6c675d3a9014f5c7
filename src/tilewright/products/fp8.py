"""The factors of a layer that trains in fp8, and their product."""

from typing import Any

from tilewright.arrays.dtypes import as_dtype, bf16, e4m3, f16, f32
from tilewright.arrays.view import ALIGNMENT, View
from tilewright.formats.format import Block, Format
from tilewright.integers import ceil_div, round_up
from tilewright.kernels.quantize.cast_transpose import BY_ROW, BY_TILE, PATCH, SIDES, TILE, Casting, casting
from tilewright.matrix import Matrix
from tilewright.products.matmul import matmul
from tilewright.products.weights.quantized import Quantized
from tilewright.runtime.dispatch import run
from tilewright.runtime.op import Op
from tilewright.targets.launch import Schedule

_LEFT, _RIGHT = (Format(e4m3, f32, block, (1, 1)) for block in (BY_ROW, BY_TILE))


def cast(x: Any, straight: Block | None, turned: Block | None, target: str | None = None) -> list[Any]:
    """The codes and the scales of x in the first blocks, and then those of its transpose in the second, if given."""
    made: list[Any] = run(CastTranspose, {"x": x}, (), (target, straight, turned))
    return made


def product(a: Any, a_scale: Any, b: Any, b_scale: Any, **options: Any) -> Any:
    """a, with scales by row, times the transpose of b, with scales by tile."""
    left = Quantized.unchecked(format=_LEFT, data=a, scale=a_scale)
    return matmul(left, Quantized.unchecked(format=_RIGHT, data=b.T, scale=b_scale.T), **options)


def shapes_of(shape: tuple[int, ...], block: Block) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of a matrix's codes and scales."""
    rows, columns = shape
    return (rows, round_up(columns, TILE)), (ceil_div(rows, block[0]), ceil_div(columns, TILE))


class CastTranspose(Op):
    is_resizable, schedule = True, Schedule(())

    def __init__(self, views: Any, formats: Any, target: Any, *blocks: Block | None) -> None:
        super().__init__(views, formats, target)
        x, self.finish = views["x"], list
        dtype = as_dtype(x.dtype, "x", (f16, bf16, f32))
        is_aligned = x.alignment == ALIGNMENT and not x.strides[0] * dtype.size % ALIGNMENT
        if len(x.shape) != 2 or x.shape[1] % PATCH or not (0 in x.shape or (is_aligned and x.strides[1] == 1)):
            raise ValueError(f"x must be a matrix whose rows are contiguous, aligned, and a multiple of {PATCH} long")
        for name, shape, block in zip(SIDES, (x.shape, x.shape[::-1]), blocks, strict=True):
            if block:
                of_codes, of_scales = shapes_of(shape, block)
                self.results[name] = View.contiguous(e4m3, of_codes, x.device)
                self.results[f"{name}.scale"] = View.contiguous(f32, of_scales, x.device)
        if 0 not in x.shape:
            results, config = (
                [Matrix.of(*each) for each in self.results.items()],
                Casting(dtype, (blocks[0], blocks[1])),
            )
            self.schedule = Schedule((casting(Matrix.of("x", x), config, results, self.target.chip),))

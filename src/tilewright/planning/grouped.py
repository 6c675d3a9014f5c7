"""From the views of a grouped call's arrays to its problem: a batch whose matrices each take a stretch of one axis."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilewright.arrays.dtypes import as_dtype, i32, i64
from tilewright.arrays.view import View
from tilewright.matrix import Matrix
from tilewright.planning.request import Request, broadcast_shape
from tilewright.problem import Gemm, Groups, K, M

MAX_GROUPS = 4096


@dataclass(frozen=True, kw_only=True)
class GroupedRequest(Request):
    """[T, K] by [G, K, N] gives [T, N], and [M, T] by [T, N] gives [G, M, N].

    With T ids, `a` has T rows or one, and row t of the result is by matrix `ids[t]`.
    With `slots` of [tokens, top], which go by rows, `a` is [tokens, K], and row t is its row `slots.flat[t] // top`.
    """

    table: View
    table_name: str  # "sizes", "ends" or "ids"
    slots: View | None = None

    def __post_init__(self) -> None:
        a, b, name = self.a.shape, self.b.shape, self.table_name
        as_dtype(self.table.dtype, name, (i32, i64))
        if len(a) != 2 or len(b) not in (2, 3):
            wanted = "[T, K] by [G, K, N], or [M, T] by [T, N]"
            raise ValueError(f"a has shape {a} and b has shape {b}, but a grouped product takes {wanted}")
        if name != "ids" and (len(self.table.shape) != 1 or self.table.shape != (b[:-2] or self.table.shape)):
            wanted = f"one element for each of b's {b[0]} matrices" if len(b) == 3 else "one axis"
            raise ValueError(f"{name} has shape {self.table.shape}, and needs {wanted}")
        if not 0 < (count := (b[:-2] or self.table.shape)[0]) <= MAX_GROUPS:
            raise ValueError(f"there are {count} groups, and a product takes 1 to {MAX_GROUPS}")
        super().__post_init__()
        for slot, factor, axis in zip("ab", self.factors[:2], (-2 if self.axis == M else -1, -2), strict=True):
            if factor.order:
                raise ValueError(f"{slot} has an order of K, which a grouped product does not take")
            is_cut = slot == "a" or self.axis == K
            if is_cut and any(each.block[axis] > 1 for each in (factor, *factor.qparams)):
                raise ValueError(f"{slot} has blocks along the axis that is cut into groups: dequantize it")

    @property
    def axis(self) -> int:
        return M if len(self.b.shape) == 3 else K

    @cached_property
    def _batch(self) -> tuple[int, ...]:
        return super()._batch or self.table.shape

    @cached_property
    def shape(self) -> tuple[int, ...]:
        rows = prod(self.slots.shape) if self.slots else (self.table if self.table_name == "ids" else self.a).shape[0]
        return (*self._batch[: self.axis == K], rows, self.b.shape[-1])

    def check_term(self, name: str, view: View) -> None:
        wanted = (*self._batch, self.shape[-1])
        if name != "bias":
            super().check_term(name, view)
        elif broadcast_shape(view.shape, wanted) != wanted:
            raise ValueError(f"bias has shape {view.shape}, which does not broadcast to a row for each group: {wanted}")

    def like_result(self, slot: str, view: View) -> Matrix:
        whole = (*self._batch, *self.shape[-2:])
        if slot == "bias":
            return Matrix.of(slot, view).broadcast((whole[0], whole[2])).with_axis(1).broadcast(whole)
        return super().like_result(slot, view).broadcast(whole)

    @cached_property
    def problem(self) -> Gemm:
        groups = Groups(self.axis, self.table_name, self.table.dtype, self.slots.shape[1] if self.slots else 0)
        table, slots = (
            Matrix.of(self.table_name, self.table).with_axis(0),
            Matrix.of("slots", self.slots) if self.slots else None,
        )
        return replace(super().problem, groups=groups, table=table, slots=slots)

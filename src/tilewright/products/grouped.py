"""Grouped products: many matrices that each meet a stretch of another, in one launch."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.arrays.view import View
from tilewright.matrix import Matrix
from tilewright.planning.grouped import GroupedRequest
from tilewright.problem import M
from tilewright.products.lists import listed_matmul
from tilewright.products.matmul import Matmul, translated
from tilewright.runtime.dispatch import run
from tilewright.targets.chips import Cpu
from tilewright.targets.launch import Launcher, Schedule, Values


class GroupedMatmul(Matmul):
    request: GroupedRequest

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A CPU can read the table without waiting, so it refuses a bad one. A replay would leave that out.
        self.is_resizable = not isinstance(self.target.chip, Cpu) or "ids" in self.views

    def requested(self, *fields: Any) -> GroupedRequest:
        self.refuse_quantised("sizes", "ends")
        name = next(name for name in ("sizes", "ends", "ids") if name in self.views)
        return GroupedRequest(*fields, table=self.views[name], table_name=name, slots=self.views.get("slots"))

    def around(self, launcher: Launcher) -> Launcher:
        if self.is_resizable:
            return launcher
        request, place = self.request, self.slots.index(self.request.table_name)
        whole = request.a.shape[request.axis != M]

        def checked(values: Values, stream: int) -> None:
            _check_table(request.table_name, _entries(values[place], request.table), whole)
            launcher(values, stream)

        return checked

    @property
    def outputs(self) -> Sequence[Matrix]:
        """The one matrix that the groups share, where they do."""
        return [each.part(0, 0, 1) if self.request.axis == M else each for each in super().outputs]

    def into(self, outputs: Sequence[Matrix]) -> Schedule:
        count = self.plan.asked.batch_shape
        if self.request.axis == M:
            outputs = [replace(x, shape=(*count, *x.shape[1:]), strides=(0, *x.strides[1:])) for x in outputs]
        return super().into(outputs)


def _entries(given: Any, view: View) -> np.ndarray[Any, Any]:
    """A call passes an array of NumPy's as it is, and another's address."""
    if isinstance(given, np.ndarray):
        return given
    first = np.frombuffer(memoryview((ctypes.c_char * view.dtype.size).from_address(given)), view.dtype.numpy)
    return as_strided(first, view.shape, (view.strides[0] * view.dtype.size,), writeable=False)


def _check_table(name: str, entries: np.ndarray[Any, Any], whole: int) -> None:
    listed = entries.tolist()
    sizes = [end - start for start, end in zip([0, *listed], listed, strict=False)] if name == "ends" else listed
    if min(sizes) < 0:
        place = sizes.index(min(sizes))
        rule = "ends start from 0 and never fall" if name == "ends" else "a size cannot be negative"
        raise ValueError(f"{name}[{place}] is {listed[place]}, but {rule}")
    if sum(sizes) > whole:
        raise ValueError(f"by {name} the groups come to {sum(sizes)}, but the axis that they cut has only {whole}")


def grouped_matmul(
    a: Any,
    b: Any,
    *,
    sizes: Any = None,
    ends: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    math: str = "default",
    split_k: int | None = None,
    batch_invariant: bool = False,
    instance: Any = None,
    target: str | None = None,
    stream: Any = None,
) -> Any:
    """Multiply each group of rows, or of K, by its own matrix. The other arguments are those of `matmul`.

    Args:
        a, b: [T, K] by [G, K, N] gives [T, N], whose rows past the last group are zeros. [M, T] by [T, N] gives
            [G, M, N]. Two lists of matrices give a list, and need neither `sizes` nor `ends`.
        sizes, ends: One of the two: an int32 or int64 array of the groups' lengths, or of where each ends. It lies
            beside `a`, and on a GPU the host never reads it.
        bias: [G, N] for a row for each group, or [N] for one that all share.
    """
    options = target, out_dtype, activation, math, split_k, batch_invariant, instance
    if isinstance(a, list | tuple) or isinstance(b, list | tuple):
        if sizes is not None or ends is not None:
            raise TypeError("lists of matrices have their own sizes: leave sizes and ends out")
        return listed_matmul(a, b, {"out": out, "c": c, "bias": bias}, (alpha, beta), options, stream)
    if (sizes is None) == (ends is None):
        raise TypeError("pass exactly one of sizes and ends, to say where the groups lie")
    arrays, numbers, kinds = translated(a, b, out, c, bias, alpha, beta)
    arrays |= {"sizes": sizes} if ends is None else {"ends": ends}
    return run(GroupedMatmul, arrays, numbers, (kinds, *options), stream)

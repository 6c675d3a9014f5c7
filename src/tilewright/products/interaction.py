"""DLRM's dot interaction and its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilewright.arrays.dtypes import as_dtype, bf16, f16, f32, f64
from tilewright.arrays.view import View
from tilewright.formats.format import Format
from tilewright.integers import round_up
from tilewright.kernels.interaction import instances_for
from tilewright.kernels.interaction.problem import MAX_SIDE, Interaction, Pairs
from tilewright.matrix import Matrix
from tilewright.planning.options import truth_value, whole_number
from tilewright.planning.ranking import Candidate
from tilewright.runtime.dispatch import describe, run
from tilewright.runtime.op import Op
from tilewright.targets.launch import Hazard, Launcher, Schedule, Values, plain

TYPES = (f16, bf16, f32, f64)
_MAX_PAD = 1 << 24


def dot_interaction(
    x: Any,
    sparse: Any = None,
    *,
    order: str = "lower",
    diagonal: bool = False,
    pad_to: int = 1,
    out: Any = None,
    instance: Any = None,
    target: str | None = None,
    stream: Any = None,
) -> Any:
    """For each sample: its dense vector, then the dot product of each pair of its features.

    Args:
        x: [batch, features, dim] with the dense vector first, or that [batch, dim] alone if `sparse` has the others.
            A NumPy, torch, CuPy, JAX or other DLPack array of f16, bf16, f32 or f64. Any strides work.
        sparse: [batch, features - 1, dim].
        order: "lower" gives the pairs (1, 0), (2, 0), (2, 1), ...; "upper" gives (0, 1), (0, 2), ..., as torchrec does.
        diagonal: Also pair each feature with itself.
        pad_to: Append zeros, up to a multiple of this width.
        instance: The kernel to use, "tile_16" or "tile_32"; by default it is chosen.
        out, target, stream: As for `matmul`.

    Returns:
        `out`, or a new contiguous [batch, dim + pairs + padding] of the same library and type as `x`.
    """
    arrays = {"x": x} if sparse is None else {"x": x, "sparse": sparse}
    if out is not None:
        arrays["out"] = out
    return run(InteractionOp, arrays, (), (target, order, diagonal, pad_to, instance), stream)


def dot_interaction_backward(
    x: Any,
    grad: Any,
    sparse: Any = None,
    *,
    order: str = "lower",
    diagonal: bool = False,
    pad_to: int = 1,
    out: Any = None,
    instance: Any = None,
    target: str | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The gradients of `dot_interaction(x, sparse)` with the same options, given `grad`, that of its result.

    `out` may be a pair of arrays for them.

    Returns:
        `grad_x`, [batch, features, dim], which comes through the pairs; and `grad_dense`, [batch, dim], which comes
        through the copy of the dense vector. That vector's whole gradient is `grad_x[:, 0] + grad_dense`.
    """
    arrays = {"x": x, "grad": grad} if sparse is None else {"x": x, "sparse": sparse, "grad": grad}
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError("out must be a pair of arrays: (grad_x, grad_dense)")
        arrays["grad_x"], arrays["grad_dense"] = out
    grad_x, grad_dense = run(InteractionOp, arrays, (), (target, order, diagonal, pad_to, instance), stream)
    return grad_x, grad_dense


def interaction_instances(
    x: Any,
    sparse: Any = None,
    *,
    grad: Any = None,
    all: bool = False,
    order: str = "lower",
    diagonal: bool = False,
    pad_to: int = 1,
    target: str | None = None,
) -> list[Candidate]:
    """As `instances`, for `dot_interaction` or, given `grad`, for `dot_interaction_backward`."""
    arrays = {name: each for name, each in {"x": x, "sparse": sparse, "grad": grad}.items() if each is not None}
    candidates = describe(InteractionOp, arrays, (target, order, diagonal, pad_to, None)).candidates
    return [each for each in candidates if all or each.supported]


class InteractionOp(Op):
    """It reads "x", and perhaps "sparse" and "grad"."""

    result_names, is_resizable = ("out", "grad_x", "grad_dense"), True

    def __init__(
        self,
        views: Mapping[str, View],
        formats: Mapping[str, Format],
        target: Any,
        order: Any = "lower",
        diagonal: Any = False,
        pad_to: Any = 1,
        instance: Any = None,
    ) -> None:
        super().__init__(views, formats, target)
        self.refuse_quantised(*views)
        x, sparse = views["x"], views.get("sparse")
        if not isinstance(order, str) or order not in ("lower", "upper"):
            raise ValueError(f"unknown order {order!r}: use 'lower', or 'upper' as torchrec does")
        if not 1 <= (pad_to := whole_number(pad_to, "pad_to")) <= _MAX_PAD:
            raise ValueError(f"pad_to must be from 1, for no padding, to {_MAX_PAD}, not {pad_to}")
        _check_features(x, sparse)
        batch, features, dim = x.shape[0], 1 + sparse.shape[1] if sparse else x.shape[1], x.shape[-1]
        if max(features, dim) > MAX_SIDE:
            raise ValueError(f"there are {features} features of dim {dim}, and each may be at most {MAX_SIDE}")
        pairs = Pairs(features, order == "upper", truth_value(diagonal, "diagonal"))
        flat = (batch, round_up(dim + pairs.count, pad_to))
        shapes = {"grad_x": (batch, features, dim), "grad_dense": (batch, dim)} if "grad" in views else {"out": flat}
        for name, view in views.items():
            if view.dtype is not x.dtype:
                raise TypeError(f"{name} is {view.dtype} but x is {x.dtype}: convert one of them")
            if view.shape != (wanted := {**shapes, "grad": flat}.get(name, view.shape)):
                raise ValueError(f"{name} has the shape {view.shape}, but x and the options call for {wanted}")
            if name in shapes:
                view.check_as_result(name)
        self.results = {
            name: View.contiguous(x.dtype, each, x.device) for name, each in shapes.items() if name not in views
        }
        if "grad" in views:
            self.finish = tuple
        arrays = {name: _matrix(name, view) for name, view in {**views, **self.results}.items()}
        whole = arrays.pop("x")
        arrays = {"dense": whole.part(1, 0, 1), "sparse": whole.part(1, 1, whole.shape[1])} | arrays
        self.problem = Interaction(pairs, pad_to, {name: each.broadcast(each.shape) for name, each in arrays.items()})
        self._instances = {each.name: each for each in instances_for(self.target.chip)}
        self.candidates = sorted(map(self._assess, self._instances), key=lambda each: each.seconds)
        self.choice = self._choose(getattr(instance, "name", instance))

    def _assess(self, name: str) -> Candidate:
        instance, given = self._instances[name], (self.problem, self.target.chip)
        reason = instance.refusal(*given)
        return Candidate(name, reason) if reason else Candidate(name, None, 1, instance.seconds(*given))

    def _choose(self, name: Any) -> Candidate:
        if not isinstance(name, str | None):
            raise TypeError(f"instance must be a name, {' or '.join(self._instances)}, not {name!r}")
        found = next((each for each in self.candidates if name is None or each.name == name.strip().lower()), None)
        if found is None:
            raise ValueError(f"the interaction has no instance '{name}': use {' or '.join(self._instances)}")
        if not found.supported:
            raise ValueError(f"the instance {found.name} does not support this interaction: {found.reason}")
        return found

    @property
    def schedule(self) -> Schedule:
        return self.into(self.outputs)

    @property
    def outputs(self) -> Sequence[Matrix]:
        return [matrix for name, matrix in self.problem.arrays.items() if name in self.result_names]

    def into(self, outputs: Sequence[Matrix]) -> Schedule:
        if all(0 in each.shape for each in outputs):
            return Schedule(())
        moved = {own.slot: other for own, other in zip(self.outputs, outputs, strict=True)}
        problem = replace(self.problem, arrays={**self.problem.arrays, **moved})
        return Schedule((self._instances[self.choice.name].launch(problem, self.target.chip),))

    @property
    def hazards(self) -> Sequence[Hazard]:
        """Of each result that the caller provides, with each array before it."""
        views = [*self.views.items()] * all(0 not in each.shape for each in self.outputs)
        given = ((name, view, views[:place]) for place, (name, view) in enumerate(views) if name in self.result_names)
        return [Hazard.between(other, x.span, name, view.span) for name, view, earlier in given for other, x in earlier]

    @cached_property
    def detour(self) -> Launcher:
        detour, (*_, grad_x, grad_dense) = super().detour, self.views.values()

        def checked(values: Values, stream: int) -> None:
            *_, at_x, at_dense = plain(values)
            if "grad" in self.views and grad_x.shares_memory(at_x, grad_dense, at_dense):
                raise ValueError("grad_x and grad_dense share memory: give each its own")
            detour(values, stream)

        return checked


def _check_features(x: View, sparse: View | None) -> None:
    as_dtype(x.dtype, "x", TYPES)
    if sparse is None:
        if len(x.shape) != 3:
            raise ValueError(f"x has the shape {x.shape}: pass [batch, features, dim], or [batch, dim] with sparse")
        if not x.shape[1]:
            raise ValueError(f"x has the shape {x.shape}, without features: the first must be the dense vector")
    elif len(x.shape) != 2:
        raise ValueError(f"x has the shape {x.shape}: beside sparse it must be the dense [batch, dim]")
    elif len(sparse.shape) != 3 or sparse.shape[::2] != x.shape:
        raise ValueError(f"sparse has the shape {sparse.shape}, but x calls for ({x.shape[0]}, features, {x.shape[1]})")


def _matrix(slot: str, view: View) -> Matrix:
    matrix = Matrix.of(slot, view)
    return matrix.with_axis(1) if len(view.shape) == 2 else matrix

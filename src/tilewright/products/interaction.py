"""DLRM's dot interaction and its gradient."""

from typing import Any

from tilewright.arrays.libraries import DLPack, Library, common_library
from tilewright.planning.interaction import InteractionRequest, InteractionRoutine
from tilewright.planning.ranking import Candidate
from tilewright.products.arguments import regular
from tilewright.products.operation import Arrays, Operation, run
from tilewright.targets.arguments import Values
from tilewright.targets.target import Launcher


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
    written = () if out is None else ("out",)
    return run(_Interaction, arrays, (target, order, diagonal, pad_to, instance), stream, written)[1][0]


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
    written = () if out is None else ("grad_x", "grad_dense")
    grad_x, grad_dense = run(_Interaction, arrays, (target, order, diagonal, pad_to, instance), stream, written)[1]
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
    library = common_library(arrays)
    taken = {
        name: library.borrow(each, 0, name) if isinstance(library, DLPack) else regular(library, each, name, None)
        for name, each in arrays.items()
    }
    candidates = _Interaction(library, taken, target, order, diagonal, pad_to, None).routine.candidates
    return [each for each in candidates if all or each.supported]


class _Interaction(Operation):
    def __init__(
        self, library: Library, arrays: Arrays, target: Any, order: Any, diagonal: Any, pad_to: Any, instance: Any
    ) -> None:
        super().__init__(library, arrays, target)
        request = InteractionRequest(self.views, order, diagonal, pad_to)
        self.routine = InteractionRoutine(request, instance, self.target)
        missing = (view for name, view in request.results.items() if name not in arrays)
        self.allocators += (library.allocator(view, arrays["x"]) for view in missing)

    def launcher(self, given: Values | None) -> Launcher:
        return self.routine.launcher if given is None else self.routine.launcher_for(given)

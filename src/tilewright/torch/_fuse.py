"""`tw.fuse` with gradients, as an operator that tracers can follow."""

import functools
import secrets
import weakref
from collections.abc import Callable, Sequence
from itertools import islice
from math import prod
from typing import Any, cast, overload

import torch
from torch import SymFloat, SymInt, Tensor
from torch.compiler import is_compiling

from tilewright.arrays.dtypes import ARRAY_TYPES, as_dtype
from tilewright.arrays.libraries import device_named
from tilewright.arrays.view import CPU, View
from tilewright.formats.array import QuantizedArray
from tilewright.fusion import fused as arrays
from tilewright.fusion.gradient import Gradient
from tilewright.fusion.program import Fixed, FusedOp
from tilewright.fusion.recording import LEAF, VIEWS, Node, Recorder, ancestry, replayed
from tilewright.runtime.operands import in_parts
from tilewright.torch import _autocast
from tilewright.torch._operator import PLAIN_KINDS, is_transformed, is_watched, needs_gradient, register_flops
from tilewright.torch._weights import flattened, restored

_TENSOR, _NUMBER, _QUANTISED, _FIXED = "tensor", "number", "quantised", "fixed"
_Outline = tuple[tuple[Any, ...], ...]  # for each argument its kind, and what is fixed of it
_NAMED = weakref.WeakValueDictionary[str, Any]()  # functions and their programs, for the operator and the compiler


class _Values(list[Any]):
    """What a program returns. `tw.fuse` rebuilds it from its class, so each trace makes one with its own facts."""

    container: Any  # the class that the user's function returned, or None for one value
    results: int  # those after them are kept for the gradient


class _Program:
    """A function of traced values, in the order of its outline. Operators name one by a string."""

    def __init__(self, function: Any, outline: _Outline, options: Any, needs_grad: tuple[bool, ...] = ()) -> None:
        """One that knows which tensors need gradients also returns the products that those read."""
        self.function, self.outline, self.options, self.needs_grad = function, outline, options, needs_grad
        owners = [at for at, (kind, *facts) in enumerate(outline) for _ in range(_tensors_of(kind, *facts))]
        self.wanted = [owners[at] for at, needs in enumerate(needs_grad) if needs]
        # A compiler's caches outlive the process, and know a program only by this name.
        self.name = f"{getattr(function, '__name__', 'function')} {secrets.token_hex(8)}"
        _NAMED[self.name], self._derived = self, dict[object, _Program]()
        self.fused = arrays.fuse(self._traced, **options)
        self.latest, self.shapes_of = _Values, tuple[int, ...]()  # a gradient has the shapes of some of its tensors

    def _traced(self, *values: Any) -> Any:
        recorder = Recorder(self.function, values)
        return self._listed(recorder)(replayed(self._roots(recorder), zip(recorder.leaves, values, strict=True)))

    def _roots(self, recorder: Recorder) -> list[Node]:
        return recorder.results + (Gradient(recorder, self.wanted).kept if self.wanted else [])

    def _listed(self, recorder: Recorder) -> type[_Values]:
        container = type(recorder.returned) if isinstance(recorder.returned, tuple | list) else None
        return type("_Values", (_Values,), {"container": container, "results": len(recorder.results)})

    def values(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any]:
        left, others = iter(tensors), iter(numbers)
        return [
            next(left) if kind == _TENSOR else next(others) if kind == _NUMBER else _weight(left, *facts)
            for kind, *facts in self.outline
        ]

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        self.latest = type(made := self.fused(*self.values(tensors, numbers)))
        return [*made]

    def keeping(self, needs_grad: Sequence[bool]) -> "_Program":
        """The program of the same results for training, given which tensors need gradients."""
        if (key := (*needs_grad,)) not in self._derived:
            self._derived[key] = _Program(self.function, self.outline, self.options, key)
        return self._derived[key]

    def gradient(self, seeds: int, kept: int) -> "_Program":
        """It takes these arguments, then the results' gradients, and then the products that were kept, or none."""
        if (key := ("gradient", seeds, kept)) not in self._derived:
            function, wanted, count = self.function, self.wanted, len(self.outline)

            def gradient(*values: Any) -> list[Any]:
                graph = Gradient(recorder := Recorder(function, values[:count]), wanted)
                nodes = [*recorder.leaves, *graph.seeds, *(graph.kept if kept else ())]
                return replayed(graph.results, zip(nodes, values, strict=True))

            # The forward products' instances and splits may not suit these.
            options = {name: self.options[name] for name in ("target", "math") if name in self.options}
            self._derived[key] = made = _Program(gradient, self.outline + ((_TENSOR,),) * (seeds + kept), options)
            made.shapes_of = (*(at for at, needs in enumerate(self.needs_grad) if needs),)
        return self._derived[key]

    def recorded(self, tensors: Sequence[Tensor], numbers: Sequence[Any], *, on_symbols: bool) -> list[Node]:
        """The nodes of what `run` returns, for tensors that may have no memory. It traces their present sizes."""
        given, roots = self.values(tensors, numbers), list[Node]()

        def traced(*values: Any) -> Any:
            shapes = [getattr(each, "shape", ()) for each in given]
            recorder = _Measuring(self.function, values, shapes) if on_symbols else Recorder(self.function, values)
            self.latest, roots[:] = self._listed(recorder), self._roots(recorder)
            return []

        fused, named = arrays.fuse(traced), {f"argument {at + 1}": each for at, each in enumerate(given)}
        held = {name: each for name, each in named.items() if isinstance(each, Tensor | QuantizedArray)}
        formats = {name: each.format for name, each in held.items() if isinstance(each, QuantizedArray)}
        kinds = ((name, None if name in held else type(_hint(each))) for name, each in named.items())
        FusedOp({name: _view(each) for name, each in in_parts(held).items()}, formats, weakref.ref(fused), (), *kinds)
        return roots


def _tensors_of(kind: str, *facts: Any) -> int:
    count: int = facts[0] if kind == _QUANTISED else kind == _TENSOR
    return count


def _weight(tensors: Any, count: int, format: str) -> Any:
    return restored(None, [*islice(tensors, count)], format, False)


def _hint(given: Any) -> Any:
    """With each symbol as the number that it stands for in this call."""
    if isinstance(given, slice):
        return slice(*map(_hint, (given.start, given.stop, given.step)))
    if isinstance(given, tuple):
        return (*map(_hint, given),)
    if isinstance(given, SymInt | SymFloat):
        return (int if isinstance(given, SymInt) else float)(given if given.node.hint is None else given.node.hint)
    return given


def _view(tensor: Tensor) -> View:
    device = device_named(tensor.device) if tensor.is_cuda else CPU
    return View(as_dtype(tensor.dtype, "an argument", ARRAY_TYPES), _hint(tensor.shape), _hint(tensor.stride()), device)


class _Measuring(Recorder):
    """torch works out the shapes, on tensors without memory."""

    def __init__(self, function: Any, arguments: Sequence[Any], shapes: Sequence[Any]) -> None:
        self._shapes = iter(shapes)
        super().__init__(function, arguments)

    def value_of(self, operand: Any) -> Any:
        return operand.value if isinstance(operand, Node) else _hint(operand)

    def shape_of(self, node: Node) -> tuple[Any, ...]:
        if node.name == LEAF:
            return (*next(self._shapes),)
        if node.name not in (*VIEWS, "matmul"):
            return (*torch.broadcast_shapes(*(each.shape for each in node.parts)),)
        first, *others = (torch.empty(x.shape, device="meta") if isinstance(x, Node) else x for x in node.operands)
        if node.name == "matmul":
            return (*(first @ others[0]).shape,)
        if node.name == "T":
            return (*(first.mT.shape if node.is_quantised else first.shape[::-1]),)
        try:
            return (*VIEWS[node.name](first, *others).shape,)
        except ValueError:  # torch has no negative steps, so the sizes are fixed
            for size in (size for leaf in self.leaves for size in leaf.shape):
                int(size)
            return node.sizes


def _program(name: str) -> _Program:
    if (program := _NAMED.get(name)) is None:
        raise RuntimeError(f"the fused function '{name}' is gone: it must be kept, and does not outlive its process")
    return cast(_Program, program)


_SCHEMA = "(Tensor[] tensors, Scalar[] numbers, str program) -> Tensor[]"


@torch.library.custom_op("tilewright::fused", mutates_args=(), schema=_SCHEMA)  # type: ignore[untyped-decorator]
def _operator(tensors: list[Tensor], numbers: list[Any], program: str) -> list[Tensor]:
    return _program(program).run(tensors, numbers)


@_operator.register_fake  # type: ignore[untyped-decorator]
def _(tensors: list[Tensor], numbers: list[Any], name: str) -> list[Tensor]:
    if (program := _program(name)).shapes_of:
        return [tensors[at].new_empty(tensors[at].shape) for at in program.shapes_of]
    nodes = program.recorded(tensors, numbers, on_symbols=True)
    return [tensors[0].new_empty(each.shape, dtype=getattr(torch, each.typed.dtype.long_name)) for each in nodes]


def _flops(tensors: list[Tensor], numbers: list[Any], name: str, out_val: object) -> int:
    nodes = ancestry(_program(name).recorded(tensors, numbers, on_symbols=False))
    return sum(2 * prod(each.sizes) * each.operands[0].sizes[-1] for each in nodes if each.name == "matmul")


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    tensors, ctx.numbers, name = inputs
    ctx.program, ctx.needs = _program(name), (*(each.requires_grad for each in tensors),)
    results, kept = output[: ctx.program.latest.results], output[ctx.program.latest.results :]
    ctx.save_for_backward(*tensors, *kept)
    ctx.mark_non_differentiable(*kept, *(each for each in results if not each.is_floating_point()))
    ctx.set_materialize_grads(False)
    ctx.seeds = [(at, each.shape, each.dtype) for at, each in enumerate(results) if each.is_floating_point()]


def _gradients(ctx: Any, grads: Sequence[Any]) -> list[Tensor | None]:
    saved, count = ctx.saved_tensors, len(ctx.needs)
    program, kept = ctx.program, saved[count:]
    if program.needs_grad != ctx.needs:  # it was traced for other gradients, or none
        program, kept = program.keeping(ctx.needs), ()
    if torch.is_grad_enabled():  # a second derivative has to pass through the products
        kept = ()
    seeds = [
        saved[0].new_zeros((), dtype=dtype).expand(shape) if grads[at] is None else grads[at]
        for at, shape, dtype in ctx.seeds
    ]
    backward = program.gradient(len(seeds), len(kept))
    found = iter(_called(backward, [*saved[:count], *seeds, *kept], ctx.numbers)[0])
    return [next(found) if needs else None for needs in ctx.needs]


# An empty list of numbers is taken for one of tensors.
_operator.register_autograd(
    lambda ctx, grads: (_gradients(ctx, grads), None if ctx.numbers else [], None), setup_context=_keep
)
register_flops(torch.ops.tilewright.fused, _flops)


class _FusedFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, program: _Program, numbers: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        _keep(ctx, (tensors, numbers, program.name), output := program.run(tensors, numbers))
        return (*output,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grads)


def _called(program: _Program, tensors: list[Tensor], numbers: list[Any]) -> tuple[list[Tensor], type[_Values]]:
    if is_transformed():
        raise TypeError("a fused function has no forward-mode derivative, and torch.func cannot transform it")
    if trains := torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        program = program.keeping([each.requires_grad for each in tensors])
    if is_watched() or not all(type(each) in PLAIN_KINDS and not each.is_meta for each in tensors):
        made = _operator(tensors, numbers, program.name)
    else:
        made = _FusedFunction.apply(program, numbers, *tensors) if trains else program.run(tensors, numbers)
    return [*made], program.latest


class TorchFused:
    """A function that `tw.torch.fuse` has wrapped."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._plain = arrays.fuse(function, **options)
        functools.update_wrapper(self, function)
        self._function, self._options, self._programs = function, options, dict[object, _Program]()
        self._name = secrets.token_hex(8)
        _NAMED[self._name] = self
        self.explain, self.assembly = (torch.no_grad()(each) for each in (self._plain.explain, self._plain.assembly))

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __deepcopy__(self, memo: object) -> "TorchFused":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`torch.compile` traces this."""
        tensors, numbers = [], []
        outline: list[tuple[Any, ...]] = []
        for each in (*args, *kwargs.values()):
            if isinstance(each, Tensor):
                tensors.append(_cast(each))
                outline.append((_TENSOR,))
            elif isinstance(each, QuantizedArray):
                _, parts, format = flattened(each, "an argument")
                tensors += parts
                outline.append((_QUANTISED, len(parts), format))
            elif isinstance(each, (int, float, SymInt, SymFloat)) and not isinstance(each, bool):
                numbers.append(each)
                outline.append((_NUMBER,))
            else:
                outline.append((_FIXED, each))
        if not is_compiling() and not (tensors and (needs_gradient(*tensors) or _is_special(tensors))):
            return self._plain(*args, **kwargs)  # which also serves a call inside another fused function
        if is_compiling():
            needs_grad = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
            name = _name_for(self._name, (*outline,), (*kwargs,), (*needs_grad,))
            made = torch.ops.tilewright.fused(tensors, numbers, name)
            layout = getattr(self, _note_layout(self._name, name))
        else:
            made, layout = _called(self._program((*outline,), (*kwargs,)), tensors, numbers)
        if (container := layout.container) is None:
            return made[0]
        return container(*made[: layout.results]) if hasattr(container, "_make") else container(made[: layout.results])

    def _program(self, outline: _Outline, keywords: tuple[str, ...]) -> _Program:
        fixed = {at: _fixed(at, each[1]) for at, each in enumerate(outline) if each[0] == _FIXED}
        key = (*(fixed.get(at, each) for at, each in enumerate(outline)),), keywords
        if key not in self._programs:
            function, positional = self._function, len(outline) - len(keywords)

            def call(*values: Any) -> Any:
                others = iter(values)
                given = [fixed[at].value if at in fixed else next(others) for at in range(len(outline))]
                return function(*given[:positional], **dict(zip(keywords, given[positional:], strict=True)))

            call.__name__ = getattr(function, "__name__", "function")
            self._programs[key] = _Program(call, (*(x for x in outline if x[0] != _FIXED),), self._options)
        return self._programs[key]


def _cast(tensor: Tensor) -> Tensor:
    if not (device := _autocast.region(tensor)):
        return tensor
    return _autocast.cast(tensor, device) if is_compiling() else _autocast.cached_cast(tensor, device)


def _is_special(tensors: Sequence[Tensor]) -> bool:
    is_plain = all(type(each) in PLAIN_KINDS and not each.is_meta for each in tensors)
    return not is_plain or is_watched() or _autocast.region(tensors[0]) is not None


def _fixed(place: int, given: Any) -> Fixed:
    name = f"argument {place + 1}"
    value, kind = arrays.sorted_out(name, given)
    if kind is None:
        raise TypeError(f"{name} must be a torch tensor, not {type(given).__name__}")
    return kind if isinstance(kind, Fixed) else Fixed(value, (kind, repr(value)))  # NumPy's scalars, and complex ones


def _name_for(owner: str, outline: _Outline, keywords: tuple[str, ...], needs_grad: tuple[bool, ...]) -> str:
    program: _Program = _NAMED[owner]._program(outline, keywords)
    return (program.keeping(needs_grad) if any(needs_grad) else program).name


def _note_layout(owner: str, name: str) -> str:
    """The compiler has just asked for its shapes. It can rebuild a named tuple only if it reads the class itself."""
    latest = _program(name).latest
    vars(_NAMED[owner]).setdefault(attribute := f"_layout_{id(latest.container)}_{latest.results}", latest)
    return attribute


# What torch.compiler.assume_constant_result does, without its import of the whole compiler.
_name_for._dynamo_marked_constant = _note_layout._dynamo_marked_constant = True  # type: ignore[attr-defined]


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> TorchFused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], TorchFused]: ...


def fuse(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`tw.fuse` for tensors, with gradients that are fused too. It takes the same options, and serves as a decorator.

    Training keeps the arguments, and those of the function's products that the gradient reads. All else is computed
    again inside the gradient's kernels.
    """
    if function is None:
        arrays.fuse(**options)  # which checks them
        return functools.partial(TorchFused, **options)
    return TorchFused(function, **options)

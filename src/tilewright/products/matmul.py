"""`matmul`, and the functions that show how it would run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from numbers import Complex
from typing import Any

from numpy import ndarray

from tilewright.arrays.dtypes import RESULT_TYPES, as_dtype
from tilewright.arrays.recognising import library_of
from tilewright.arrays.view import View
from tilewright.float_mode import in_ieee_mode
from tilewright.formats.array import QuantizedArray
from tilewright.formats.format import Format
from tilewright.planning.options import Options
from tilewright.planning.ranking import Candidate
from tilewright.planning.request import Number, Request, kind_of
from tilewright.products import log
from tilewright.products.symmetric import SAME_ADDRESS, may_be_symmetric, symmetric_schedule
from tilewright.runtime import dispatch, operands
from tilewright.runtime.dispatch import describe, find, ready, remember, run, stream_for
from tilewright.runtime.explain import explain
from tilewright.runtime.op import GemmOp
from tilewright.runtime.operands import as_number, described, in_parts
from tilewright.runtime.plan import Plan
from tilewright.runtime.resizing import launcher_of
from tilewright.targets.host import threads
from tilewright.targets.launch import Hazard, Launcher, Values, plain

_PLANNED: Any = object()  # stands for the value that the plan was made with
_ONE, _DEFAULT = 1, "default"  # equal objects that are not these only take the longer way
_TERMS = ("c", "bias", "alpha", "beta")
_OPTIONS = ("target", "out_dtype", "activation", "math", "split_k", "batch_invariant", "instance")


class Matmul(GemmOp):
    """`kinds` has the name and the kind of each term that is passed by value."""

    gives_scalars = True

    def __init__(
        self,
        views: Mapping[str, View],
        formats: Mapping[str, Format],
        kinds: tuple[tuple[str, Number], ...],
        target: Any,
        out_dtype: Any,
        activation: Any,
        *options: Any,
    ) -> None:
        super().__init__(views, formats, target)
        self.refuse_quantised("out", *_TERMS)
        self.numbers, given = [name for name, _ in kinds], {"alpha": Number.ONE, **dict(kinds), **views}
        out_dtype = None if out_dtype is None else as_dtype(out_dtype, "out_dtype", RESULT_TYPES)
        (a, of_a), (b, of_b), terms = self.operand("a"), self.operand("b"), map(given.get, _TERMS)
        self.request = self.requested(a, b, views.get("out"), *terms, out_dtype, activation, (of_a, of_b))
        self.plan = Plan(self.request.problem, Options.checked(*options), self.target)
        self.is_resizable = not log.PATH
        if "out" not in views:
            self.results["out"] = self.request.out

    def requested(self, *fields: Any) -> Request:
        return Request(*fields)

    @property
    def hazards(self) -> Sequence[Hazard]:
        return (*super().hazards, SAME_ADDRESS) if self._may_be_symmetric else super().hazards

    @property
    def _may_be_symmetric(self) -> bool:
        return not self.formats and may_be_symmetric(self.plan)

    @cached_property
    def detour(self) -> Launcher:
        overlaps, aside = super().hazards, lambda values, stream: self.through_workspace(values, stream)
        symmetric = cache(lambda: self.target.prepare(symmetric_schedule(self.plan), self.slots, overlaps, aside))

        def choose(values: Values, stream: int) -> None:
            a, b = plain(values[:2])
            return (symmetric() if a == b else aside)(values, stream)

        return choose if self._may_be_symmetric else aside

    def around(self, launcher: Launcher) -> Launcher:
        return log.logged(launcher, self.request, self.plan.options.math, self.slots) if log.PATH else launcher


def translated(
    a: Any, b: Any, out: Any, c: Any, bias: Any, alpha: Any, beta: Any
) -> tuple[dict[str, Any], Values, Values]:
    """The arrays by name, the numbers, and their kinds."""
    arrays = {"a": a, "b": b} if out is None else {"a": a, "b": b, "out": out}
    if c is None and bias is None and beta is None and type(alpha) is int and alpha == 1:
        return arrays, (), ()
    return _with_terms(arrays, (c, bias, alpha, beta))


@in_ieee_mode
def _with_terms(arrays: dict[str, Any], terms: Values) -> tuple[dict[str, Any], Values, Values]:
    numbers: Values = ()
    kinds: Values = ()
    for name, given in zip(_TERMS, terms):  # noqa: B905, as a keyword would slow it
        if given is None:
            if name == "alpha":
                raise TypeError("alpha must be a number, or an array that holds one, not None")
        elif (number := float(given) if type(given) in (float, int) else as_number(given)) is None:
            arrays[name] = given
        else:
            numbers += (number,)
            kinds += ((name, kind_of(number)),)
    return arrays, numbers, kinds


def matmul(
    a: Any,
    b: Any,
    *,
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
    instance: Candidate | str | None = None,
    target: str | None = None,
    stream: Any = None,
) -> Any:
    """Compute `activation(alpha * a @ b + beta * c + bias)` where the arrays live.

    Shapes, vectors and batches follow `numpy.matmul`, and any strides work. Sums and the epilogue stay in
    f32 (f64 if a factor is, int32 for two int8) and are rounded once.

    Args:
        a, b: NumPy, torch, CuPy, JAX or other DLPack arrays of floats from fp4 to f64, complex numbers or int8;
            or `Quantized` ones.
        out: Where the result goes. It may be `c`, and may overlap `a` or `b`.
        out_dtype: The result's type; by default `out`'s, or else the one that holds both factors' types.
            Two int8 give int32, and other factors of a byte bf16.
        alpha, beta: Numbers, or arrays of one element. A zero means that its term is not read.
            `beta` is 1 when there is a `c`.
        c, bias: Arrays that broadcast to the result, or numbers.
        activation: "relu", "gelu", "gelu_tanh", "silu" or "sigmoid".
        math: "default" or "ieee"; "tf32", "bf16" and "fast" allow less accurate products.
        split_k: The number of slices to cut K into; by default it is chosen.
        batch_invariant: Make a row's bits independent of the rows that it is computed with.
        instance: The kernel to use: one of `instances(a, b)`, or its name.
        target: "cpu:avx2" for an instruction set, or "sim:gfx942" to run a GPU's kernel in the simulator.
        stream: A CUDA stream; by default torch's or CuPy's current one.

    Returns:
        `out`, or a new contiguous array of the same library as `a`. Two NumPy vectors give a scalar.
    """
    if (
        type(a) is ndarray
        and out_dtype is activation is c is split_k is bias is instance is beta is target is stream is None
        and alpha is _ONE
        and math is _DEFAULT
        and batch_invariant is False
    ):  # The general way takes twice as long as NumPy does over a small product.
        signature = operands.of_plain_numpy(values := (a, b) if out is None else (a, b, out))
        if shortcut := ready.get(signature) or _shortcut(signature, len(values)):
            launcher, allocate = shortcut
            launcher((a, b, out := allocate()) if allocate else values, 0)
            return out
    arrays, numbers, kinds = translated(a, b, out, c, bias, alpha, beta)
    settings = (kinds, target, out_dtype, activation, math, split_k, batch_invariant, instance)
    return run(Matmul, arrays, numbers, settings, stream)


def _shortcut(signature: bytes | None, count: int) -> tuple[Launcher, Callable[[], Any] | None] | None:
    """For NumPy arrays without options, once the general way has seen their like."""
    settings = (), None, None, None, _DEFAULT, None, False, None
    prepared = ready.get((Matmul, settings, signature, *("a", "b", "out")[:count]))
    if prepared is None or prepared.finish is not Matmul.finish:  # which turns a result without axes into a scalar
        return None
    return remember(signature, (prepared.compiled(), next(iter(prepared.allocators), None)))


class _Planned(Matmul):
    """Its first setting is the factors that it was planned for, and the choice, which a tuning file may change."""

    def __init__(self, views: Any, formats: Any, planned: tuple[str, ...], *settings: Any) -> None:
        super().__init__(views, formats, *settings)
        self.is_resizable = False
        for name, was, now in zip("ab", planned[:2], _factors(self), strict=True):
            if was != now:
                raise ValueError(f"this plan is for {name} as {was}, not {now}: make another, or use tw.matmul")


def _factors(op: Matmul) -> tuple[str, ...]:
    return tuple(f"{x.dtype.plain} of shape {x.shape} on {x.device}" for x in (op.request.a, op.request.b))


class MatmulPlan:
    """A product whose shapes, types and options are fixed, and whose kernel is compiled. Made by `plan`.

    Calls may pass other arrays of the same shapes and types. `c`, `bias`, `alpha`, `beta` and `stream` are those
    that it was made with, unless a call passes others.
    """

    def __init__(self, a: Any, b: Any, **options: Any) -> None:
        op, self._terms, (target, _, *others) = _describe(a, b, **options)
        self._plan, self._stream, self._factors = op.plan, options.get("stream"), (*_factors(op), repr(op.plan.choice))
        self._scalings = op.request.scalings
        self._options = (target, op.request.out.dtype.plain, *others)
        self._launcher = launcher_of(op)  # which compiles the kernel, and keeps it loaded

    def _call(self, a: Any, b: Any, out: Any, terms: Values) -> tuple[dict[str, Any], Values, Values]:
        if terms[0] is terms[1] is terms[2] is terms[3] is _PLANNED:
            terms = self._terms
        else:
            terms = tuple(old if new is _PLANNED else new for new, old in zip(terms, self._terms, strict=True))
        arrays, numbers, kinds = translated(a, b, out, *terms)
        return arrays, numbers, (self._factors, kinds, *self._options)

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        c: Any = _PLANNED,
        bias: Any = _PLANNED,
        alpha: Any = _PLANNED,
        beta: Any = _PLANNED,
        stream: Any = None,
    ) -> Any:
        arrays, numbers, settings = self._call(a, b, out, (c, bias, alpha, beta))
        return run(_Planned, arrays, numbers, settings, self._stream if stream is None else stream)

    def bind(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        c: Any = _PLANNED,
        bias: Any = _PLANNED,
        alpha: Any = _PLANNED,
        beta: Any = _PLANNED,
        stream: Any = None,
    ) -> Callable[[], Any]:
        """A function that repeats this call on whatever the arrays then hold, and returns the same `out` each time.

        It keeps the arrays alive. A tensor that is given other memory is followed there, and checked again.
        """
        terms = dict(zip(_TERMS, (c, bias, alpha, beta), strict=True))
        arrays, numbers, settings = self._call(a, b, out, (*terms.values(),))
        stream, unbound = self._stream if stream is None else stream, partial(self, a, b, stream=stream, **terms)
        if (library := library_of(a.data if isinstance(a, QuantizedArray) else a, "a")).is_lent:
            return partial(unbound, out=out)
        described(library, arrays)  # which refuses those that would have to be copied
        if out is None:
            prepared = find(_Planned, arrays, settings, stream)[0]
            allocate, device = prepared.allocators[0], prepared.op.device
            out = allocate() if stream is None else library.allocate_on(stream_for(stream, device), device, allocate)
        prepared, _, addresses = find(_Planned, arrays := arrays | {"out": out}, settings, stream)
        planned = dict(zip(_TERMS, self._terms, strict=True))
        by_value = (planned[name] if terms[name] is _PLANNED else terms[name] for name in prepared.op.numbers)
        if stream is not None or not all(isinstance(given, Complex) for given in by_value):
            return partial(unbound, out=out)  # which minds the stream, and reads again a scalar that is a host array
        parts, values, address = [*in_parts(arrays).values()], addresses + numbers, library.address
        movable = parts if library.moves_arrays else []
        launcher, current_stream, places = prepared.compiled(), prepared.current_stream, [*map(address, movable)]
        watcher, note_write = library.watcher, library.note_write

        def bound(_pins: object = tuple(map(library.pin, parts))) -> Any:
            if movable and (watcher() or [*map(address, movable)] != places):
                return unbound(out=out)
            launcher(values, current_stream())
            note_write(out)
            return out

        return bound

    @property
    def instance(self) -> Candidate | None:
        """The kernel that was chosen, with its `name` and `split_k`; None if the result is empty."""
        return self._plan.choice

    def explain(self) -> str:
        """The choice, the runners-up, where quantised factors are decoded, and the roofline."""
        return explain(self._plan, self._scalings)

    def assembly(self) -> str:
        """The generated code: PTX for an NVIDIA GPU, assembly for a CPU, LLVM IR in the simulator."""
        return self._plan.assembly()


def _describe(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = None,
    c: Any = None,
    bias: Any = None,
    stream: Any = None,
    **others: Any,
) -> tuple[Matmul, Values, Values]:
    """What `matmul` would do with these arguments; and its terms and options among them."""
    if unknown := sorted(set(others) - set(_OPTIONS)):
        raise TypeError(f"unknown option '{unknown[0]}': the options are those of tw.matmul")
    options = tuple(others.get(name, (matmul.__kwdefaults__ or {})[name]) for name in _OPTIONS)
    arrays, _, kinds = translated(a, b, out, *(terms := (c, bias, alpha, beta)))
    return describe(Matmul, arrays, (kinds, *options), stream), terms, options


def plan(a: Any, b: Any, **options: Any) -> MatmulPlan:
    """Choose and compile the kernel for `matmul(a, b, **options)`, without computing anything."""
    return MatmulPlan(a, b, **options)


def instances(a: Any, b: Any, *, all: bool = False, **options: Any) -> list[Candidate]:
    """The kernels that support `matmul(a, b, **options)`, best first by the model.

    Each has a `name`, a `split_k`, and the `seconds` that it is ranked by: the model's estimate, plus a `penalty` if
    it suits so few sizes that using it is likely to cost a compile. With `all`, those that do not support the product
    follow: they are not `supported`, and have a `reason`.
    """
    return [each for each in _describe(a, b, **options)[0].plan.candidates if all or each.supported]


def get_num_threads() -> int:
    """The threads that a product on the CPU may use."""
    return threads.thread_count()


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads on the CPU; None goes back to TILEWRIGHT_NUM_THREADS, or one for each core."""
    threads.set_thread_limit(count)
    dispatch.forget()  # work was cut up for the old number

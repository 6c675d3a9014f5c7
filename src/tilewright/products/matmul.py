"""The public functions."""

from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

from tilewright.arrays.libraries import IrregularArrayError, library_of
from tilewright.planning.explain import explain
from tilewright.planning.ranking import Candidate
from tilewright.products.arguments import regular
from tilewright.products.dispatch import (
    EXTRA_NAMES,
    NO_EXTRAS,
    ON_NEW_THREAD_COUNT,
    Call,
    Dispatcher,
    Extras,
    Settings,
    arrays_among,
    borrow,
    converted,
    unwrap,
)
from tilewright.targets.host import threads

_dispatcher = Dispatcher()
_PLANNED: Any = object()  # stands for the value that the plan was made with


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
    plain = c is None and bias is None and beta is None and type(alpha) is int and alpha == 1
    extras = None if plain else (c, bias, alpha, beta, None, None)
    settings = (out_dtype, activation, math, split_k, batch_invariant, instance, target)
    try:
        return _dispatcher.run(a, b, out, extras, settings, stream)
    except IrregularArrayError:
        return _run_on_copies(_dispatcher, a, b, out, extras, settings, stream)


def _regular(a: Any, b: Any, out: Any, extras: Extras, stream: Any) -> tuple[Any, Any, Any, Extras]:
    if (library := library_of(a, "a")).is_lent:
        return a, b, out, extras
    return converted(lambda x, name: regular(library, x, name, stream, is_result=name == "out"), a, b, out, extras)


def _run_on_copies(
    dispatcher: Dispatcher, a: Any, b: Any, out: Any, extras: Extras, settings: tuple[Any, ...], stream: Any
) -> Any:
    a, b, extras, settings = unwrap(a, b, extras, settings)
    a, b, target, extras = _regular(a, b, out, extras, stream)
    result = dispatcher.run(a, b, target, extras, settings, stream)
    if target is out:
        return result
    out[...] = result
    return out


class Plan:
    """A product whose shapes, types and options are fixed, and whose kernel is compiled. Made by `plan`.

    Calls may pass other arrays of the same shapes and types. `c`, `bias`, `alpha`, `beta` and `stream` are those
    that it was made with, unless a call passes others.
    """

    def __init__(self, a: Any, b: Any, **options: Any) -> None:
        self._call, self._extras, self._settings = _describe(a, b, **options)
        self._stream = options.get("stream")
        is_plain = all(given is default for given, default in zip(self._extras, NO_EXTRAS, strict=True))
        self._usual_extras = None if is_plain else self._extras
        self._settings = self._settings._replace(out_dtype=self._call.request.out.dtype.plain)
        self._dispatcher = Dispatcher(vet=self._vet)
        _ = self._call.routine.launcher

    def _vet(self, call: Call) -> None:
        planned, given = self._call.request, call.request
        for name in ("a", "b"):
            was, now = (
                f"{v.dtype.plain} of shape {v.shape} on {v.device}" for v in (planned.views[name], given.views[name])
            )
            if was != now:
                raise ValueError(f"this plan is for {name} as {was}, not {now}: make another, or use tw.matmul")

    def _merged(self, c: Any, bias: Any, alpha: Any, beta: Any) -> Extras:
        given = (c, bias, alpha, beta, None, None)
        return tuple(old if new is _PLANNED else new for new, old in zip(given, self._extras, strict=True))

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
        extras = self._usual_extras if c is bias is alpha is beta is _PLANNED else self._merged(c, bias, alpha, beta)
        stream = self._stream if stream is None else stream
        try:
            return self._dispatcher.run(a, b, out, extras, self._settings, stream)
        except IrregularArrayError:
            return _run_on_copies(self._dispatcher, a, b, out, extras, self._settings, stream)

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
        extras, stream = self._merged(c, bias, alpha, beta), self._stream if stream is None else stream
        a, b, extras, settings = unwrap(a, b, extras, self._settings)
        library, run = library_of(a, "a"), self._dispatcher.run
        if library.is_lent:
            return partial(run, a, b, out, extras, settings, stream)
        call, launcher, values, result = self._dispatcher.stage(library, a, b, out, extras, settings, stream)
        arrays, unbound = arrays_among(a, b, result, extras), partial(run, a, b, result, extras, settings, stream)
        by_value = (given for name, given in zip(EXTRA_NAMES, extras, strict=True) if name not in arrays)
        if stream is not None or not all(isinstance(given, Number | None) for given in by_value):
            return unbound  # which minds the stream, and reads again a scalar that is an array on the host
        address, current_stream, note_write = library.address, call.current_stream, library.note_write
        movable = [*arrays.values()] if library.moves_arrays else []
        addresses, watcher = [*map(address, movable)], library.watcher

        def bound(_pins: object = tuple(map(library.pin, arrays.values()))) -> Any:
            if movable and (watcher() or [*map(address, movable)] != addresses):
                return unbound()
            launcher(values, current_stream())
            note_write(result)
            return result

        return bound

    @property
    def instance(self) -> Candidate | None:
        """The kernel that was chosen, with its `name` and `split_k`; None if the result is empty."""
        return self._call.routine.choice

    def explain(self) -> str:
        """The choice, the runners-up and the roofline."""
        return explain(self._call.routine)

    def assembly(self) -> str:
        """The generated code: PTX for an NVIDIA GPU, assembly for a CPU, LLVM IR in the simulator."""
        return self._call.routine.assembly()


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
) -> tuple[Call, tuple[Any, ...], Settings]:
    """The call that `matmul` would make for these arguments."""
    names, defaults = Settings._fields[:-1], matmul.__kwdefaults__ or {}
    if unknown := sorted(set(others) - set(names)):
        raise TypeError(f"unknown option '{unknown[0]}': the options are those of tw.matmul")
    extras = (c, bias, alpha, beta, None, None)
    settings = Settings(*(others.get(name, defaults[name]) for name in names))
    a, b, with_scales, encoded = unwrap(a, b, extras, settings)
    library = library_of(a, "a")
    arguments = borrow(library, *_regular(a, b, out, with_scales, stream), stream)
    return Call(library, *arguments, Settings(*encoded)), extras, settings


def plan(a: Any, b: Any, **options: Any) -> Plan:
    """Choose and compile the kernel for `matmul(a, b, **options)`, without computing anything."""
    return Plan(a, b, **options)


def instances(a: Any, b: Any, *, all: bool = False, **options: Any) -> list[Candidate]:
    """The kernels that support `matmul(a, b, **options)`, best first by the model.

    Each has a `name`, a `split_k`, and the `seconds` that it is ranked by: the model's estimate, plus a `penalty` if
    it suits so few sizes that using it is likely to cost a compile. With `all`, those that do not support the product
    follow: they are not `supported`, and have a `reason`.
    """
    return [each for each in _describe(a, b, **options)[0].routine.candidates if all or each.supported]


def get_num_threads() -> int:
    """The threads that a product on the CPU may use."""
    return threads.thread_count()


def set_num_threads(count: int | None) -> None:
    """Use at most `count` threads on the CPU; None goes back to TILEWRIGHT_NUM_THREADS, or one for each core."""
    threads.set_thread_limit(count)
    _dispatcher.calls.clear()  # work was cut up for the old number
    for forget in ON_NEW_THREAD_COUNT:
        forget()

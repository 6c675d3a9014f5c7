"""The one way from a call to its launch. A warm call is a look-up of its signature, and the native launcher."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any, NamedTuple, TypeVar

from tilewright.arrays.dtypes import u8
from tilewright.arrays.libraries import IrregularArrayError, Library, stream_handle
from tilewright.arrays.view import CPU, Device, View
from tilewright.float_mode import in_ieee_mode
from tilewright.formats.format import Format
from tilewright.runtime import resizing
from tilewright.runtime.op import Op
from tilewright.runtime.operands import Arrays, described, in_parts, read, usable
from tilewright.runtime.resizing import DynamicCall
from tilewright.targets.host.threads import beside_torch
from tilewright.targets.launch import Launcher, Values

MAX_SIGNATURES = 4096  # that are kept ready; kernels stay compiled beyond that
UNREADABLE = (AttributeError, KeyError, RuntimeError, TypeError)  # what `read` may meet, and a setting that has no hash

_Op = TypeVar("_Op", bound=Op)
_Kept = TypeVar("_Kept")

ready: dict[Hashable, Any] = {}  # all that is kept by signature. Clearing it only costs time.


def remember(key: Hashable, kept: _Kept) -> _Kept:
    """When there are too many, the older half goes."""
    if len(ready) >= MAX_SIGNATURES:
        for old in list(ready)[: MAX_SIGNATURES // 2]:
            ready.pop(old, None)
    ready[key] = kept
    return kept


def forget() -> None:
    ready.clear()
    resizing.forget()


class Prepared:
    """All that calls with one signature share. If its launcher has been replayed, its `op` is that of other sizes."""

    @in_ieee_mode
    def __init__(self, kind: type[Op], library: Library, arrays: Arrays, settings: tuple[Any, ...]) -> None:
        views, formats = described(library, arrays)
        self._threads = library.threads()
        self._dynamic: DynamicCall | None = _dynamic(kind, views, formats, settings, self._threads)
        if replayed := beside_torch(self._threads, self._dynamic.replayed):
            (op, self.launcher, shapes), self._dynamic = replayed, None
        else:
            op, self.launcher = kind(views, formats, *settings), lambda values, stream: self.compiled()(values, stream)
            shapes = [view.shape for view in op.results.values()]
        self.op, self.library, self.finish, self.allocators = op, library, op.finish, []
        for view, shape in zip(op.results.values(), shapes, strict=True):
            like = next(iter(in_parts(arrays).values()))
            is_lacking = op.gives_bytes and view.dtype.bits <= 8 and not library.holds(view.dtype, like)
            result = View.contiguous(u8 if is_lacking else view.dtype, shape, view.device)
            self.allocators.append(library.allocator(result, like))
        if op.gives_scalars and not all(shapes):
            self.finish = lambda results: op.finish([*map(library.as_result, results)])
        self.written = [name for name in kind.written(settings) if name in arrays]
        self.current_stream = library.current_stream(op.device)

    @in_ieee_mode
    def compiled(self) -> Launcher:
        if dynamic := self._dynamic:
            self.launcher, self._dynamic = beside_torch(self._threads, partial(dynamic.compile, self.op)), None
        return self.launcher

    def launch(self, arrays: Arrays, values: Values, stream: int, allocators: list[Callable[[], Any]]) -> list[Any]:
        """The new results, and then the given ones."""
        library, results = self.library, []
        for allocate in allocators:
            results.append(result := allocate())
            values += (library.address(result),)
        self.launcher(values, stream)
        for name in self.written:
            results.append(result := arrays[name])
            library.note_write(result)
        return results


def _dynamic(
    kind: type[Op], views: dict[str, View], formats: dict[str, Format], settings: Values, threads: int
) -> DynamicCall:
    def make(size: Callable[[int], int]) -> Op:
        new = (replace(x, shape=(*map(size, x.shape),), strides=(*map(size, x.strides),)) for x in views.values())
        return kind(dict(zip(views, new, strict=True)), formats, *settings)

    outline, sizes = [kind, settings, threads, *views, *formats.items()], list[int]()
    for view in views.values():
        outline += view.dtype, view.device, view.alignment, view.writable, len(view.shape)
        sizes += view.shape + view.strides
    return DynamicCall((*outline,), sizes, make)


def run(kind: type[Op], arrays: Arrays, numbers: Values, settings: tuple[Any, ...], stream: Any = None) -> Any:
    """Compute `kind(views, formats, *settings)` on these arrays. The settings say all that matters of the numbers."""
    try:
        signature, addresses = read((*arrays.values(),))
        prepared = ready.get((kind, settings, signature, *arrays))
    except UNREADABLE:
        prepared = None
    if prepared is None or stream is not None:
        return _run_with_care(kind, arrays, numbers, settings, stream)
    return prepared.finish(prepared.launch(arrays, addresses + numbers, prepared.current_stream(), prepared.allocators))


def run_if_ready(kind: type[Op], arrays: Arrays, settings: tuple[Any, ...]) -> Any:
    """None, unless `run` has had this signature. A caller whose checks follow from that may leave them out."""
    signature, addresses = read((*arrays.values(),))
    prepared = ready.get((kind, settings, signature, *arrays))
    return prepared and prepared.finish(
        prepared.launch(arrays, addresses, prepared.current_stream(), prepared.allocators)
    )


class Found(NamedTuple):
    """What runs a call, the arrays that it runs on, and their addresses."""

    prepared: Prepared
    arrays: Arrays
    addresses: Values


def _run_with_care(kind: type[Op], given: Arrays, numbers: Values, settings: tuple[Any, ...], stream: Any) -> Any:
    """For a new signature, a stream that the caller names, and arrays that must be borrowed or copied."""
    found = find(kind, given, settings, stream)
    return run_jointly([(found, given, numbers)], lambda each, on: found.prepared.launcher(each[0], on), stream)[0]


def run_jointly(
    calls: Sequence[tuple[Found, Arrays, Values]], launch: Callable[[list[Values], int], None], stream: Any
) -> list[Any]:
    """The results of calls on one library and device, given with their own arrays and numbers, from one `launch`."""
    first = calls[0][0].prepared
    library, device = first.library, first.op.device
    handle = first.current_stream() if stream is None else stream_for(stream, device)
    allocate = call if stream is None else partial(library.allocate_on, handle, device)
    made = [[*map(allocate, found.prepared.allocators)] for found, _, _ in calls]
    launch(
        [
            (*x.addresses, *numbers, *map(library.address, new))
            for (x, _, numbers), new in zip(calls, made, strict=True)
        ],
        handle,
    )
    if stream is not None:
        library.keep_for(stream, device, [part for found, _, _ in calls for part in in_parts(found.arrays).values()])
    if library.is_lent:  # the lender cannot tell when we are done with its memory, so we are done when we return
        first.op.target.synchronize(handle)
        made = [[loan.array for loan in loans] for loans in made]
    for ((prepared, arrays, _), given, _), results in zip(calls, made, strict=True):
        for name in prepared.written:
            library.note_write(arrays[name])
            results.append(given[name])
            if not library.is_lent and arrays[name] is not given[name]:
                given[name][...] = arrays[name]
    return [found.prepared.finish(results) for (found, _, _), results in zip(calls, made, strict=True)]


def find(kind: type[Op], given: Arrays, settings: tuple[Any, ...], stream: Any, *, copies: bool = False) -> Found:
    library, arrays = usable(given, kind.written(settings), stream, copies=copies)
    try:
        signature, addresses = read((*arrays.values(),))
        prepared = ready.get(key := (kind, settings, signature, *arrays))
    except UNREADABLE:
        describe(kind, given, settings, stream)  # which says what is wrong, and with what
        raise
    try:
        return Found(prepared or remember(key, Prepared(kind, library, arrays, settings)), arrays, addresses)
    except IrregularArrayError:
        if copies or not kind.takes_copies:
            raise
    return find(kind, given, settings, stream, copies=True)


@in_ieee_mode
def describe(kind: type[_Op], given: Arrays, settings: tuple[Any, ...], stream: Any = None) -> _Op:
    """The `Op` of a call, made afresh, with nothing compiled."""
    return kind(*described(*usable(given, kind.written(settings), stream, copies=kind.takes_copies)), *settings)


def stream_for(stream: Any, device: Device) -> int:
    """The handle of a stream that the caller names."""
    if device == CPU:
        raise ValueError("stream is for arrays on a GPU, and these are on the CPU: leave it out")
    return stream_handle(stream)

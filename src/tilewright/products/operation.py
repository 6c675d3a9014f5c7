"""Running an operation on named arrays. As with products, a warm call is one look-up and a launch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from tilewright.arrays.libraries import (
    LIBRARY_OF_TYPE,
    DLPack,
    IrregularArrayError,
    Library,
    common_library,
    stream_handle,
)
from tilewright.products.arguments import regular, stream_for
from tilewright.products.dispatch import ON_NEW_THREAD_COUNT, Key, remember
from tilewright.targets import find_target
from tilewright.targets.arguments import Values
from tilewright.targets.target import Launcher

Arrays: TypeAlias = dict[str, Any]  # by their names: those that are read, then any results that the caller provides


class Operation(ABC):
    """What calls with one signature share. A subclass checks its arguments, and fills `allocators`."""

    def __init__(self, library: Library, arrays: Arrays, target: str | None) -> None:
        common_library(arrays)
        self.views = {name: library.view(array, name) for name, array in arrays.items()}
        self.device = next(iter(self.views.values())).device
        self.target, self.current_stream = find_target(target, self.device), library.current_stream(self.device)
        self.allocators: list[Callable[[], Any]] = []

    @abstractmethod
    def launcher(self, given: Values | None) -> Launcher:
        """It takes the addresses of the arrays, and then those of any results that were allocated.

        They are `given` if the caller provides the results, which may then lie over the arrays that are read.
        """


_Kind = TypeVar("_Kind", bound=Operation)
_operations: dict[Key, Any] = {}
ON_NEW_THREAD_COUNT.append(_operations.clear)


def run(
    kind: type[_Kind], arrays: Arrays, settings: tuple[Any, ...], stream: Any, written: tuple[str, ...] = ()
) -> tuple[_Kind, list[Any]]:
    """Launch `kind(library, arrays, *settings)`. The results are the arrays named as `written`, or new ones."""
    library = LIBRARY_OF_TYPE.get(type(next(iter(arrays.values())))) or common_library(arrays)
    if library.is_lent:  # the lender cannot tell when we are done with its memory, so we are done when we return
        assert isinstance(library, DLPack)
        common_library(arrays)
        handle = 0 if stream is None else stream_handle(stream)
        loans = {name: library.borrow(x, handle, "out" if name in written else name) for name, x in arrays.items()}
        operation, results = _launch(kind, library, loans, settings, stream, written)
        operation.target.synchronize(handle)
        return operation, [loan.array for loan in results]
    try:
        return _launch(kind, library, arrays, settings, stream, written)
    except IrregularArrayError:
        copies = {name: regular(library, x, name, stream, is_result=name in written) for name, x in arrays.items()}
    operation, results = _launch(kind, library, copies, settings, stream, written)
    for name in written:
        if copies[name] is not arrays[name]:
            arrays[name][...] = copies[name]
    return operation, [arrays[name] for name in written] or results


def _launch(
    kind: type[_Kind],
    library: Library,
    arrays: Arrays,
    settings: tuple[Any, ...],
    stream: Any,
    written: tuple[str, ...],
) -> tuple[_Kind, list[Any]]:
    signature, address = library.signature, library.address
    key: Key = (kind, settings)
    values: Values = ()
    try:
        for name, array in arrays.items():
            key += (name, type(array), signature(array), (at := address(array)) & 15)
            values += (at,)
        operation: _Kind | None = _operations.get(key)
    except (AttributeError, RuntimeError, TypeError):
        kind(library, arrays, *settings)  # which says what is wrong, and with what
        raise
    operation = operation or remember(_operations, key, kind(library, arrays, *settings))
    handle = operation.current_stream() if stream is None else stream_for(stream, operation.device)
    if written:
        results = [arrays[name] for name in written]
        operation.launcher(values)(values, handle)
        for result in results:
            library.note_write(result)
    else:
        if stream is None:
            results = [allocate() for allocate in operation.allocators]
        else:
            results = [library.allocate_on(handle, operation.device, allocate) for allocate in operation.allocators]
        operation.launcher(None)((*values, *map(address, results)), handle)
    if stream is not None:
        library.keep_for(stream, operation.device, [*arrays.values()])
    return operation, results

"""The launcher as functions that are built into Python. A call through ctypes costs more than a small product."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.arrays.dtypes import f64, i32
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Value
from tilewright.process import immortal
from tilewright.targets.host import functions
from tilewright.targets.host.functions import WORD, Function
from tilewright.targets.launch import Values
from tilewright.targets.launcher import code
from tilewright.targets.launcher.table import IMAGINARY, REAL, VALUE_WORDS

_OBJECTS = {"none": None, "float": float, "complex": complex, "ndarray": np.ndarray}
_API = (
    "Py_DecRef", "Py_IncRef", "PyBytes_FromStringAndSize", "PyErr_Occurred", "PyEval_RestoreThread",
    "PyEval_SaveThread", "PyFloat_AsDouble", "PyLong_AsUnsignedLongLongMask", "PyLong_FromLongLong",
    "PyObject_Vectorcall",
)  # fmt: skip
_KNOWN = ("entry", *_OBJECTS, *_API)  # the words of the bytes that each function gets as its `self`
_METH_O, _METH_FASTCALL = 0x8, 0x80

# Where CPython's objects keep their contents, and what NumPy's array struct starts with
_HEAD, _TUPLE_ITEMS, _BYTES = object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__ - 1
_ARRAY, _WRITEABLE = ("data", "rank", "shape", "strides", "base", "dtype", "flags"), 0x400
_MOST_AXES, _MOST_VALUES = 8, 64


def _type_of(k: Function, item: Value) -> Value:
    return k.at(item + _HEAD - WORD).load()


def _whole(k: Function, python: SimpleNamespace, item: Value) -> Value:
    number = k.invoke(python.PyLong_AsUnsignedLongLongMask, item, result=item.dtype)
    with k.when(number == -1):
        k.return_if(k.invoke(python.PyErr_Occurred, result=item.dtype) != 0, 0)
    return number


def call(k: Function, known: Value, arguments: Value, _count: Value) -> Value:
    """`call(table, recover, values, stream)`. It calls `recover(status, values, stream)` unless the status is zero."""
    python, given = k.row(known + _BYTES, _KNOWN), k.row(arguments, ("table", "recover", "values", "stream"))
    count, size, word = k.at(given.values + _HEAD).load(), VALUE_WORDS * WORD, known.dtype
    values = k.stack((count + 2) * size)
    for offset in k.range(0, (count + 2) * size, WORD):
        k.at(values + offset).store(0)
    for number in k.range(0, count):
        item, value = (k.at(given.values + _TUPLE_ITEMS) + number).load(), k.at(values + number * size)
        kind, contents = _type_of(k, item), k.at(item + _HEAD)
        is_array, is_inexact = kind == python.ndarray, (kind == python.float) | (kind == python.complex)
        with k.when(is_array):
            value.store(contents.load())
        with k.when(is_inexact):
            (value + REAL).store(contents.load())
            (value + IMAGINARY).store((contents + 1).load(where=kind == python.complex))
        with k.when(~is_array & ~is_inexact):
            value.store(_whole(k, python, item))
            (value + REAL).cast(f64).store(k.invoke(python.PyFloat_AsDouble, item, result=f64))
    stream = _whole(k, python, given.stream)
    thread = k.invoke(python.PyEval_SaveThread, result=word)
    status = k.invoke(python.entry, given.table + _BYTES, values, stream, result=word)
    k.invoke(python.PyEval_RestoreThread, thread)
    with k.when(status != 0):
        boxed = k.invoke(python.PyLong_FromLongLong, status, result=word)
        k.return_if(boxed == 0, 0)
        passed = k.on_stack(boxed, given.values, given.stream)
        outcome = k.invoke(python.PyObject_Vectorcall, given.recover, passed, 3, 0, result=word)
        k.invoke(python.Py_DecRef, boxed)
        k.return_if(status != 0, outcome)
    return _none(k, python)


def signature(k: Function, known: Value, values: Value) -> Value:
    """Bytes that tell tuples of plain NumPy arrays apart by all but their addresses; None for any other tuple."""
    python, count = k.row(known + _BYTES, _KNOWN), k.at(values + _HEAD).load()
    start = k.stack(_MOST_VALUES * (3 + 2 * _MOST_AXES) * WORD)
    end, fits = k.variable(start), k.variable(count <= _MOST_VALUES)

    def append(*words: Value) -> None:
        for word in words:
            k.at(end.value).store(word)
            end.value += WORD

    for number in k.range(0, k.minimum(count, _MOST_VALUES)):
        item = (k.at(values + _TUPLE_ITEMS) + number).load()
        fits.value &= _type_of(k, item) == python.ndarray
        with k.when(fits.value):
            array = k.row(item + _HEAD, _ARRAY)
            rank, dtype = array.rank.to(i32).to(count.dtype), k.at(array.dtype + _HEAD)
            fits.value &= rank <= _MOST_AXES
            # A dtype starts with its scalar type, and then has its kind, byte order and number in one word.
            append(dtype.load(), (dtype + 1).load(), rank << 16 | array.flags & _WRITEABLE | array.data & ALIGNMENT - 1)
            for axis in k.range(0, k.minimum(rank, _MOST_AXES)):
                append((k.at(array.shape) + axis).load(), (k.at(array.strides) + axis).load())
    return k.choose(
        fits.value,
        lambda: k.invoke(python.PyBytes_FromStringAndSize, start, end.value - start, result=start.dtype),
        lambda: _none(k, python),
    )


def _none(k: Function, python: SimpleNamespace) -> Value:
    k.invoke(python.Py_IncRef, python.none)
    return k.index(python.none)


class Builtins(NamedTuple):
    launch: Callable[[bytes, Callable[[int, Values, int], None], Values, int], None]
    enqueue: Callable[[bytes, Callable[[int, Values, int], None], Values, int], None]
    withdraw: Callable[[int], bool]
    signature: Callable[[Values], bytes | None]
    addresses: dict[str, int]  # of `launch` and `enqueue` themselves, for callers in C


FUNCTIONS = (code.start, code.enqueue, code.launch, code.withdraw, call, signature)


@cache
def builtins() -> Builtins:
    _, enqueue, launch, withdraw, of_call, of_signature = functions.load(*FUNCTIONS)
    known = [*map(id, _OBJECTS.values()), *(functions.address_of(getattr(ctypes.pythonapi, name)) for name in _API)]
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)

    def builtin(name: bytes, function: int, flags: int, entry: int = 0) -> Any:
        definition = immortal((ctypes.c_size_t * 4)(id(immortal(name)) + _BYTES, function, flags, 0))  # a PyMethodDef
        words = struct.pack(f"{len(_KNOWN)}Q", entry, *known)
        return immortal(new(("PyCFunction_NewEx", ctypes.pythonapi))(definition, words, None))

    return Builtins(
        builtin(b"launch", of_call, _METH_FASTCALL, launch),
        builtin(b"enqueue", of_call, _METH_FASTCALL, enqueue),
        ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(withdraw),
        builtin(b"signature", of_signature, _METH_O),
        {"launch": launch, "enqueue": enqueue},
    )

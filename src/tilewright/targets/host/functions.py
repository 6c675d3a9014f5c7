"""Plain C functions for the host, written with the builder that kernels are. They take and return 64-bit words."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from tilewright.arrays.dtypes import DType, i32, i64
from tilewright.builder import Builder, Pointer, Value
from tilewright.builder.values import llvm_type
from tilewright.targets import cache
from tilewright.targets.host import loader
from tilewright.targets.host.chips import CPUS, HOST_TRIPLE
from tilewright.targets.host.machine import HostMachine
from tilewright.targets.llvm import Backend, annotate

WORD = i64.size
_WORD_TYPE = llvm_type(i64)


class _OfWords(HostMachine):
    def __init__(self, module: ir.Module, count: int) -> None:
        super().__init__(next(chip for chip in CPUS.values() if chip.triple == HOST_TRIPLE and not chip.needs))
        self._module, self._type = module, ir.FunctionType(_WORD_TYPE, [_WORD_TYPE] * count)

    def declare(self, module: ir.Module, name: str) -> ir.Function:
        annotate(function := ir.Function(self._module, self._type, name), '"no-builtins"', '"no-stack-arg-probe"')
        return function


class Function(Builder):
    """Emits one function of a module. Nothing is linked to it, so it calls others by their addresses."""

    def __init__(self, module: ir.Module, body: Callable[..., Value | int]) -> None:
        """`body` takes this and the parameters, and returns the result."""
        super().__init__(_OfWords(module, body.__code__.co_argcount - 1), body.__name__)
        self.module = module
        self.ir.ret(self.index(body(self, *(Value(self, each, i64) for each in self.function.args))).ir)
        self.prologue.branch(self.function.blocks[1])

    def return_if(self, condition: Value, result: Value | int) -> None:
        with self.when(condition):
            self.ir.ret(self.index(result).ir)
            self.ir.position_at_end(self.function.append_basic_block())

    def at(self, address: Value, dtype: DType = i64) -> Pointer:
        return self.pointer_at(address, "memory", dtype, writable=True)

    def row(self, address: Value, fields: Sequence[str]) -> SimpleNamespace:
        """The words at an address by their names, and as `end` the address that follows them."""
        words = {name: self.at(address + WORD * place).load() for place, name in enumerate(fields)}
        return SimpleNamespace(**words, end=address + WORD * len(fields))

    def rows(self, address: Value, count: Value, fields: Sequence[str]) -> Iterator[SimpleNamespace]:
        """A loop over rows that follow each other."""
        for number in self.range(0, count):
            yield self.row(address + number * (WORD * len(fields)), fields)

    def stack(self, size: Value | int) -> Value:
        """The address of so many bytes, which last until the function returns."""
        emit = self.ir if isinstance(size, Value) else self.prologue
        memory = emit.alloca(ir.IntType(8), self.index(size).ir)
        memory.align = 128
        return Value(self, emit.ptrtoint(memory, _WORD_TYPE), i64)

    def on_stack(self, *values: Value | int) -> Value:
        """The address of a struct of these. Python's numbers are words."""
        members = [each if isinstance(each, Value) else self.index(each) for each in values]
        address = place = self.stack(sum(each.dtype.size for each in members))
        for member in members:
            self.at(place, member.dtype).store(member)
            place += member.dtype.size
        return address

    def invoke(self, function: Value | str, *arguments: Value | int, result: DType = i32) -> Value:
        """Call the function at an address, or an earlier one of the module. A word serves for any narrower integer."""
        words = [each.ir if isinstance(each, Value) else self.index(each).ir for each in arguments]
        if isinstance(function, str):
            return Value(self, self.ir.call(self.module.globals[function], words), i64)
        kind = ir.FunctionType(llvm_type(result), [each.type for each in words])
        returned = Value(self, self.ir.call(self.ir.inttoptr(function.ir, kind.as_pointer()), words), result)
        return returned.to(i64) if result is i32 else returned

    def exchange(self, address: Value, expected: int, new: int) -> Value:
        """What a word held. If that was `expected`, it now holds `new`."""
        swap = self.ir.cmpxchg(self.at(address).ir, self.index(expected).ir, self.index(new).ir, "acq_rel", "acquire")
        return Value(self, self.ir.extract_value(swap, 0), i64)


def module_of(*bodies: Callable[..., Value | int]) -> ir.Module:
    module = ir.Module(bodies[0].__module__)
    for body in bodies:
        Function(module, body)
    return module


def load(*bodies: Callable[..., Value | int]) -> list[int]:
    """The addresses of these functions, which are compiled once and then kept in the disk cache."""
    backend, names = Backend(HOST_TRIPLE, ""), [body.__name__ for body in bodies]
    binary = cache.cached(f"{names} {backend}", lambda: cache.Binary(backend.object_code(module_of(*bodies))))
    return loader.load(binary.code, *names)


def address_of(function: Any) -> int:
    """Of a function of ctypes."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0

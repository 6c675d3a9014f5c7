"""The builder: arguments, constants, variables, control flow and shared memory of one kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from llvmlite import ir

from tilewright.arrays.dtypes import DType, boolean, f32, f64, i32, i64, u8, u32, u64
from tilewright.builder.complex_numbers import multiply_add
from tilewright.builder.conversions import convert
from tilewright.builder.machine import Machine
from tilewright.builder.memory import Pointer, Space
from tilewright.builder.values import (
    KernelTypeError,
    Operand,
    Value,
    add,
    llvm_index,
    llvm_type,
    multiply,
    type_name,
    unify,
)
from tilewright.integers import round_up

_STRUCT_CODES = {i32: "i", i64: "q", u32: "I", u64: "Q", f32: "f", f64: "d"}

Held = TypeVar("Held", Value, Pointer)


class Parameter(NamedTuple):
    """One entry of a kernel's block of arguments."""

    name: str
    code: str  # as the `struct` module spells its type
    offset: int


@dataclass(frozen=True)
class Program:
    """A finished kernel, and what its launch must provide."""

    module: ir.Module
    function: ir.Function
    parameters: tuple[Parameter, ...]
    shared_bytes: int
    starts_early: bool


class Variable(Generic[Held]):
    """A value or pointer that changes across branches and loops. It lives in registers."""

    def __init__(self, initial: Held) -> None:
        self._initial: Held = initial
        self._slot = initial.k.prologue.alloca(initial.ir.type)
        self._slot.type = ir.PointerType()
        self.value = initial

    @property
    def value(self) -> Held:
        initial = self._initial
        loaded = initial.k.ir.load(self._slot, typ=initial.ir.type)
        return initial.like(loaded) if isinstance(initial, Value) else replace(initial, ir=loaded)

    @value.setter
    def value(self, new: Held | int | float) -> None:
        initial = self._initial
        held: Value | Pointer
        if isinstance(new, int | float):
            held = initial.k.constant(new, initial.dtype, initial.width if isinstance(initial, Value) else 1)
        else:
            held = new
        if held.dtype is not initial.dtype or type(held) is not type(initial) or held.ir.type != initial.ir.type:
            raise KernelTypeError(f"a variable that holds {_described(initial)} cannot take {_described(held)}")
        initial.k.ir.store(held.ir, self._slot)


def _described(held: Value | Pointer) -> str:
    return held.type_name if isinstance(held, Value) else f"a {held.space.value} pointer to {held.dtype}"


class Builder:
    """Emits one kernel, which every work-item of `threads`-wide workgroups runs.

    Arguments are declared by use: the first request for a name gives it a place in the block of arguments.
    """

    def __init__(self, machine: Machine, name: str, threads: int = 1) -> None:
        self.machine, self.threads = machine, threads
        self.module = ir.Module(name)
        self.function = machine.declare(self.module, name)
        self.prologue = ir.IRBuilder(self.function.append_basic_block())
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self.argument_block, self.argument_bytes = self.function.args[0], 0
        self.resident_groups = 1  # the compiler rations registers so that this many groups fit on an SM
        self.starts_early = False  # whether it waits for earlier kernels itself, and so may be launched sooner
        self._parameters: dict[str, Parameter] = {}
        self._shared_top = self._shared_peak = 0
        self._open_loops = 0

    def finish(self) -> Program:
        if self._open_loops:
            raise KernelTypeError("Python's `break` or `return` left a k.range loop: use k.loop_while")
        self.prologue.branch(self.function.blocks[1])
        self.ir.ret_void()
        self.machine.finish(self)
        parameters = tuple(self._parameters.values())
        return Program(self.module, self.function, parameters, self._shared_peak, self.starts_early)

    # Arguments and coordinates

    def argument(self, name: str, dtype: DType | None = None) -> Value:
        """A scalar argument, by default of the target's index type."""
        dtype = dtype or self.machine.index_type
        if dtype not in _STRUCT_CODES:
            raise KernelTypeError(f"the argument '{name}' cannot be a {dtype}: pass 32 or 64 bits")
        place = self._parameter(name, _STRUCT_CODES[dtype], dtype.size, dtype.size)
        return Value(self, self.ir.load(place, align=dtype.size, typ=llvm_type(dtype)), dtype)

    def pointer(self, name: str, dtype: DType, *, writable: bool = False) -> Pointer:
        """An argument that points into global memory."""
        place = self._parameter(name, "Q", 8, 8)
        address = self.ir.load(place, align=8, typ=self.machine.pointer_type(Space.GLOBAL))
        return Pointer(self, address, dtype, Space.GLOBAL, name, writable)

    def pointer_at(self, address: Value, name: str, dtype: DType, *, writable: bool = False) -> Pointer:
        """A pointer into global memory, from an address that the kernel has read."""
        pointer = self.ir.inttoptr(address.ir, self.machine.pointer_type(Space.GLOBAL))
        return Pointer(self, pointer, dtype, Space.GLOBAL, name, writable)

    def record(self, name: str, size: int, align: int) -> Pointer:
        """An argument of `size` opaque bytes, where it lies."""
        return Pointer(self, self._parameter(name, f"{size}s", size, align), u8, Space.GLOBAL, name, False)

    def _parameter(self, name: str, code: str, size: int, align: int) -> ir.Value:
        if name not in self._parameters:
            self._parameters[name] = Parameter(name, code, round_up(self.argument_bytes, align))
            self.argument_bytes = self._parameters[name].offset + size
        parameter = self._parameters[name]
        if parameter.code != code:
            raise KernelTypeError(f"the argument '{name}' is declared twice, with different types")
        return self.ir.gep(self.argument_block, [llvm_index(parameter.offset)], source_etype=llvm_type(u8))

    @property
    def thread(self) -> Value:
        """This work-item's number in its workgroup."""
        return self.machine.coordinate(self, "thread")

    @property
    def lane(self) -> Value:
        return self.thread % self.machine.wave_size

    @property
    def wave(self) -> Value:
        return self.thread // self.machine.wave_size

    @property
    def group(self) -> Value:
        """This workgroup's number in the launch."""
        return self.machine.coordinate(self, "group")

    @property
    def groups(self) -> Value:
        return self.machine.coordinate(self, "groups")

    # Values

    def constant(self, number: complex | Sequence[complex], dtype: DType, width: int = 1) -> Value:
        """A number in each of `width` elements, or a vector of the numbers given."""
        numbers = list(number) if isinstance(number, Sequence) else [number] * width
        if dtype.is_complex:
            parts = [part for each in numbers for part in (each.real, each.imag)]
            return self.constant(parts, dtype.part).bitcast(dtype.plain).to(dtype)
        if dtype.is_narrow and any(each or math.copysign(1, each.real) < 0 for each in numbers):
            return self.constant(numbers, f64).to(dtype)
        for each in numbers:
            if not isinstance(each, int | float) or not (dtype.is_float or _holds(dtype, each)):
                raise KernelTypeError(f"{each!r} is not a value of {type_name(dtype, len(numbers))}")
        contents = [float(each.real) if dtype in (f32, f64) else int(each.real) for each in numbers]
        width = len(contents)
        llvm = ir.Constant(llvm_type(dtype, width), contents if width > 1 else contents[0])
        return Value(self, llvm, dtype, width)

    def index(self, number: Value | int) -> Value:
        """A number as a value of the target's index type."""
        dtype = self.machine.index_type
        return number.to(dtype) if isinstance(number, Value) else self.constant(number, dtype)

    def vector(self, parts: Sequence[Value]) -> Value:
        """Scalars and vectors of one type, joined end to end."""
        if len(parts) == 1:
            return parts[0]
        dtype, width = parts[0].dtype, sum(part.width for part in parts)
        if any(part.dtype is not dtype for part in parts):
            raise KernelTypeError(f"a vector cannot mix {', '.join(part.type_name for part in parts)}")
        if dtype.is_complex:
            return self.vector([each.parts for each in parts]).bitcast(dtype)
        if len(parts) % 2 == 0 and all(part.width == parts[0].width > 1 for part in parts):
            half = len(parts) // 2
            return self.vector(parts[:half]).shuffle(range(width), self.vector(parts[half:]))
        joined = ir.Constant(llvm_type(dtype, width), ir.Undefined)
        for position, element in enumerate(element for part in parts for element in part):
            joined = self.ir.insert_element(joined, element.ir, llvm_index(position))
        return Value(self, joined, dtype, width)

    def variable(self, initial: Held) -> Variable[Held]:
        return Variable(initial)

    def convert(self, value: Value, dtype: DType) -> Value:
        return convert(value, dtype)

    def multiply_complex(self, a: Value, b: Value) -> Value:
        return multiply_add(a, b, None)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        if condition.dtype is not boolean:
            raise KernelTypeError(f"select needs a bool condition, not {condition.type_name}: compare it")
        yes, no = unify("select", if_true, if_false)
        if condition.width > 1:
            yes, no = yes.splat(condition.width), no.splat(condition.width)
            condition = condition.repeat(1 + yes.dtype.is_complex)
        return yes.like(self.ir.select(condition.ir, yes.ir, no.ir))

    def minimum(self, a: Operand, b: Operand) -> Value:
        """The smaller operand; `a` if either is NaN."""
        a, b = unify("minimum", a, b)
        return self.select(b < a, b, a)

    def maximum(self, a: Operand, b: Operand) -> Value:
        """The larger operand; `a` if either is NaN."""
        a, b = unify("maximum", a, b)
        return self.select(b > a, b, a)

    def ceil_div(self, value: Value, divisor: Value | int) -> Value:
        return (value + (divisor - 1)) // divisor

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once wherever the hardware can. Integers wrap."""
        a, b, c = unify("fma", a, b, c)
        if a.dtype.is_integer:
            return add(multiply(a, b), c)
        return multiply_add(a, b, c) if a.dtype.is_complex else self.machine.multiply_add(a, b, c)

    # Control flow

    def _block(self) -> ir.Block:
        return ir.Block(self.function)

    def _enter(self, block: ir.Block) -> None:
        """Blocks stand in the order of the source, which is how the simulator brings lanes back together."""
        self.function.blocks.append(block)
        self.ir.position_at_end(block)

    def _branch_on(self, condition: Value, if_true: ir.Block, if_false: ir.Block) -> None:
        if not isinstance(condition, Value) or condition.type_name != "bool":
            raise KernelTypeError(f"a branch needs a bool scalar, not {condition!r}")
        self.ir.cbranch(condition.ir, if_true, if_false)
        self._enter(if_true)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the block only where `condition` holds."""
        after = self._block()
        self._branch_on(condition, self._block(), after)
        yield
        self.ir.branch(after)
        self._enter(after)

    def fork(self, condition: Value) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """The two arms of an if and its else, for `with` blocks that must follow at once."""
        otherwise, after = self._block(), self._block()
        self._branch_on(condition, self._block(), otherwise)

        @contextmanager
        def arm(following: ir.Block) -> Iterator[None]:
            yield
            self.ir.branch(after)
            self._enter(following)

        return arm(otherwise), arm(after)

    def branch(self, condition: Value, if_true: Callable[[], object], if_false: Callable[[], object]) -> None:
        """Run what one function or the other emits."""
        for arm, emit in zip(self.fork(condition), (if_true, if_false), strict=True):
            with arm:
                emit()

    def choose(self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Like `select`, but only the chosen function's instructions run."""
        yes, no = self.fork(condition)
        with yes:
            chosen = self.variable(if_true())
        with no:
            chosen.value = if_false()
        return chosen.value

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Repeat the block while `condition` holds, testing it before each turn."""
        head, after = self._block(), self._block()
        self.ir.branch(head)
        self._enter(head)
        self._branch_on(condition(), self._block(), after)
        yield
        self.machine.close_loop(self, self.ir.branch(head))
        self._enter(after)

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop that runs in the kernel, upwards. Python's own `range` unrolls one instead."""
        if isinstance(step, int) and step < 1:
            raise KernelTypeError(f"k.range counts upwards, so its step cannot be {step}")
        first = start if isinstance(start, Value) else self.index(start)
        first, end, stride = unify("k.range", first, stop, step)
        if first.type_name not in ("i32", "i64"):
            raise KernelTypeError(f"k.range counts in i32 or i64, not in {first.type_name}")
        counter = self.variable(first)
        self._open_loops += 1
        with self.loop_while(lambda: counter.value < end):
            yield counter.value
            counter.value += stride
        self._open_loops -= 1

    # Shared memory

    def shared(self, name: str, dtype: DType, count: int, *, align: int = 16) -> Pointer:
        """An array that the workgroup shares. It starts out holding anything."""
        offset, size = round_up(self._shared_top, align), count * dtype.size
        self._shared_top = offset + size
        self._shared_peak = max(self._shared_peak, self._shared_top)
        if self._shared_top > self.machine.shared_bytes:
            raise KernelTypeError(
                f"'{name}' brings shared memory to {self._shared_top} bytes, "
                f"and {self.machine.name} has {self.machine.shared_bytes}"
            )
        return Pointer(self, self.machine.shared_array(self, name, offset, size), dtype, Space.SHARED, name)

    @contextmanager
    def shared_scope(self) -> Iterator[None]:
        """Arrays made in the block give their memory to later ones. A barrier must part their uses."""
        top = self._shared_top
        yield
        self._shared_top = top

    def barrier(self) -> None:
        self.machine.barrier(self)

    # For targets

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call an LLVM intrinsic by its full name."""
        function = self.module.globals.get(name)
        if function is None:
            function = ir.Function(self.module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.ir.call(function, arguments)

    def float_intrinsic(self, name: str, *operands: Value) -> Value:
        """Call one of LLVM's element-wise functions on floats of one type."""
        first = operands[0]
        if first.dtype not in (f32, f64):
            raise KernelTypeError(f"{name} is defined on f32 and f64, not on {first.type_name}")
        suffix = first.dtype.name if first.width == 1 else f"v{first.width}{first.dtype.name}"
        return first.like(self.call(f"llvm.{name}.{suffix}", first.ir.type, [each.ir for each in operands]))


def _holds(dtype: DType, number: float) -> bool:
    low = -(1 << (dtype.bits - 1)) if dtype.kind == "int" else 0
    return isinstance(number, int) and low <= number < low + (1 << dtype.bits)

"""The builder that a user's kernel is handed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from math import gcd, prod

from tilewright import builder
from tilewright.arrays.dtypes import boolean, f32, i32, i64, u8, u32
from tilewright.arrays.view import contiguous_strides
from tilewright.builder import KernelTypeError, functions
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.builder.strided import Strided
from tilewright.builder.wrapping import unsigned
from tilewright.ir import _arithmetic
from tilewright.ir._arrays import Array, Indices
from tilewright.ir._fragments import Fragment, make_fragments
from tilewright.ir._parameters import MAX_SIZE, SHARED_BYTES
from tilewright.ir._static import MAX_WIDTH, as_count, as_type, in_memory
from tilewright.ir._trace import KernelTrace
from tilewright.ir._values import Operand, Value, Variable, multiple_of, operand, operands, scalar


class Builder:
    """Emits the kernel that every work-item of every workgroup runs."""

    threads: int  # in a workgroup
    wave_size: int
    thread: Value  # this work-item's number in its workgroup
    lane: Value  # and in its wave
    wave: Value  # that wave's number in the workgroup
    group: Value  # this workgroup's number in the launch
    groups: Value  # in the launch

    def __init__(self, trace: KernelTrace, thread: builder.Value) -> None:
        k, size = trace.k, trace.k.machine.wave_size
        self._trace = trace
        self.threads, self.wave_size = trace.threads, size
        self.thread, self.lane, self.wave, self.group, self.groups = (
            Value(trace, each.to(i32)) for each in (thread, thread % size, thread // size, k.group, k.groups)
        )

    # Values

    def constant(self, number: float, dtype: object, width: int = 1) -> Value:
        """A number in each of `width` elements."""
        if isinstance(number, Value):
            raise KernelTypeError(f"k.constant takes a Python number: convert {number!r} with .to(...)")
        held = operand(self._trace, number, as_type(dtype), as_count(width, "width", 1, MAX_WIDTH))
        return Value(self._trace, held, multiple_of(number) if held.dtype.is_integer else 1)

    def vector(self, *parts: Value) -> Value:
        """Scalars and vectors of one type, joined end to end."""
        held = [operand(self._trace, part) for part in parts]
        as_count(sum(part.width for part in held), "the width of a vector", 1, MAX_WIDTH)
        return Value(self._trace, self._trace.k.vector(held))

    def variable(self, initial: Operand) -> Variable:
        return Variable(self._trace, operand(self._trace, initial))

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Element by element. Both sides are computed."""
        trace = self._trace
        chosen = trace.k.select(operand(trace, condition), *operands(trace, "k.select", if_true, if_false))
        multiple = gcd(multiple_of(if_true), multiple_of(if_false))
        return Value(trace, chosen, multiple if chosen.dtype.is_integer else 1)

    def minimum(self, a: Operand, b: Operand) -> Value:
        """NaN if either is."""
        return Value(self._trace, _arithmetic.extreme("<", *operands(self._trace, "k.minimum", a, b)))

    def maximum(self, a: Operand, b: Operand) -> Value:
        """NaN if either is."""
        return Value(self._trace, _arithmetic.extreme(">", *operands(self._trace, "k.maximum", a, b)))

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once."""
        return Value(self._trace, _arithmetic.fma(*operands(self._trace, "k.fma", a, b, c)))

    def exp(self, x: Operand) -> Value:
        return self._elementary(functions.exp, x)

    def log(self, x: Operand) -> Value:
        return self._elementary(functions.log, x)

    def sqrt(self, x: Operand) -> Value:
        return self._elementary(functions.sqrt, x)

    def tanh(self, x: Operand) -> Value:
        return self._elementary(functions.tanh, x)

    def erf(self, x: Operand) -> Value:
        return self._elementary(functions.erf, x)

    def _elementary(self, function: Callable[[builder.Value], builder.Value], x: Operand) -> Value:
        held = operand(self._trace, x, f32)
        if not held.dtype.is_float:
            raise KernelTypeError(f"k.{function.__name__} is not defined on {held.type_name}: convert it with .to(f32)")
        return Value(self._trace, function(_arithmetic.exact(held)).to(held.dtype))

    # Pairs of f16 or bf16

    def pack(self, low: Value, high: Value) -> Value:
        """Two scalars as the halves of one 32-bit register: a vector of two, with `low` as element 0."""
        halves = operands(self._trace, "k.pack", low, high)
        if halves[0].dtype not in _arithmetic.HALVES or halves[0].width != 1:
            raise KernelTypeError(f"a pair is made of two f16 or two bf16 scalars, not of {halves[0].type_name}")
        return Value(self._trace, self._trace.k.vector(halves))

    def unpack(self, pair: Value) -> tuple[Value, Value]:
        """The low half and the high half."""
        held = operand(self._trace, pair)
        if held.dtype not in _arithmetic.HALVES or held.width != 2:
            raise KernelTypeError(f"a pair is an f16x2 or a bf16x2, not {held.type_name}: make one with k.pack")
        return pair[0], pair[1]

    def load_high(self, pair: Value, array: Array, index: Indices) -> Value:
        """The pair with an element of the array as its high half."""
        return self.pack(self.unpack(pair)[0], _of_halves(array)[index])

    def load_pair(self, low: Array, low_index: Indices, high: Array, high_index: Indices) -> Value:
        """A pair of elements from any two places."""
        return self.pack(_of_halves(low)[low_index], _of_halves(high)[high_index])

    def store_pair(self, array: Array, index: Indices, low: Value, high: Value) -> None:
        """Two scalars to an element and the next, with one store where the index is even."""
        _of_halves(array)[index] = self.pack(low, high)

    # Control flow

    def when(self, condition: Value) -> AbstractContextManager[None]:
        """Run the block only in the work-items where `condition` holds."""
        trace = self._trace
        return trace.statement("k.when", trace.k.when(scalar(trace, condition, "a condition", "bool")))

    def loop_while(self, condition: Callable[[], Value]) -> AbstractContextManager[None]:
        """Repeat the block while `condition()` holds, testing it before each turn."""
        trace = self._trace
        if not callable(condition):
            raise KernelTypeError("k.loop_while tests its condition at every turn, so pass a function: lambda: ...")
        loop = trace.k.loop_while(lambda: scalar(trace, condition(), "a condition", "bool"))
        return trace.statement("k.loop_while", loop)

    def range(self, start: Value | int, stop: Value | int | None = None, step: Value | int = 1) -> Iterator[Value]:
        """A loop that runs in the kernel, upwards. Python's own `range` unrolls one instead."""
        trace, (start, stop) = self._trace, (0, start) if stop is None else (start, stop)
        if not isinstance(step, Value):
            as_count(step, "k.range counts upwards, so its step", 1, MAX_SIZE)
        first, end, stride = operands(trace, "k.range", start, stop, step)
        if first.width != 1 or first.dtype not in (i32, i64):
            raise KernelTypeError(f"k.range counts in i32 or i64, not in {first.type_name}")
        k = trace.k
        counter, goes_on = k.variable(first), k.variable((first < end) & (stride > 0))
        with k.loop_while(lambda: goes_on.value), trace.nested("k.range"):
            now = counter.value
            yield Value(trace, now, gcd(multiple_of(start), multiple_of(step)))
            # What is left is compared with the step, since the next number itself may not fit its type.
            goes_on.value = unsigned(end) - unsigned(now) > unsigned(stride)
            counter.value = now + stride

    # The workgroup

    def shared(self, name: str, dtype: object, shape: int | Sequence[int | None] | None) -> Array:
        """A row-major array that the workgroup shares, which starts out holding anything.

        If its first size is None, that axis is as long as the launch's `shared_bytes` allows.
        """
        trace, held = self._trace, in_memory(as_type(dtype))
        if not isinstance(name, str) or not name.isprintable():
            raise KernelTypeError(f"a shared array's name is a line of text, for messages to use, not {name!r}")
        first, *others = shape if isinstance(shape, Sequence) and shape else [shape]
        inner = tuple(as_count(size, f"a size of '{name}'", 1, MAX_SIZE) for size in others)
        length: builder.Value | int
        if first is not None:
            length = as_count(first, f"a size of '{name}'", 1, MAX_SIZE)
            count = length * prod(inner)
        elif trace.has_dynamic_array:
            raise KernelTypeError(f"'{name}' is a second array of no fixed size, and shared_bytes gives only one")
        else:
            trace.has_dynamic_array, count = True, trace.spare_bytes // held.size
            length = trace.k.argument(SHARED_BYTES, i32) // (prod(inner) * held.size)
        strides = contiguous_strides((1, *inner))
        grain = gcd(VECTOR_BYTES // held.size, *strides[:-1])
        memory = Strided(trace.k.shared(name, held, count), (length, *inner), strides, grain, not trace.is_gpu)
        return Array(trace, memory)

    def barrier(self) -> None:
        """Wait for every work-item of the workgroup, and see what they wrote."""
        if not self._trace.is_gpu and self.threads > 1:
            raise KernelTypeError("a CPU runs work-items one after another, so none can wait: use target='sim:sm_80'")
        self._trace.k.barrier()

    # The wave

    def shuffle(self, value: Value, lane: Value | int) -> Value:
        """The value of another lane of the wave, which each lane names for itself, modulo the wave's size."""
        trace = self._trace
        trace.require_waves("k.shuffle")
        source = scalar(trace, lane, "a lane", "int", "uint").to(i32) & (self.wave_size - 1)
        return self._in_words(value, lambda word: trace.k.machine.read_lane(word, source))

    def shuffle_xor(self, value: Value, mask: int) -> Value:
        """The value of the lane whose number differs from this one's in the bits of `mask`."""
        self._trace.require_waves("k.shuffle_xor")
        flip = as_count(mask, "the mask of k.shuffle_xor", 1, self.wave_size - 1)
        return self._in_words(value, lambda word: self._trace.k.machine.exchange(word, flip))

    def _in_words(self, value: Value, move: Callable[[builder.Value], builder.Value]) -> Value:
        """Lanes trade whole 32-bit words."""
        k, given = self._trace.k, operand(self._trace, value)
        held = given.to(u8) if given.dtype is boolean else given
        padding = [0] * (-held.width * held.dtype.size % 4 // held.dtype.size)
        words = held.shuffle([*range(held.width), *padding]).bitcast(u32)
        moved = k.vector([move(word) for word in words]).bitcast(held.dtype)
        return Value(self._trace, moved[: held.width].to(given.dtype))

    def fragments(self, dtype: object, m: int, n: int, depth: int) -> tuple[Fragment, Fragment, Fragment]:
        """The factors of an m x depth by depth x n product, and its sums: f64 for f64, i32 for i8, else f32."""
        return make_fragments(self._trace, as_type(dtype), m, n, depth)


def _of_halves(array: Array) -> Array:
    if not isinstance(array, Array) or array.dtype not in _arithmetic.HALVES:
        raise KernelTypeError(f"half of a pair is an element of an f16 or bf16 array, not of {array!r}")
    return array

"""All that the builder knows of a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

from llvmlite import ir

from tilewright.arrays.dtypes import DType, f16, f32, u32
from tilewright.builder.fragments import VECTOR_BYTES, MatrixInstruction, ScaledInstruction
from tilewright.builder.memory import Pointer, Space
from tilewright.builder.values import KernelTypeError, Value, llvm_type

if TYPE_CHECKING:
    from tilewright.builder.core import Builder

Coordinate = Literal["thread", "group", "groups", "cluster_rank"]
PairOperation = Literal["add", "sub", "mul", "fma"]
Scaled = tuple[Value, Value]  # a lane's codes as they are stored, and an e8m0 scale
BUFFER_BYTES = 2**31  # a buffer has fewer


class BufferRange(NamedTuple):
    """A stretch of global memory, the same for a whole wave."""

    origin: Pointer
    size: Value  # elements, as an i32


class StepWork(NamedTuple):
    """What one wave does in a step of a mainloop."""

    products: int  # matrix instructions
    fragments: int  # that it reads for each stretch of K
    direct_copies: int = 0
    staged_copies: Sequence[tuple[int, int]] = ()  # each so many stores, and then loads into the same registers


class Machine(ABC):
    """How one target spells each operation. What a target lacks is refused while generating."""

    name: str
    wave_size: int
    shared_bytes: int  # the most that one workgroup can have
    index_type: DType  # of sizes and of ids
    has_async_copy = False
    has_block_loads = False
    has_direct_loads = False  # whether it has `load_to_shared`, and `load_transposed` to go with it
    has_checks = False  # whether `expect` does anything
    has_early_starts = False  # whether `await_earlier_kernels` does
    pair_types: tuple[DType, ...] = ()  # for which arithmetic on pairs is one instruction
    max_cluster = 1

    @abstractmethod
    def declare(self, module: ir.Module, name: str) -> ir.Function:
        """The kernel's function. Its first parameter points to the block of arguments."""

    def finish(self, k: Builder) -> None:  # noqa: B027
        """Add to the function what is only known once its body is complete."""

    def close_loop(self, k: Builder, back_edge: ir.Instruction) -> None:  # noqa: B027
        """Mark a loop for the target's compiler."""

    @abstractmethod
    def pointer_type(self, space: Space) -> ir.Type: ...

    @abstractmethod
    def coordinate(self, k: Builder, which: Coordinate) -> Value: ...

    @abstractmethod
    def shared_array(self, k: Builder, name: str, offset: int, size: int) -> ir.Value:
        """The address of `size` bytes at `offset` in the workgroup's shared memory."""

    @abstractmethod
    def barrier(self, k: Builder) -> None:
        """Wait for every work-item of the workgroup, and see what they wrote."""

    def convert(self, value: Value, dtype: DType) -> Value | None:
        """To or from a narrow float, or None where no instruction does that."""
        return None

    def estimate(self, function: Literal["exp2", "reciprocal"], value: Value) -> Value | None:
        """A function of an f32 to about two ulps, flushing subnormals; or None where no instruction gives it."""
        return None

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return a.k.float_intrinsic("fma", a, b, c)

    def on_pairs(self, operation: PairOperation, *pairs: Value) -> Value | None:
        """Arithmetic on pairs of f16 or bf16, rounded once, or None where no instruction does that."""
        return None

    def expect(self, condition: Value, complaint: Sequence[str | Value]) -> None:  # noqa: B027
        """Where a kernel can be stopped, stop it at a work-item that fails the condition, with words and integers."""

    def pin(self, value: Value) -> Value:
        """The value, computed here and not moved down to its use, where its inputs would hold registers."""
        return value

    def held(self, place: Pointer) -> Pointer:
        """For a whole wave: an address that stays in registers, and is not worked out anew in each turn of a loop."""
        return place

    def mask_and_flip(self, word: Value, mask: int, flip: int) -> Value:
        """`word & mask ^ flip`, as one instruction where there is one."""
        return word & mask ^ flip

    def join_halves(self, first: Value, second: Value, are_high: Value) -> Value:
        """A word of the low halves of two, or of their high ones."""
        return first.k.select(are_high, first >> 16 | second & 0xFFFF0000, first & 0xFFFF | second << 16)

    def load_vector(self, place: Pointer, where: Value) -> Value:
        """16 aligned bytes of global memory, or zeros where the condition fails."""
        return place.load(VECTOR_BYTES // place.dtype.size, align=VECTOR_BYTES, where=where)

    def load_once(self, place: Pointer, where: Value) -> Value:
        """Like `load_vector`, for what no one reads again, and the caches need not keep."""
        return self.load_vector(place, where)

    def load_from_buffer(self, buffer: BufferRange, offset: Value, where: Value, words: int) -> Value:
        """So many aligned words; or zeros where the condition fails, and past the buffer's end."""
        return (buffer.origin + offset).cast(u32).load(words, align=4 * words, where=where & (offset < buffer.size))

    def load_to_shared(self, target: Pointer, buffer: BufferRange, offset: Value, where: Value) -> None:
        """The same for 16 bytes, into shared memory. The wave's pieces lie in a row from `target` on."""
        self.refuse("direct loads into shared memory")

    def await_direct_loads(self, k: Builder) -> None:
        """Wait until all that this wave has asked of `load_to_shared` is there."""
        self.refuse("direct loads into shared memory")

    def interleave(self, k: Builder, work: StepWork) -> None:  # noqa: B027
        """Ask for the copies in this block of code to be spread among its matrix instructions."""

    def atomic_add(self, pointer: Pointer, value: Value) -> Value:
        return value.like(value.k.ir.atomic_rmw("add", pointer.ir, value.ir, "acq_rel"))

    def load_acquiring(self, word: Pointer) -> Value:
        """What a word of global memory holds now. Later reads see all that its writers had written before it."""
        return word.atomic_add(0)

    def store_where(self, wanted: Value, place: Pointer, value: Value) -> None:
        """Store 16 or 32 bits to global memory under a predicate, which compiles sooner than a branch."""
        place.store(value, where=wanted)

    def prefetch_to_l2(self, place: Pointer) -> None:  # noqa: B027
        """Start bringing what lies around an address into the cache that all workgroups share."""

    def prefetch_bytes(self, place: Pointer, size: Value) -> None:  # noqa: B027
        """Like `prefetch_to_l2`, for so many pieces of 16 aligned bytes as fill the size."""

    def await_earlier_kernels(self, k: Builder) -> None:  # noqa: B027
        """Where a kernel may start before the one ahead of it has ended, wait for that one's results."""

    def exchange(self, value: Value, flip: int) -> Value:
        """The value, of whole 32-bit words, of the lane whose number differs from this one's in the bits of `flip`."""
        self.refuse("lanes that exchange values")

    def read_lane(self, word: Value, lane: Value) -> Value:
        """The 32-bit word of another lane of the wave, which each lane names for itself, modulo the wave's size."""
        k, found = word.k, word
        for flip in range(1, self.wave_size):
            found = k.select((k.lane ^ lane) & self.wave_size - 1 == flip, self.exchange(word, flip), found)
        return found

    def uniform(self, word: Value) -> Value:
        """A 32-bit word on which the wave agrees. Told so, the compiler can keep it in a uniform register."""
        return word

    def any_lane(self, condition: Value) -> Value:
        """Whether the condition holds anywhere in the wave."""
        self.refuse("lanes that vote")

    def mma(self, instruction: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
        self.refuse(f"the matrix instruction {instruction.name}")

    def scaled_mma(self, instruction: ScaledInstruction, a: Scaled, b: Scaled, c: Value) -> Value:
        self.refuse(f"the matrix instruction {instruction.name}")

    def load_blocks(self, row: Pointer, count: int, transpose: bool) -> Value:
        """Load `count` 8x8 blocks of 16-bit elements, a pair to each lane. Lane i points to row i."""
        self.refuse("block loads")

    def load_transposed(self, run: Pointer) -> Value:
        """Each 16 lanes point to the runs of four in a 4x16 block of 16-bit elements, and get a column each."""
        self.refuse("transposing loads")

    def copy_async(self, target: Pointer, source: Pointer, size: int, where: Value) -> None:
        """Start copying `size` bytes from global to shared memory, or zeros where the condition fails."""
        self.refuse("asynchronous copies")

    def commit_copies(self, k: Builder) -> None:
        """Close the batch of copies that this work-item has started."""
        self.refuse("asynchronous copies")

    def await_copies(self, k: Builder, in_flight: int) -> None:
        """Wait until at most `in_flight` of this work-item's batches are unfinished."""
        self.refuse("asynchronous copies")

    def cluster_barrier(self, k: Builder, *, publish: bool) -> None:
        """Wait for every work-item of the cluster. With `publish`, see what they wrote to shared memory."""
        self.refuse("clusters")

    def in_peer(self, pointer: Pointer, rank: Value) -> Pointer:
        """The same place in the shared memory of the cluster's workgroup `rank`."""
        self.refuse("clusters")

    def require_clusters(self) -> None:
        if self.max_cluster == 1:
            self.refuse("clusters")

    def refuse(self, what: str) -> NoReturn:
        raise KernelTypeError(f"{self.name} does not have {what}")


def widen_half(value: Value) -> Value:
    """f16 to f32 through LLVM's own `half`, for targets that convert it in hardware."""
    emit = value.k.ir
    widened = emit.fpext(emit.bitcast(value.ir, _half(value.width)), llvm_type(f32, value.width))
    return Value(value.k, widened, f32, value.width)


def narrow_half(value: Value) -> Value:
    """f32 to f16 through LLVM's own `half`, for targets that convert it in hardware."""
    emit = value.k.ir
    narrowed = emit.bitcast(emit.fptrunc(value.ir, _half(value.width)), llvm_type(f16, value.width))
    return Value(value.k, narrowed, f16, value.width)


def _half(width: int) -> ir.Type:
    return ir.HalfType() if width == 1 else ir.VectorType(ir.HalfType(), width)

"""Executes LLVM IR for many work-items at once.

A value is an array whose first axis has a row for each work-item, or a single row when all agree.
Integers and pointers are unsigned, and are viewed as signed where an instruction says so.

Work-items run in step until some must wait for others. A block that starts with a call of `sim:until_...` is a gate,
and waves that cannot pass it yet go on as a strand of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Hardware(Protocol):
    """All that has an effect beyond a work-item's registers."""

    active: Array  # which work-items run the present block
    waves: Array  # the number of each work-item's

    def load(self, address: Array, size: int, align: int) -> Array: ...
    def store(self, address: Array, content: Array, align: int) -> None: ...
    def atomic_add(self, address: Array, value: Array) -> Array: ...
    def operation(self, name: str) -> Callable[..., Array | None]: ...
    def deadlock(self) -> NoReturn: ...


def _element(llvm: ir.Type) -> np.dtype[Any]:
    if isinstance(llvm, ir.VectorType):
        return _element(llvm.element)
    if isinstance(llvm, ir.IntType):
        return np.dtype(bool if llvm.width == 1 else f"u{llvm.width // 8}")
    return np.dtype({"float": "f4", "double": "f8"}.get(str(llvm), "u8"))


def _shape(llvm: ir.Type) -> tuple[int, ...]:
    return (-1, llvm.count) if isinstance(llvm, ir.VectorType) else (-1,)


def _bytes(llvm: ir.Type) -> int:
    return _element(llvm).itemsize * abs(_shape(llvm)[-1])


def _reader(llvm: ir.Type) -> Callable[[Array], Array]:
    """Reads the bits of each row as a value of this type."""
    dtype, shape = _element(llvm), _shape(llvm)
    return lambda x: np.ascontiguousarray(x).reshape(len(x), -1).view(dtype).reshape(shape)


def as_bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8)


def _signed(x: Array) -> Array:
    return x.view(f"i{x.itemsize}")


def _constant(constant: ir.Constant) -> Array:
    dtype, content = _element(constant.type), constant.constant
    if content is ir.Undefined:
        return np.zeros((1, *_shape(constant.type)[1:]), dtype)
    if isinstance(content, list | tuple):
        return np.stack([_constant(each) for each in content], axis=1)
    return np.array([content % (1 << 8 * dtype.itemsize) if dtype.kind == "u" else content], dtype)


def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition if condition.ndim == if_true.ndim else condition[:, None], if_true, if_false)


def _insert(vector: Array, element: Array, index: Array) -> Array:
    result = np.empty((max(len(vector), len(element)), vector.shape[1]), vector.dtype)
    result[:] = vector
    result[:, index[0]] = element
    return result


def _shuffle(first: Array, second: Array, indices: Array) -> Array:
    source = first if first is second else np.concatenate(np.broadcast_arrays(first, second), axis=1)
    return source[:, indices[0] % source.shape[1]]


def _fma(a: Array, b: Array, c: Array) -> Array:
    wider = np.float64 if a.itemsize == 4 else np.longdouble
    return np.asarray(a.astype(wider) * b + c, a.dtype)


_PURE: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    "fdiv": np.divide,
    "fneg": np.negative,
    "udiv": np.floor_divide,
    "urem": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "lshr": np.right_shift,
    "ashr": lambda x, by: (_signed(x) >> _signed(by)).view(x.dtype),
    "select": _select,
    "extractelement": lambda vector, index: vector[:, index[0]],
    "insertelement": _insert,
    "shufflevector": _shuffle,
}
_INTRINSICS: dict[str, Callable[..., Array | None]] = {
    "fma": _fma,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "exp2": np.exp2,
    "prefetch": lambda *_: None,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@dataclass(eq=False)
class _Strand:
    values: list[Any]
    waiting: dict[int, Array]  # the work-items at the start of each block

    def split(self, leaving: Array) -> _Strand:
        """Part with some work-items."""
        theirs, mine = (
            {block: items for block, here in self.waiting.items() if (items := here & wanted).any()}
            for wanted in (leaving, ~leaving)
        )
        self.waiting = mine
        return _Strand(self.values.copy() if mine else self.values, theirs)


def _is_gate(instruction: ir.Instruction) -> bool:
    return bool(instruction.opname == "call" and instruction.callee.name.startswith("sim:until_"))


class Interpreter:
    def __init__(self, function: ir.Function, hardware: Hardware) -> None:
        self._hardware = hardware
        self._values: list[Any] = [None]  # the first is the address of the arguments
        self._slots = {id(function.args[0]): 0}
        self._variables: set[int] = set()
        self._all_active = True
        numbers = {id(block): number for number, block in enumerate(function.blocks)}
        self._blocks = [[self._translate(each) for each in block.instructions[:-1]] for block in function.blocks]
        self._gates = {
            number: self._blocks[number].pop(0)
            for number, block in enumerate(function.blocks)
            if _is_gate(block.instructions[0])
        }
        self._exits = [
            (
                [self._slot(each) for each in operands if not isinstance(each, ir.Block)],
                [numbers[id(each)] for each in operands if isinstance(each, ir.Block)],
            )
            for operands in (block.instructions[-1].operands for block in function.blocks)
        ]

    def run(self, arguments: Array, work_items: int) -> None:
        parked = self._advance(_Strand([arguments, *self._values[1:]], {0: np.ones(work_items, bool)}))
        while parked:
            parked += self._advance(self._resumed(parked))

    def _advance(self, strand: _Strand) -> list[_Strand]:
        """Run a strand to its end, and return the parts of it that had to stay behind.

        Always run the earliest block that anyone waits at, so that work-items meet again after a branch.
        """
        parked, values = [], strand.values
        while waiting := strand.waiting:
            block = min(waiting)
            if block in self._gates and self._held_up(strand).any():
                parked.append(strand.split(self._whole_waves(waiting[block])))
                continue
            active = self._hardware.active = waiting.pop(block)
            self._all_active = not waiting
            for result, function, operands in self._blocks[block]:
                values[result] = function(*[values[operand] for operand in operands])
            condition, successors = self._exits[block]
            takers = [active & values[condition[0]], active & ~values[condition[0]]] if condition else [active]
            for successor, taken in zip(successors, takers, strict=False):
                if taken.any():
                    waiting[successor] = waiting[successor] | taken if successor in waiting else taken
        return parked

    def _held_up(self, strand: _Strand) -> Array:
        """The work-items that cannot pass the gate which the strand stands at."""
        block = min(strand.waiting)
        _, is_open, operands = self._gates[block]
        active = self._hardware.active = strand.waiting[block]
        return np.asarray(active & ~is_open(*[strand.values[operand] for operand in operands]))

    def _resumed(self, parked: list[_Strand]) -> _Strand:
        """One that can go on. A strand costs as much as all work-items do, so one is split only as a last resort."""
        held_up = []
        for strand in parked:
            held_up.append(self._held_up(strand))
            if not held_up[-1].any():
                parked.remove(strand)
                return strand
        for strand, held in zip(parked, held_up, strict=True):
            if (free := strand.waiting[min(strand.waiting)] & ~self._whole_waves(held)).any():
                return strand.split(self._whole_waves(free))
        return self._hardware.deadlock()

    def _whole_waves(self, items: Array) -> Array:
        return np.isin(self._hardware.waves, self._hardware.waves[items])

    def _slot(self, value: ir.Value) -> int:
        if id(value) not in self._slots:
            self._slots[id(value)] = len(self._values)
            self._values.append(_constant(value) if isinstance(value, ir.Constant) else None)
        return self._slots[id(value)]

    def _translate(self, instruction: ir.Instruction) -> tuple[int, Callable[..., Any], list[int]]:
        operands = instruction.args if instruction.opname == "call" else instruction.operands
        slots = [self._slot(operand) for operand in operands]
        if instruction.opname == "alloca":
            self._variables.add(self._slot(instruction))
            return self._slot(instruction), lambda: None, []
        if instruction.opname == "load" and slots[0] in self._variables:
            return self._slot(instruction), lambda held: held, slots
        if instruction.opname == "store" and slots[1] in self._variables:
            return slots[1], self._assign, slots
        return self._slot(instruction), self._meaning(instruction), slots

    def _assign(self, new: Array, old: Array | None) -> Array:
        return new if self._all_active or old is None else _select(self._hardware.active, new, old)

    def _meaning(self, instruction: ir.Instruction) -> Callable[..., Any]:
        name, hardware, dtype = instruction.opname, self._hardware, _element(instruction.type)
        match name:
            case _ if name in _PURE:
                return _PURE[name]
            case "icmp" | "fcmp":
                compare = _COMPARISONS[instruction.op[-2:]]
                return (lambda a, b: compare(_signed(a), _signed(b))) if instruction.op[0] == "s" else compare
            case "trunc" | "zext" | "uitofp" | "fptoui" | "fpext" | "fptrunc" | "ptrtoint" | "inttoptr":
                return lambda x: x.astype(dtype)
            case "sext" | "sitofp":
                return lambda x: _signed(x).astype(dtype)
            case "fptosi":
                return lambda x: x.astype(f"i{dtype.itemsize}").view(dtype)
            case "bitcast":
                return _reader(instruction.type)
            case "getelementptr":
                step = _bytes(instruction.source_etype)
                return lambda address, index: address + (_signed(index).astype(np.int64) * step).view(np.uint64)
            case "load":
                read, size = _reader(instruction.type), _bytes(instruction.type)
                return lambda address: read(hardware.load(address, size, instruction.align))
            case "store":
                return lambda value, address: hardware.store(address, as_bytes(value), instruction.align)
            case "atomicrmw":
                return hardware.atomic_add
            case "call" if instruction.callee.name.startswith("sim:"):
                operation, *words = instruction.callee.name.split(":")[1:]
                return partial(hardware.operation(operation), *(int(w) if w.isdecimal() else w for w in words))
            case "call" if instruction.callee.name.split(".")[1] in _INTRINSICS:
                return _INTRINSICS[instruction.callee.name.split(".")[1]]
        raise NotImplementedError(f"the simulator cannot run: {instruction}")

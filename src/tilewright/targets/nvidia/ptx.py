"""Inline PTX, with its operands typed by the builder's values."""

import re
from collections.abc import Sequence

from llvmlite import ir

from tilewright.arrays.dtypes import DType, boolean, f32, f64, u32, u64
from tilewright.builder import Builder, Pointer, Space, Value
from tilewright.builder.values import llvm_type

_REGISTER_BY_BITS = {16: "h", 32: "r", 64: "l"}


def _register(dtype: DType) -> str:
    return {f32: "f", f64: "d", boolean: "b"}.get(dtype) or _REGISTER_BY_BITS[dtype.bits]


def _as_literal(text: str) -> str:
    """For LLVM's own text, into which llvmlite pastes it as it is."""
    return re.sub(r"\s+", " ", text).replace('"', r"\22")


def operand_list(first: int, count: int) -> str:
    """A PTX vector of consecutive operands."""
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def switch(index: str, arms: Sequence[str]) -> str:
    """Text that runs one of the arms, by an index on which the warp agrees."""
    labels = [f"ARM{number}" for number in range(len(arms))]
    body = " ".join(f"{label}: {arm} bra.uni END;" for label, arm in zip(labels, arms, strict=True))
    return f"{{ ARMS: .branchtargets {', '.join(labels)}; brx.idx.uni {index}, ARMS; {body} END: }}"


def ptx(
    k: Builder,
    text: str,
    *operands: Value | Pointer,
    results: Sequence[DType] = (),
    updates: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Emit `text`, in which $0, $1, ... are the `updates` (changed in place), the `results`, then `operands`.

    Unless it is `pure`, it keeps its place among memory accesses and other such text.
    """
    inputs = [
        each.address(u64 if each.space is Space.GLOBAL else u32) if isinstance(each, Pointer) else each
        for each in operands
    ]
    outputs = [*(each.dtype for each in updates), *results]
    constraints = [f"={_register(dtype)}" for dtype in outputs] + [_register(each.dtype) for each in inputs]
    constraints += [str(index) for index in range(len(updates))] + ([] if pure else ["~{memory}"])
    types = [llvm_type(dtype) for dtype in outputs]
    returned = ir.LiteralStructType(types) if len(types) > 1 else types[0] if types else ir.VoidType()
    arguments = [each.ir for each in (*inputs, *updates)]
    signature = ir.FunctionType(returned, [argument.type for argument in arguments])
    assembly = ir.InlineAsm(signature, _as_literal(text), ",".join(constraints), side_effect=not pure)
    call = k.ir.call(assembly, arguments)
    set.update(call.attributes, ("nounwind", "readnone" if pure else "convergent"))
    if len(outputs) == 1:
        return [Value(k, call, outputs[0])]
    return [Value(k, k.ir.extract_value(call, index), dtype) for index, dtype in enumerate(outputs)]

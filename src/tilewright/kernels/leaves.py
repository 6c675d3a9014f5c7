"""The leaves of an expression, from both sides: as a launch passes them, and as a kernel reads them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilewright.arrays.dtypes import DType, f64, i64
from tilewright.builder import Builder, Value, complex_numbers
from tilewright.builder.conversions import rounded
from tilewright.graph.expression import Also, Expression, Input, Position, Product, Scalar
from tilewright.graph.lowering import Leaf
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access
from tilewright.targets.launch import Argument, Slot


def scalar_arguments(expression: Expression) -> dict[str, Argument]:
    """What `scalar` reads."""
    arguments: dict[str, Argument] = {}
    for name in {node.name for node in expression.walk() if isinstance(node, Scalar)}:
        arguments |= {f"{way}.{name}": Slot(name) for way in ("scalar", "whole")}
        arguments |= {f"real.{name}": Slot(name, "real"), f"imag.{name}": Slot(name, "imag")}
    return arguments


def scalar(k: Builder, name: str, dtype: DType) -> Value:
    if dtype.is_complex:
        return complex_numbers.join(*(k.argument(f"{part}.{name}", f64) for part in ("real", "imag"))).to(dtype)
    return k.argument(f"whole.{name}", i64) if dtype is i64 else k.argument(f"scalar.{name}", f64).to(dtype)


def named_tensors(
    k: Builder, accesses: Iterable[tuple[str, Access]], expression: Expression, batch_rank: int
) -> dict[str, Tensor]:
    """Those that an expression reads, and those that it writes."""
    written = {node.name for node in expression.walk() if isinstance(node, Also)}
    return {
        name: Tensor.argument(k, f"input.{name}", access, batch_rank, writable=name in written)
        for name, access in accesses
    }


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbours in a row, for which an expression is evaluated. Those beyond the `extent` repeat the last."""

    tensors: Mapping[str, Tensor]
    row: Value
    column: Value
    width: int
    extent: tuple[Value, Value] | None  # None if the run is known to lie inside
    scalars: Mapping[Scalar, Value]
    loaded: Mapping[str, Value] = field(default_factory=dict)  # the tensors that have been read already
    mask: Value | None = None  # on a CPU, in place of an extent: those that exist, in tensors with contiguous rows

    def read(self, leaf: Leaf) -> Value:
        match leaf:
            case Scalar():
                return self.scalars[leaf]
            case Input(name):
                return self.loaded[name] if name in self.loaded else self.load(self.tensors[name])
            case Position(name):
                k, tensor = self.row.k, self.tensors[name]
                start = k.pointer(tensor.origin.name, tensor.origin.dtype).address()
                first = (
                    tensor.at(self.row, self.column).address() - start + k.argument(f"{tensor.origin.name}.shift", i64)
                )
                return first + k.constant(range(self.width), i64) * tensor.column_stride

    def product(self, leaf: Product, dtype: DType, scales: list[Value]) -> Value:
        raise AssertionError("only an epilogue has products")

    def load(self, tensor: Tensor, align: int = 0) -> Value:
        k, extent = self.row.k, self.extent
        line = tensor.starting_at(self.row if extent is None else k.minimum(self.row, extent[0] - 1), 0)
        if line.access.column_stride == 0:
            return line.origin.load()
        if line.access.column_stride == 1 and extent is None:
            return line.at(0, self.column).load(self.width, align=align, where=self.mask)
        columns = [self.column + step for step in range(self.width)]
        return k.vector([line.at(0, c if extent is None else k.minimum(c, extent[1] - 1)).load() for c in columns])

    def write(self, name: str, value: Value) -> None:
        tensor, extent = self.tensors[name], self.extent
        left = None if extent is None else value.k.select(self.row < extent[0], extent[1] - self.column, 0)
        tensor.write(self.row, self.column, rounded(value, tensor.access.dtype), left)

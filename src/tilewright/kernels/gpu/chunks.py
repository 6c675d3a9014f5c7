"""A work-item's 16 bytes of a row of codes, with their scales: loaded at one time, and decoded at a later one."""

from collections.abc import Sequence
from math import gcd

from tilewright.arrays.dtypes import DType, e2m1x2, e8m0, f16, f32, i8, nf4, u8, u32
from tilewright.builder import Builder, Value
from tilewright.builder.fragments import VECTOR_BYTES
from tilewright.formats.decoding import Decoder
from tilewright.kernels.tensor import Tensor
from tilewright.matrix import Access
from tilewright.problem import Gemm

_LEAST_BLOCK = 16


def weights_as_b(problem: Gemm) -> Gemm:
    return problem.transposed if problem.form.decodes_to[0] else problem


def chunk_length(codes: Access) -> int:
    return VECTOR_BYTES * codes.block[1]


def block_length(codes: Access, length: int) -> int:
    """How many codes surely share their scale and zero point, among so many that start on a multiple of that."""
    return gcd(length, *(each.field_block[1] for each in codes.qparams if each.column_stride != 0 or each.field))


def comes_in_chunks(codes: Access) -> bool:
    """Whether its rows are made of aligned chunks, with a scale or two for each."""
    is_aligned = codes.row_major and codes.block[0] == 1 and codes.vector == VECTOR_BYTES
    return is_aligned and not codes.indirect and block_length(codes, _LEAST_BLOCK) == _LEAST_BLOCK


def decoder_for(k: Builder, codes: Access, dtype: DType) -> Decoder:
    return Decoder(k, codes.dtype, *codes.qparam_types, dtype)


def instructions_each(codes: Access, dtype: DType) -> float:
    """About how many it takes to decode one value."""
    scale = codes.qparam_types[0]
    is_scaled_in_f32 = scale is f32 or (scale, dtype) == (e8m0, f16)
    unpacking = {nf4: 2, e2m1x2: 2.4, i8: 2, u8: 2}.get(codes.dtype, 1.4)
    one_by_one = codes.dtype.is_packed and not codes.is_prepacked
    return unpacking + (1.5 if is_scaled_in_f32 else 0.5 * len(codes.qparams)) + one_by_one


def stored_qparams(row: Tensor, columns: range, left: Value) -> list[Value]:
    """A row's scales, and then its zero points, at these columns. Those from column `left` on are 0."""
    k = left.k
    return [
        k.vector([each.starting_at(0, column).stored(1, left - column) for column in columns]) for each in row.qparams
    ]


def named_qparams(codes: Access, qparams: Sequence[Value]) -> tuple[Value | None, Value | None]:
    return qparams[0] if codes.scale else None, qparams[-1] if codes.zero else None


class ChunkReader:
    def __init__(self, k: Builder, codes: Access, dtype: DType) -> None:
        self._codes, self._decoder, length = codes, decoder_for(k, codes, dtype), chunk_length(codes)
        self._blocks = range(0, length, block_length(codes, length))

    def load(self, tensor: Tensor, row: Value | int, column: Value, left: Value) -> list[Value]:
        """So many of the row's codes are `left` from the column on. Where that is none, the values are finite."""
        start = tensor.starting_at(row, column)
        words = left.k.machine.load_once(start.at(0, 0).cast(u32), left > 0)
        return [words, *stored_qparams(start, self._blocks, left)]

    def values(self, loaded: Sequence[Value]) -> list[Value]:
        """In pairs."""
        blocks = self._decoder.prepare(*named_qparams(self._codes, loaded[1:]), len(self._blocks))
        return self._decoder.chunk(loaded[0], blocks, is_interleaved=self._codes.is_interleaved)

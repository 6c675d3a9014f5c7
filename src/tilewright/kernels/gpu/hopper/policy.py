"""How Hopper's tensor cores are made to serve the types, scales and math mode of a product."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tilewright.arrays.dtypes import DType, bf16, c128, e4m3, e5m2, f16, f32, f64, i8, tf32
from tilewright.builder.fragments import Place
from tilewright.kernels.gpu.atom import scale_depth
from tilewright.kernels.gpu.chunks import block_length
from tilewright.kernels.gpu.pieces import PIECES, PRODUCTS
from tilewright.kernels.numerics import numerics_for
from tilewright.matrix import Access
from tilewright.problem import IN_PLACE_SLOT, Form, K

_STEP_BYTES = 128  # the widest swizzle
_OPERANDS = {*product((e4m3, e5m2), repeat=2), *((each, each) for each in (i8, f16, bf16, tf32, f32, f64))}
_UNDECODED = "wgmma takes these quantised factors only prepacked, and only by f16 or bf16"


class Staging(NamedTuple):
    """What a factor is in shared memory."""

    dtype: DType
    pieces: int = 1  # one for each piece, if it was split ahead
    by_lanes: bool = False  # warps read it into their registers, where wgmma would read it in place


@dataclass(frozen=True)
class MainloopPolicy:
    """A complex product is taken as a real one of twice the height and width, with the two parts side by side."""

    types: tuple[DType, DType]  # as the tensor cores take a and b
    parts: int = 1
    promotes: bool = False  # each step is summed from zero, and then added to the total in real f32
    splits: bool = False  # each value into bf16 pieces
    splits_late: bool = False  # the left operand's in registers, which spares it a pass through memory
    codes: tuple[Access | None, Access | None] = (None, None)  # of a or of b transposed, if warps decode them
    slabs: int = 1  # the lines of the other factor in a step
    is_ragged: bool = False  # K ends with a group, and what follows it must be loaded as zeros

    @property
    def size(self) -> int:
        return self.types[0].size

    @property
    def on_wgmma(self) -> bool:
        """wgmma has no f64, which goes to each warp's own instruction."""
        return self.types[0] is not f64

    @property
    def decodes(self) -> bool:
        return any(self.codes)

    @property
    def depth(self) -> int:
        """Of a step."""
        return self.slabs * self.slab

    @property
    def slab(self) -> int:
        """The depth of one line of a factor as it came."""
        return _STEP_BYTES // (f32.size if self.splits else self.size if self.on_wgmma else self.size * self.parts)

    @property
    def products(self) -> tuple[Place, ...]:
        return PRODUCTS if self.splits else ((0, 0),)

    def staging(self, factor: int, is_left: bool) -> Staging:
        """Of a (0) or b (1), as the left operand or the right one."""
        if codes := self.codes[factor]:
            return Staging(codes.dtype, by_lanes=True)
        if self.splits:
            return Staging(f32, by_lanes=True) if self.splits_late and is_left else Staging(bf16, PIECES)
        return Staging(self.types[factor], by_lanes=not self.on_wgmma)

    def is_k_major(self, factor: Access) -> bool:
        """How a, or b transposed, lies in shared memory. wgmma can only transpose 16-bit elements."""
        return factor.row_major or (self.on_wgmma and self.size != 2) or (self.parts > 1 and factor.row_stride != 1)


@lru_cache(256)
def policy_for(form: Form) -> MainloopPolicy | str:
    """The policy, or why there is none."""
    a, b, operand = form.a.dtype, form.b.dtype, form.operand
    for factor, dtype in enumerate(form.decodes_to):
        if dtype is not None:
            return _decoding(form.b.transposed if factor else form.a, factor, dtype)
    row = next(row for row in numerics_for(*form.types) if row.operands in _OPERANDS)
    if row.operands[0].size == 1:
        if scale_depth(form) % _STEP_BYTES:
            return f"scales can change only every {_STEP_BYTES} steps of K"
        return MainloopPolicy(row.operands, promotes=form.is_scaled or row.promotes)
    if form.a.is_encoded or form.b.is_encoded or (a.size == 1) != (b.size == 1):
        return _UNDECODED
    parts = 2 if operand.is_complex else 1
    if parts == 2 and not a.plain is b.plain is operand:
        return "it takes complex factors of one type"
    if operand is c128 and not all(1 in (each.row_stride, each.column_stride) for each in (form.a, form.b)):
        return "it takes complex128 with contiguous rows or columns"
    if row.operands[0] is f32:
        return "math='ieee' forbids splitting"
    # A value that fails to split late is found after results have been stored, and those may have been c.
    late = row.splits and parts == 1 and IN_PLACE_SLOT not in dict(form.inputs)
    is_ragged = form.groups is not None and form.groups.axis == K
    return MainloopPolicy(row.operands, parts, row.promotes, row.splits, late, is_ragged=is_ragged)


def _decoding(codes: Access, factor: int, dtype: DType) -> MainloopPolicy | str:
    if dtype.bits != 16:
        return _UNDECODED
    if not (codes.row_major and codes.block[0] == 1 and block_length(codes, 16) == 16):
        return "it decodes rows of codes that run along K, in blocks of a multiple of 16"
    codes = codes.unaligned
    return MainloopPolicy((dtype, dtype), codes=(None, codes) if factor else (codes, None))


def policy_of(form: Form) -> MainloopPolicy:
    """For a form that is known to have one."""
    policy = policy_for(form)
    assert not isinstance(policy, str), policy
    return policy

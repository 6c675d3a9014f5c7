"""The formats of weights that go by a name."""

from typing import NamedTuple

from tilewright.arrays.dtypes import DType, bf16, e2m1x2, e4m3, e8m0, f16, f32, i4, i8, nf4, u4, u8
from tilewright.formats.format import WHOLE, Block, Format


class Scheme(NamedTuple):
    """For a weight of shape [N, K]."""

    dtype: DType
    block: Block
    scale_dtype: DType | None  # None for f16 under f16 activations, and bf16 under others
    zero_dtype: DType | None = None

    @property
    def has_tensor_scale(self) -> bool:
        """The range of e4m3 is too small for scales by itself."""
        return self.scale_dtype is e4m3

    def format(self, activations: DType) -> Format:
        scale_dtype = self.scale_dtype or (f16 if activations is f16 else bf16)
        return Format(self.dtype, scale_dtype, self.block, (1, 2 if self.dtype.is_packed else 1), self.zero_dtype)


SCHEMES = {
    "int4": Scheme(i4, (1, 128), None),
    "uint4": Scheme(u4, (1, 128), None, u8),
    "nf4": Scheme(nf4, (1, 64), f32),
    "mxfp4": Scheme(e2m1x2, (1, 32), e8m0),
    "nvfp4": Scheme(e2m1x2, (1, 16), e4m3),
    "int8": Scheme(i8, (1, WHOLE), f32),
    "fp8": Scheme(e4m3, (128, 128), f32),
}

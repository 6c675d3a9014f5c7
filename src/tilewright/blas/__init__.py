"""rocBLAS's GEMM family: its names, its order of arguments, its column-major storage and its statuses."""

from tilewright.blas.dispatch import solutions
from tilewright.blas.enums import (
    AtomicsMode,
    BlasError,
    DataType,
    Fill,
    GemmAlgo,
    GemmFlags,
    MathMode,
    Operation,
    PointerMode,
    Status,
)
from tilewright.blas.functions import Precision as _Precision
from tilewright.blas.functions import RankK as _RankK
from tilewright.blas.functions import gemm_batched_ex, gemm_ex, gemm_strided_batched_ex
from tilewright.blas.handle import Handle

_any, _h, _s, _d, _c, _z = map(_Precision, (None, *map(DataType.__getitem__, "hsdcz")))

gemm, gemm_batched, gemm_strided_batched = _any.gemm, _any.gemm_batched, _any.gemm_strided_batched
hgemm, hgemm_batched, hgemm_strided_batched = _h.gemm, _h.gemm_batched, _h.gemm_strided_batched
sgemm, sgemm_batched, sgemm_strided_batched = _s.gemm, _s.gemm_batched, _s.gemm_strided_batched
dgemm, dgemm_batched, dgemm_strided_batched = _d.gemm, _d.gemm_batched, _d.gemm_strided_batched
cgemm, cgemm_batched, cgemm_strided_batched = _c.gemm, _c.gemm_batched, _c.gemm_strided_batched
zgemm, zgemm_batched, zgemm_strided_batched = _z.gemm, _z.gemm_batched, _z.gemm_strided_batched
gemmt, gemmt_batched, gemmt_strided_batched = _any.gemmt, _any.gemmt_batched, _any.gemmt_strided_batched
sgemmt, sgemmt_batched, sgemmt_strided_batched = _s.gemmt, _s.gemmt_batched, _s.gemmt_strided_batched
dgemmt, dgemmt_batched, dgemmt_strided_batched = _d.gemmt, _d.gemmt_batched, _d.gemmt_strided_batched
cgemmt, cgemmt_batched, cgemmt_strided_batched = _c.gemmt, _c.gemmt_batched, _c.gemmt_strided_batched
zgemmt, zgemmt_batched, zgemmt_strided_batched = _z.gemmt, _z.gemmt_batched, _z.gemmt_strided_batched
syrk, syrk_batched, syrk_strided_batched = _RankK("syrk", None).forms
ssyrk, ssyrk_batched, ssyrk_strided_batched = _RankK("syrk", DataType.s).forms
dsyrk, dsyrk_batched, dsyrk_strided_batched = _RankK("syrk", DataType.d).forms
csyrk, csyrk_batched, csyrk_strided_batched = _RankK("syrk", DataType.c).forms
zsyrk, zsyrk_batched, zsyrk_strided_batched = _RankK("syrk", DataType.z).forms
herk, herk_batched, herk_strided_batched = _RankK("herk", None).forms
cherk, cherk_batched, cherk_strided_batched = _RankK("herk", DataType.c).forms
zherk, zherk_batched, zherk_strided_batched = _RankK("herk", DataType.z).forms

__all__ = [  # noqa: RUF022
    "Handle", "BlasError", "Status", "solutions",
    "AtomicsMode", "DataType", "Fill", "GemmAlgo", "GemmFlags", "MathMode", "Operation", "PointerMode",
    "gemm", "gemm_batched", "gemm_strided_batched",
    "hgemm", "hgemm_batched", "hgemm_strided_batched",
    "sgemm", "sgemm_batched", "sgemm_strided_batched",
    "dgemm", "dgemm_batched", "dgemm_strided_batched",
    "cgemm", "cgemm_batched", "cgemm_strided_batched",
    "zgemm", "zgemm_batched", "zgemm_strided_batched",
    "gemmt", "gemmt_batched", "gemmt_strided_batched",
    "sgemmt", "sgemmt_batched", "sgemmt_strided_batched",
    "dgemmt", "dgemmt_batched", "dgemmt_strided_batched",
    "cgemmt", "cgemmt_batched", "cgemmt_strided_batched",
    "zgemmt", "zgemmt_batched", "zgemmt_strided_batched",
    "syrk", "syrk_batched", "syrk_strided_batched",
    "ssyrk", "ssyrk_batched", "ssyrk_strided_batched",
    "dsyrk", "dsyrk_batched", "dsyrk_strided_batched",
    "csyrk", "csyrk_batched", "csyrk_strided_batched",
    "zsyrk", "zsyrk_batched", "zsyrk_strided_batched",
    "herk", "herk_batched", "herk_strided_batched",
    "cherk", "cherk_batched", "cherk_strided_batched",
    "zherk", "zherk_batched", "zherk_strided_batched",
    "gemm_ex", "gemm_batched_ex", "gemm_strided_batched_ex",
]  # fmt: skip

"""rocBLAS's signatures. Each function only puts its arguments in the order of the widest."""

from collections.abc import Callable
from typing import Any

from tilewright.blas.dispatch import run
from tilewright.blas.enums import DataType
from tilewright.blas.handle import Handle

# One argument to a line, as the formatter would have it, hides how the signatures build on each other.
# fmt: off


class Precision:
    """The functions for one type, or for the type of whichever arrays they are given."""

    def __init__(self, type_: DataType | None) -> None:
        self._rest = (*[type_] * 5, 0, 0)

    def gemm(
        self, handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
        a: Any, lda: int, b: Any, ldb: int, beta: Any, c: Any, ldc: int,
    ) -> None:
        """C = alpha * op(A) @ op(B) + beta * C, where op(A) is m by k and op(B) is k by n.

        Matrices are column-major in flat arrays: element (i, j) of A is `a[i + j * lda]`. An operation is "N", "T" or
        "C". A failure raises `BlasError`, before anything is written.
        """
        run(handle, "gemm", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, None),
            m, n, k, 1, lda, ldb, ldc, ldc, 0, 0, 0, 0, 0)

    def gemm_batched(
        self, handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
        a: Any, lda: int, b: Any, ldb: int, beta: Any, c: Any, ldc: int, batch_count: int,
        *, offset_a: int = 0, offset_b: int = 0, offset_c: int = 0,
    ) -> None:
        """`gemm` on matrices that lie anywhere, in one launch.

        `a`, `b` and `c` are sequences of flat arrays or, if the function names the type, int64 arrays of addresses
        on the device. Each matrix starts its operand's offset, in elements, past its pointer.
        """
        run(handle, "gemm_batched", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, None),
            m, n, k, batch_count, lda, ldb, ldc, ldc, offset_a, offset_b, offset_c, offset_c, 0)

    def gemm_strided_batched(
        self, handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
        a: Any, lda: int, stride_a: int, b: Any, ldb: int, stride_b: int,
        beta: Any, c: Any, ldc: int, stride_c: int, batch_count: int,
    ) -> None:
        """`gemm` on matrices that follow each other at a stride, in elements. A stride of 0 shares a factor."""
        run(handle, "gemm_strided_batched", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, None),
            m, n, k, batch_count, lda, ldb, ldc, ldc, stride_a, stride_b, stride_c, stride_c, 0)

    def gemmt(
        self, handle: Handle, uplo: Any, trans_a: Any, trans_b: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, b: Any, ldb: int, beta: Any, c: Any, ldc: int,
    ) -> None:
        """`gemm` on one triangle of a square C, "U" or "L". The other is neither read nor written."""
        run(handle, "gemmt", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, uplo),
            n, n, k, 1, lda, ldb, ldc, ldc, 0, 0, 0, 0, 0)

    def gemmt_batched(
        self, handle: Handle, uplo: Any, trans_a: Any, trans_b: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, b: Any, ldb: int, beta: Any, c: Any, ldc: int, batch_count: int,
    ) -> None:
        run(handle, "gemmt_batched", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, uplo),
            n, n, k, batch_count, lda, ldb, ldc, ldc, 0, 0, 0, 0, 0)

    def gemmt_strided_batched(
        self, handle: Handle, uplo: Any, trans_a: Any, trans_b: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, stride_a: int, b: Any, ldb: int, stride_b: int,
        beta: Any, c: Any, ldc: int, stride_c: int, batch_count: int,
    ) -> None:
        run(handle, "gemmt_strided_batched", (alpha, beta, a, b, c, c), (trans_a, trans_b, *self._rest, uplo),
            n, n, k, batch_count, lda, ldb, ldc, ldc, stride_a, stride_b, stride_c, stride_c, 0)


class RankK:
    """syrk or herk, for one type or for that of whichever arrays it is given."""

    def __init__(self, routine: str, type_: DataType | None) -> None:
        self._routine, self._rest = routine, (*[type_] * 5, 0, 0)

    def single(
        self, handle: Handle, uplo: Any, trans_a: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, beta: Any, c: Any, ldc: int,
    ) -> None:
        """One triangle of C = alpha * op(A) @ op(A).T + beta * C, "U" or "L", where op(A) is n by k.

        herk conjugates the transpose, takes real scalars, and leaves a real diagonal.
        """
        run(handle, self._routine, (alpha, beta, a, a, c, c), (trans_a, None, *self._rest, uplo),
            n, n, k, 1, lda, lda, ldc, ldc, 0, 0, 0, 0, 0)

    def batched(
        self, handle: Handle, uplo: Any, trans_a: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, beta: Any, c: Any, ldc: int, batch_count: int,
    ) -> None:
        run(handle, f"{self._routine}_batched", (alpha, beta, a, a, c, c), (trans_a, None, *self._rest, uplo),
            n, n, k, batch_count, lda, lda, ldc, ldc, 0, 0, 0, 0, 0)

    def strided_batched(
        self, handle: Handle, uplo: Any, trans_a: Any, n: int, k: int, alpha: Any,
        a: Any, lda: int, stride_a: int, beta: Any, c: Any, ldc: int, stride_c: int, batch_count: int,
    ) -> None:
        run(handle, f"{self._routine}_strided_batched", (alpha, beta, a, a, c, c), (trans_a, None, *self._rest, uplo),
            n, n, k, batch_count, lda, lda, ldc, ldc, stride_a, stride_a, stride_c, stride_c, 0)

    @property
    def forms(self) -> tuple[Callable[..., None], Callable[..., None], Callable[..., None]]:
        return self.single, self.batched, self.strided_batched


def gemm_ex(
    handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
    a: Any, a_type: Any, lda: int, b: Any, b_type: Any, ldb: int,
    beta: Any, c: Any, c_type: Any, ldc: int, d: Any, d_type: Any, ldd: int,
    compute_type: Any, algo: Any = 0, solution_index: int = 0, flags: Any = 0,
) -> None:
    """D = alpha * op(A) @ op(B) + beta * C, with the types named. `d` may be `c`, and arrays may be raw uint8 bytes.

    With `algo="solution_index"`, a positive `solution_index` picks one of the kernels that `solutions` lists.
    """
    run(handle, "gemm_ex", (alpha, beta, a, b, c, d),
        (trans_a, trans_b, a_type, b_type, c_type, d_type, compute_type, algo, flags, None),
        m, n, k, 1, lda, ldb, ldc, ldd, 0, 0, 0, 0, solution_index)


def gemm_batched_ex(
    handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
    a: Any, a_type: Any, lda: int, b: Any, b_type: Any, ldb: int,
    beta: Any, c: Any, c_type: Any, ldc: int, d: Any, d_type: Any, ldd: int, batch_count: int,
    compute_type: Any, algo: Any = 0, solution_index: int = 0, flags: Any = 0,
    *, offset_a: int = 0, offset_b: int = 0, offset_c: int = 0, offset_d: int = 0,
) -> None:
    """`gemm_ex` on the pointer arrays of `gemm_batched`."""
    run(handle, "gemm_batched_ex", (alpha, beta, a, b, c, d),
        (trans_a, trans_b, a_type, b_type, c_type, d_type, compute_type, algo, flags, None),
        m, n, k, batch_count, lda, ldb, ldc, ldd, offset_a, offset_b, offset_c, offset_d, solution_index)


def gemm_strided_batched_ex(
    handle: Handle, trans_a: Any, trans_b: Any, m: int, n: int, k: int, alpha: Any,
    a: Any, a_type: Any, lda: int, stride_a: int, b: Any, b_type: Any, ldb: int, stride_b: int,
    beta: Any, c: Any, c_type: Any, ldc: int, stride_c: int, d: Any, d_type: Any, ldd: int, stride_d: int,
    batch_count: int, compute_type: Any, algo: Any = 0, solution_index: int = 0, flags: Any = 0,
) -> None:
    """`gemm_ex` on the strided batches of `gemm_strided_batched`."""
    run(handle, "gemm_strided_batched_ex", (alpha, beta, a, b, c, d),
        (trans_a, trans_b, a_type, b_type, c_type, d_type, compute_type, algo, flags, None),
        m, n, k, batch_count, lda, ldb, ldc, ldd, stride_a, stride_b, stride_c, stride_d, solution_index)

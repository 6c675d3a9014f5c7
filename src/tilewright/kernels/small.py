"""Which products count as a batch of tiny matrices, and so earn a kernel for their exact sizes."""

from functools import lru_cache

from tilewright.problem import Gemm

MAX_SIDE, MAX_DEPTH, MIN_BATCH = 64, 256, 16
_MIN_ROWS = 4096  # a single product must be this tall before it is read as a batch


@lru_cache(16)
def as_tiny_batch(problem: Gemm) -> Gemm | str:
    """The problem as such a batch, or why it is none.

    A batch that shares b reaches the planner as one tall product, and is taken apart again here.
    """
    if problem.is_encoded:
        return "it takes neither packed factors nor scales in blocks"
    if problem.form.products > 1:
        return "it computes one product at a time"
    is_single = problem.batch == 1 and not problem.is_indirect
    if is_single and problem.n >= _MIN_ROWS and not problem.b.row_major:
        problem = problem.transposed
    if is_single and problem.m >= _MIN_ROWS:
        problem = problem.rows_as_batch(next(rows for rows in (4, 3, 2, 1) if problem.m % rows == 0))
    if max(problem.m, problem.n) > MAX_SIDE or not 0 < problem.k <= MAX_DEPTH:
        return f"it takes M and N up to {MAX_SIDE}, and K from 1 to {MAX_DEPTH}"
    if problem.batch < MIN_BATCH:
        return f"it is compiled for exact sizes, which takes a batch of at least {MIN_BATCH} to be worth it"
    return problem

"""Typical sizes: a problem's own, rounded up so that it shares them with its neighbours.

The model ranks the instances at those, so a new size seldom needs a new ranking. They follow from the problem alone,
so a choice never depends on which calls came before it.
"""

from dataclasses import fields, replace
from functools import lru_cache
from itertools import repeat
from math import gcd

from tilewright.integers import round_up
from tilewright.kernels.small import MAX_SIDE, as_tiny_batch
from tilewright.matrix import Matrix
from tilewright.problem import Gemm
from tilewright.symbolic import concrete, opaque
from tilewright.targets.chips import Chip, Cpu

_FAR = 1 << 12  # in elements. It stands for any stride, since the model only looks at their alignment.
_CACHE_LINE = 128
_shared = lru_cache(1024)(Gemm)  # since caches know a problem by its identity


def _rounded(size: int, bits: int) -> int:
    """Up to so many significant bits."""
    return -(-size >> dropped << dropped) if (dropped := size.bit_length() - bits) > 0 else size


def _short_of_16_bytes(count: int, element_bytes: int) -> int:
    """The fewest elements that are aligned as so many are: to 16 bytes, to 4, or to less."""
    common = gcd(count * element_bytes, 16)
    return 0 if common == 16 else max(4 // element_bytes, 1) if common >= 4 else 1


def _on_cpu(size: int) -> int:
    return size if size <= 24 else round_up(size, 4) if size <= 96 else _rounded(round_up(size, 16), 4)


def _on_gpu(size: int, bits: int, line_element_bytes: int) -> int:
    """The waves follow the number of tiles. Where an operand's lines are this long, they keep their alignment."""
    if size <= 16:
        return size if size <= 1 or line_element_bytes else round_up(size, 8)
    grain = 16 if size <= 256 else 32 if size <= 512 else 64
    return _rounded(round_up(size, grain), bits) - _short_of_16_bytes(size, line_element_bytes)


@opaque
@lru_cache(16)  # a call may try several replays
def _sizes(is_cpu: bool, is_tiny: bool, lines: tuple[int, ...], m: int, n: int, k: int, *batch: int) -> tuple[int, ...]:
    if is_tiny:  # kernels are compiled for the very sizes, except a long one, which they cut by its divisors
        m, n = (x if x <= MAX_SIDE else round_up(_rounded(x, 3), 12) + gcd(x, 12) % 12 for x in (m, n))
    elif is_cpu:  # the time is nearly proportional to many register tiles. K goes down, as it does for split-K.
        m, n, k = _on_cpu(m), _on_cpu(n), -_rounded(-k, 3)
    else:
        m, n, k = map(_on_gpu, (m, n, k), (7, 7, 4), lines)
    return *map(_rounded, batch, repeat(2 if is_cpu else 5)), m, n, k


@opaque
def _stride(stride: int, element_bytes: int, far: int) -> int:
    if -1 <= stride <= 1:
        return stride
    if stride * element_bytes % _CACHE_LINE:
        far += _short_of_16_bytes(stride, element_bytes) or max(gcd(stride * element_bytes, 32) // element_bytes, 1)
    return far if stride > 0 else -far


def typical(problem: Gemm, chip: Chip) -> Gemm:
    """It is one object for all the problems that share it."""
    problem = problem.evened
    a, b, is_cpu, is_tiny = problem.a, problem.b, isinstance(chip, Cpu), isinstance(as_tiny_batch(problem), Gemm)
    along_lines = not a.row_major, b.row_major, a.row_major or not b.row_major
    lines = tuple(min(a.dtype.size, b.dtype.size) * each for each in along_lines)
    *batch, m, n, k = concrete(_sizes(is_cpu, is_tiny, lines, problem.m, problem.n, problem.k, *problem.batch_shape))

    def resized(matrix: Matrix, *sides: int) -> Matrix:
        size = _CACHE_LINE if is_cpu else matrix.dtype.size  # a CPU's kernels take any alignment
        fars = *[_FAR] * len(batch), *((2 * _FAR, _FAR) if matrix.row_major else (_FAR, 2 * _FAR))
        strides = matrix.strides if is_tiny else map(_stride, matrix.strides, repeat(size), fars)
        alike = replace(matrix, shape=(*batch, *sides), strides=(*map(concrete, strides),), offset=0)
        return alike.with_qparams(lambda each: resized(each, *sides))

    inputs = tuple(resized(each, m, n) for each in problem.inputs)
    new = replace(problem, a=resized(a, m, k), b=resized(b, k, n), out=resized(problem.out, m, n), inputs=inputs)
    return _shared(*(getattr(new, field.name) for field in fields(new)))

"""Fresh problems of a kind: each is a suite's row with all its sizes drawn anew."""

from dataclasses import replace
from math import gcd, prod
from random import Random

from tilewright.bench.case import BLOCK_FP8, EXPERT_SCHEMES, Case
from tilewright.integers import round_up

_SPREAD = 1.5  # a size moves by up to this factor, either way
_LAYER, _PIECE = 64, 8  # what sizes are multiples of in real layers, and where rows are 16 bytes
_ROWS = {"4_bit_decode": (1, 16), "4_bit_batch": (17, 128), "4_bit_prefill": (129, 1 << 20)}


def _near(size: int, dice: Random) -> int:
    """As well aligned as `size`, or as badly: that is what sets many kinds of problem apart."""
    grain, drawn = gcd(size, _LAYER), size * _SPREAD ** dice.uniform(-1, 1)
    if size <= _LAYER:
        grain = gcd(grain, _PIECE)
    count = max(round(drawn / grain), 1)
    return grain * (count | 1 if grain < _PIECE < size else count)


def _with_weight_like(case: Case, dice: Random) -> Case:
    """Any number of rows that the group allows, by a weight of whole blocks. cuBLAS's blockwise fp8 asks for more."""
    assert case.weight_format
    least, most = _ROWS.get(case.group, (1, 1 << 20))
    m = min(max(round(case.m * _SPREAD ** dice.uniform(-1, 1)), least), most)
    n, k = map(round_up, (_near(case.n, dice), _near(case.k, dice)), case.weight_format.scale_block)
    if case.op == BLOCK_FP8:
        m, k = round_up(m, 4), round_up(k, 512)
    return replace(case, m=m, n=n, k=k, origin="drawn")


def _routed_like(case: Case, dice: Random) -> Case:
    """Any number of rows and of groups, by weights of whole blocks."""
    m, batch = (max(round(size * _SPREAD ** dice.uniform(-1, 1)), 1) for size in (case.m, case.batch))
    block = scheme.block[1] if (scheme := EXPERT_SCHEMES.get(case.op)) else 1
    n, k = (round_up(_near(size, dice), block) for size in (case.n, case.k))
    return replace(case, m=m, n=n, k=k, batch=batch, origin="drawn")


def like(case: Case, dice: Random) -> Case:
    """Equal sides of an interaction stay equal, and a batch keeps about its bytes."""
    if case.weight_format:
        return _with_weight_like(case, dice)
    if case.is_routed:
        return _routed_like(case, dice)
    m, n, k = sizes = [_near(size, dice) for size in (case.m, case.n, case.k)]
    n = m if case.op in ("forward", "backward") else n
    growth = (prod(sizes) / (case.m * case.n * case.k)) ** (2 / 3)
    return replace(
        case, m=m, n=n, k=k, batch=max(round(case.batch / growth), 1) if case.batch > 1 else 1, origin="drawn"
    )

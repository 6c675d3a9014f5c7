"""A replay gives what the computation itself would, or gives up."""

import math
from functools import lru_cache
from itertools import product

import pytest

from tilewright.symbolic import Recording, concrete, gcd, opaque

_cached = lru_cache(lambda x: 3 * x)
COMPUTATIONS = {
    "arithmetic": lambda x, y: [-(-x // y) * y, 2**x % 7, 1 << y.bit_length(), x / y, *divmod(9, y), gcd(x, 4)],
    "rounding": lambda x, y: [math.ceil(x / y), round(x / y), abs(x - y), int(x / 4)],
    "branches": lambda x, y: [min(x, y), max(x, 4), x % 2 or y, *sorted((x, y, 3))],
    "loops": lambda x, y: [sum(y * each for each in range(x // 4))],
    "caches": lambda x, y: [_cached(x // 4) + y, {0: 5}.get(y % 2, x)],
    "text": lambda x, y: [len(f"{x // 4}{x // 4!r}") + y],
    "opaque": lambda x, y: [*opaque(lambda pair: sorted(pair))((x, y)), concrete(opaque(max)(x, 6))],
}


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_replay_agrees_wherever_its_guards_hold(name):
    compute, points, others = COMPUTATIONS[name], [*product(range(1, 9), repeat=2)], 0
    for recorded in points:
        recording = Recording(recorded)
        replay = recording.finish(compute(*recording.inputs))
        agreeing = [point for point in points if isinstance(replay(*point), list)]
        assert recorded in agreeing
        assert all(replay(*point) == compute(*point) for point in agreeing)
        others += len(agreeing) - 1
    assert others > len(points)

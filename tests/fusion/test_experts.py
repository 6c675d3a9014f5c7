"""A whole layer of experts as one launcher, against a loop in f64."""

import numpy as np
import pytest

from tilewright.fusion.experts import Experts
from tilewright.products.gated import Gate
from tilewright.runtime.dispatch import describe, run

from exact_weights import exact_weight, placed
from quantized import to_device
from support import SMALL_HOPPER, TORCH_GPU, bf16, f32, normal, on, widened


def looped(x, gate_up, down, bias, weights, ids):
    result = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if 0 <= expert < len(down):
            gate, up = np.split(widened(gate_up[expert]) @ widened(x[token]), 2)
            row = widened(down[expert]) @ (gate * (1 + np.tanh(gate / 2)) / 2 * up) + bias[expert]
            result[token] += weights[token, slot] * row
    return result


@on("cpu", "sim:sm_80", SMALL_HOPPER, TORCH_GPU)
@pytest.mark.parametrize(
    ("tokens", "scheme", "batch_invariant"),
    [(1, None, False), (1, "int4", False), (13, None, False), (13, "mxfp4", False), (64, None, False), (1, None, True)],
)
def test_a_layer_matches_a_loop(backend, tokens, scheme, batch_invariant):
    """Leaving out one k of 128 would change a result by a tenth."""
    x, bias, weights = normal((tokens, 128), bf16), normal((3, 128), f32), normal((tokens, 4), f32)
    ids = np.resize(np.int64([2, -1, 0, 2, 3]), (tokens, 4))
    arrays, values = {"x": x, "down_bias": bias, "weights": weights, "ids": ids}, []
    arrays = {name: to_device(backend, each) for name, each in arrays.items()}
    for name, rows in (("gate_up", 256), ("down", 128)):
        matrices, exact = exact_weight(scheme, (3, rows, 128)) if scheme else (normal((3, rows, 128), bf16),) * 2
        arrays[name] = placed(backend, x, matrices)[1].T if scheme else to_device(backend, matrices).mT
        values.append(exact)
    settings = Gate("silu"), backend.target, "default", batch_invariant
    found, expected = run(Experts, arrays, (), settings), looped(x, *values, bias, weights, ids)
    error = widened(backend._get(found) if backend.is_gpu else found) - expected
    assert (np.linalg.norm(error, axis=1) < 0.01 * np.linalg.norm(expected, axis=1)).all()
    kernels = {launch.kernel.name for launch in describe(Experts, arrays, settings).schedule.launches}
    assert ("route" in str(kernels)) == (tokens > 1 or batch_invariant)
    if scheme or batch_invariant or tokens == 1 or backend.target in ("cpu", "sim:sm_80"):  # where no loader gathers
        assert ("gather_rows" in kernels) == (tokens > 1 or batch_invariant)
    if tokens == 64 and backend.target == SMALL_HOPPER:
        assert "gather_rows" not in kernels, "the first product's loader gathers these"

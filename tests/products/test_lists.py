"""Lists of unequal matrices, against a product in f64 for each pair."""

from unittest.mock import patch

import numpy as np
import pytest

import tilewright as tw
from tilewright.products import lists

from quantized import to_device
from support import (
    TORCH_GPU,
    assert_product,
    bf16,
    capturing,
    f32,
    factors,
    normal,
    on,
    poisoned,
    small_integers,
    widened,
)

ON_GPUS = on("sim:sm_80", "sim:gfx942", "sim:sm_90", TORCH_GPU)
ALIGNED = [(3, 8, 72), (70, 136, 16), (1, 24, 200), (33, 16, 8)]


def listed(backend, a, b, **options):
    """The results, and how many pairs each shared launch had."""
    given = {
        name: [to_device(backend, x) for x in each] if isinstance(each, list) else each
        for name, each in options.items()
    }
    a, b = ([to_device(backend, x) for x in each] for each in (a, b))
    with patch.object(lists, "run_jointly", wraps=lists.run_jointly) as jointly:
        results = tw.grouped_matmul(a, b, target=backend.target, **given)
    return [backend._get(x) if backend.is_gpu else x for x in results], [len(x.args[0]) for x in jointly.call_args_list]


@on("cpu", "sim:sm_80", TORCH_GPU)
def test_pairs_of_any_size_with_a_bias_each(backend):
    shapes = [(3, 5, 7), (40, 1, 16), (0, 2, 3), (9, 67, 35), (4, 4, 0), (70, 3, 129)]
    a, b = zip(*(factors(*sizes, f32) for sizes in shapes), strict=True)
    biases = [normal((n,), f32) for _, n, _ in shapes]
    for out, *each, bias in zip(listed(backend, a, b, bias=biases, alpha=2)[0], a, b, biases, strict=True):
        assert_product(out, *each, alpha=2, bias=bias)


@ON_GPUS
@pytest.mark.parametrize(("layout", "split_k"), [("NT", None), ("NN", 3)])
def test_small_pairs_share_one_launch(backend, layout, split_k):
    a, b = zip(*(factors(*sizes, bf16, layout, (), small_integers) for sizes in ALIGNED), strict=True)
    outs = [poisoned((m, n + 8 * m), f32)[:, :n] for m, n, _ in ALIGNED]
    results, shared = listed(backend, a, b, out=outs, split_k=split_k, alpha=to_device(backend, f32([2])))
    assert shared == [len(ALIGNED)]
    for out, left, right in zip(results, a, b, strict=True):
        np.testing.assert_array_equal(out, 2 * widened(left) @ widened(right))
    assert backend.is_gpu or all(np.isnan(x.base[:, x.shape[1] :]).all() for x in outs)


@pytest.mark.parametrize("chained", [False, True])
def test_a_result_may_be_its_own_c_or_a_later_factor(chained):
    x, w, first, second = (small_integers((8, 8), f32, seed) for seed in range(4))
    wanted = x @ w + first
    wanted = [wanted, (wanted if chained else x) @ w + second]
    outs = [first, second]
    tw.grouped_matmul([x, first if chained else x], [w, w], c=outs, out=outs, target="sim:sm_80")
    np.testing.assert_array_equal(outs, wanted)


def test_a_bad_pair_is_named_before_any_result_is_written():
    x, outs = np.ones((4, 4), f32), [poisoned((4, 4), f32) for _ in range(3)]
    with pytest.raises(ValueError, match=r"in pair 2: .*do not match"):
        tw.grouped_matmul([x, x, x], [x, x, x[:3]], out=outs, target="sim:sm_80")
    with pytest.raises(ValueError, match=r"in pair 0: .*no instance 'none'"):
        tw.grouped_matmul([x, x, x], [x, x, x], out=outs, instance="none", target="sim:sm_80")
    assert np.isnan(outs).all()


@on(TORCH_GPU)
def test_a_captured_list_replays_on_new_values(backend):
    import torch

    a, b = zip(*(factors(*sizes, bf16, "NT", (), small_integers) for sizes in ALIGNED), strict=True)
    lefts, rights = ([to_device(backend, x) for x in each] for each in (a, b))
    with capturing(graph := torch.cuda.CUDAGraph()):
        results = tw.grouped_matmul(lefts, rights, out_dtype="f32")
    torch._foreach_neg_(lefts)
    graph.replay()
    for out, left, right in zip(results, a, b, strict=True):
        np.testing.assert_array_equal(backend._get(out), -widened(left) @ widened(right))

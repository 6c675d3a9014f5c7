"""The grouped product's gradients, against a loop of torch's products."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

from twins import drawn, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
SIZES = [3, 0, 5]


def looped(a, b):
    stretches = [slice(0, 3), slice(3, 3), slice(3, 8)]
    if b.ndim == 2:
        return torch.stack([a[:, each] @ b[each] for each in stretches])
    products = [a[each] @ matrix for each, matrix in zip(stretches, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(a) - 8, b.shape[2])])


def ours(a, b):
    return tw.torch.grouped_matmul(a, b, ends=torch.tensor(SIZES, device=a.device).cumsum(0))


@pytest.mark.parametrize("shapes", [[(10, 6), (3, 6, 4)], [(6, 10), (10, 4)]], ids=["rows", "k"])
def test_both_cuts_have_gradients_of_any_order_and_tangents(device, shapes):
    def second(function):
        return lambda a, b: torch.autograd.grad(function(a, b).square().sum(), a, create_graph=True)[0]

    tensors = drawn(*shapes, device=device)
    assert_close(with_gradients(ours, tensors), with_gradients(looped, tensors))
    assert_close(with_gradients(second(ours), tensors), with_gradients(second(looped), tensors))
    assert_close(*(torch.func.jvp(each, (*tensors,), (*tensors,)) for each in (ours, looped)))


@pytest.mark.parametrize(
    ("column", "sizes", "expected"),
    [
        ([1] * 3, [2, 0, 1], [2, 0, 1]),
        ([1] * 3, [0, 0, 0], [0, 0, 0]),
        ([1] * 3 + [torch.nan] * 3, [1, 2], [1, 2]),
        ([1] * 5 + [2] * 7 + [3] * 9 + [4] * 11, [5, 7, 9, 11], [5, 14, 27, 44]),
    ],
    ids=["empty", "all empty", "unused rows", "unaligned"],
)
def test_the_gradients_of_a_sum(device, column, sizes, expected):
    """The gradient that a sum hands back has strides of zero."""
    like = {"dtype": torch.float64, "device": device}
    x = torch.tensor(column, **like)[:, None].repeat(1, 4).requires_grad_()
    w, used = torch.ones(len(sizes), 4, 6, **like, requires_grad=True), sum(sizes)
    y = tw.torch.grouped_matmul(x, w, sizes=torch.tensor(sizes, dtype=torch.int32, device=device))
    y.sum().backward()
    assert y.tolist() == [[4 * each] * 6 for each in column[:used]] + [[0] * 6] * (len(x) - used)
    assert x.grad.tolist() == [[6] * 4] * used + [[0] * 4] * (len(x) - used)
    assert w.grad.tolist() == [[[each] * 6] * 4 for each in expected]


def test_a_weights_gradient_lies_as_the_weight_does_and_flops_are_counted():
    x, w = drawn((10, 6), (3, 4, 6))
    with FlopCounterMode(display=False) as counter:
        found = with_gradients(lambda x, w: ours(x, w.mT), [x, w])
    assert_close(found, with_gradients(lambda x, w: looped(x, w.mT), [x, w]))
    assert found[2].is_contiguous()
    assert counter.get_total_flops() == 3 * 2 * 10 * 6 * 4


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_a_frozen_weight_passes_gradients_through_in_a_compiled_graph(device):
    x, w = drawn((10, 32), (3, 16, 32), dtype=torch.float32, device=device)
    q = tw.prepack(tw.quantize(w.detach(), "i4", block=(1, 16)))
    expected = with_gradients(lambda x: looped(x.double(), q.dequantize().double().mT).float(), [x])
    turns = torch.__version__ >= "2.13"  # an older one cannot trace `q.T`
    compiled = torch.compile(
        lambda x, q: ours(x, q.T if turns else q), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_close(with_gradients(lambda x: compiled(x, q if turns else q.T), [x]), expected, rtol=1e-4, atol=1e-4)
    assert_close(with_gradients(lambda x: ours(x, q.T), [x]), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="dequantize it beforehand"):
        torch.func.vjp(lambda x: ours(x, q.T), x)


X, W, TWO = torch.ones(6, 4), torch.ones(2, 4, 3), torch.tensor([2, 3])
CODES = W.to(torch.int8)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("b", "table", "error", "message"),
    [
        (W.mT, TWO, ValueError, r"b has shape \(2, 3, 4\)"),
        (W, TWO[:1], ValueError, "one element for each"),
        (W, TWO.float(), TypeError, "sizes"),
        (W.double(), TWO, TypeError, "b is torch.float64 but a is torch.float32"),
    ],
)
def test_the_kernel_and_its_fake_refuse_bad_calls(device, b, table, error, message):
    with pytest.raises(error, match=message), FlopCounterMode(display=False):
        tw.torch.grouped_matmul(X.to(device), b.to(device), sizes=table.to(device))


@pytest.mark.parametrize(
    ("b", "table", "error", "message"),
    [
        (W, None, TypeError, "exactly one of sizes and ends"),
        (W, [2, 3], TypeError, "sizes must be a torch tensor"),
        (W.numpy(), TWO, TypeError, "b must be a torch tensor or a tw.Quantized"),
        (tw.Quantized(CODES, torch.ones((), requires_grad=True)), TWO, TypeError, "gets no gradient"),
        (tw.Quantized(CODES[0], torch.ones(())), TWO, ValueError, "a matrix for each group"),
    ],
)
def test_bad_arguments_are_refused(b, table, error, message):
    with pytest.raises(error, match=message):
        tw.torch.grouped_matmul(X, b, sizes=table)

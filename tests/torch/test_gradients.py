"""Every way to differentiate gives torch's own answer, or is refused."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close

import tilewright as tw

from twins import ACTIVATIONS, drawn, plain_interaction, plain_product, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
THOROUGH = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}


def product(activation=None):
    return lambda a, b, bias=None: tw.torch.matmul(a, b, bias=bias, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck_of_a_layer_to_second_order(activation):
    tensors = drawn((2, 3, 5), (5, 4), (4,))
    assert gradcheck(product(activation), tensors, **THOROUGH)
    assert gradgradcheck(product(activation), tensors, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5), (5, 4), (3, 1)],
        [(2, 1, 3, 5), (2, 5, 4), (2, 1, 1, 4)],
        [(5,), (2, 5, 4), (4,)],
        [(2, 3, 5), (5,), (3,)],
        [(5,), (5,), ()],
        [(2, 0, 5), (5, 4), (4,)],
        [(3, 0), (0, 4), (4,)],
    ],
    ids=str,
)
def test_vectors_broadcasts_and_empty_sizes_get_torchs_gradients(shapes):
    tensors = drawn(*shapes)
    assert_close(with_gradients(product(), tensors), with_gradients(plain_product, tensors))


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    tensors = [each.requires_grad_(at == wanted) for at, each in enumerate(drawn((3, 5), (5, 4), (4,)))]
    assert_close(with_gradients(product(), tensors), with_gradients(plain_product, tensors))


def test_a_gradient_of_zeros_that_has_no_memory():
    """sgn's is one."""
    a, b, x = drawn((3, 5), (5, 4), (2, 4, 3))
    total = tw.torch.matmul(a, b).sgn().sum() + tw.torch.dot_interaction(x).sgn().sum()
    assert_close(torch.autograd.grad(total, (a, b, x)), [torch.zeros_like(each) for each in (a, b, x)])


def test_a_weights_gradient_lies_as_the_weight_does():
    x, weight = drawn((3, 5), (4, 5))
    (grad,) = torch.autograd.grad(tw.torch.matmul(x, weight.T), weight, torch.ones(3, 4, dtype=x.dtype))
    assert grad.is_contiguous()


def test_a_change_to_a_saved_tensor_is_noticed():
    a, b = drawn((3, 5), (5, 4))
    result = tw.torch.matmul(a, b, activation="relu").add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(("order", "expected"), [("lower", [15, 14]), ("upper", [14, 15])])
def test_autograd_adds_the_two_gradients_of_the_dense_vector(order, expected):
    x = torch.tensor([[[2.0], [3.0], [5.0], [7.0]]], requires_grad=True)
    result = tw.torch.dot_interaction(x, order=order)
    result.sum().backward()
    assert result.tolist() == [[2, 6, 10, *expected, 21, 35]]
    assert x.grad.flatten().tolist() == [16, 14, 12, 10]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 3)], {}),
        ([(2, 3), (2, 3, 3)], {"order": "upper", "diagonal": True, "pad_to": 8}),
        ([(2, 3), (2, 0, 3)], {}),
    ],
    ids=str,
)
def test_gradcheck_of_the_interaction_to_second_order(shapes, options):
    def interact(*tensors):
        return tw.torch.dot_interaction(*tensors, **options)

    tensors = drawn(*shapes)
    assert_close(interact(*tensors), plain_interaction(*tensors, **options))
    assert gradcheck(interact, tensors, **THOROUGH)
    assert gradgradcheck(interact, tensors, fast_mode=True, check_fwd_over_rev=True)


def our_network(x, weight):
    return tw.torch.dot_interaction(tw.torch.matmul(x, weight, activation="silu"))


def plain_network(x, weight):
    return plain_interaction(functional.silu(x @ weight))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, w: torch.func.grad(lambda w: f(x, w).sum())(w),
        lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.sin())),
        lambda f, x, w: torch.func.jacrev(f, 1)(x, w),
        lambda f, x, w: torch.func.hessian(lambda w: f(x, w).sum())(w),
        lambda f, x, w: torch.vmap(f, (0, None))(torch.stack([x, 2 * x]), w),
        lambda f, x, w: torch.vmap(torch.func.grad(lambda w, x: f(x[None], w).sum()), (None, 0))(w, x),
        lambda f, x, w: torch.vmap(lambda scale: scale * f(x, w))(w[0]),
        lambda f, x, w: torch.func.functionalize(f)(x, w),
    ],
    ids=["grad", "jvp", "jacrev", "hessian", "vmap", "per-sample", "closure", "functionalize"],
)
def test_the_transforms_of_torch_func(transform):
    tensors = drawn((2, 4, 5), (5, 3))
    assert_close(transform(our_network, *tensors), transform(plain_network, *tensors))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tw.matmul(x, torch.ones(4, 4)),
        lambda x: tw.matmul(torch.ones(4, 4), torch.ones(4, 4), bias=x),
        lambda x: tw.matmul(torch.ones(4, 4), torch.ones(4, 4), alpha=x[0, 0]),
        lambda x: tw.dot_interaction(x[None]),
        lambda x: tw.dot_interaction_backward(x[None], torch.ones(1, 10))[0],
        lambda x: tw.quantize(x, "int8").scale,
        tw.fuse(lambda x: x + x),
    ],
    ids=["matmul", "bias", "alpha", "interaction", "its backward", "quantize", "fuse"],
)
def test_the_other_calls_refuse_what_they_would_lose_even_when_warm(call):
    x = torch.ones(4, 4)
    expected = call(x)
    with pytest.raises(TypeError, match="requires grad"):
        call(x.clone().requires_grad_())
    with forward_ad.dual_level():
        assert torch.equal(call(x), expected)
        with torch.no_grad(), pytest.raises(TypeError, match="forward-mode tangent"):
            call(forward_ad.make_dual(x, x))
    for transformed in (torch.func.jacfwd(call), torch.func.jacrev(call), lambda x: torch.vmap(call)(x[None])):
        with pytest.raises((TypeError, RuntimeError), match=r"transform of torch\.func|doesn't have storage"):
            transformed(x)


def test_a_function_with_its_own_derivatives_may_call_tw():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return tw.matmul(x, x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_forward(*inputs)

        @staticmethod
        def jvp(ctx, tangent):
            return tangent @ ctx.saved_tensors[0] + ctx.saved_tensors[0] @ tangent

    x = torch.ones(4, 4)
    with forward_ad.dual_level():
        assert (forward_ad.unpack_dual(Square.apply(forward_ad.make_dual(x, x))).tangent == 8).all()

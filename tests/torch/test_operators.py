"""The operators under PyTorch's machinery, and which calls reach them."""

from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.torch import _choice, _interaction, _matmul

from twins import drawn, plain_interaction, plain_product, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
OPS = torch.ops.tilewright
SHAPES = (6, 5), (5, 4), (4,), (6, 3, 4)


def ours(x, weight, bias, sparse):
    return tw.torch.dot_interaction(tw.torch.matmul(x, weight, bias=bias, activation="relu"), sparse, order="upper")


def theirs(x, weight, bias, sparse):
    return plain_interaction(plain_product(x, weight, bias, "relu"), sparse, order="upper")


class Seen(TorchDispatchMode):
    """The names of our operators, as they are called."""

    def __enter__(self):
        self.names = []
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [operator.name().removeprefix("tilewright::")] * (operator.namespace == "tilewright")
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("matmul", SHAPES[:3], [1]),
        ("dot_interaction", [(2, 3), (2, 3, 3)], [8, "upper", True]),
    ],
)
def test_opcheck(name, shapes, options):
    assert set(torch.library.opcheck(getattr(OPS, name), (*drawn(*shapes), *options)).values()) == {"SUCCESS"}


def test_opcheck_of_the_interactions_gradient():
    x, grad = (each.detach() for each in drawn((2, 4, 3), (2, 9)))
    outcomes = torch.library.opcheck(OPS.dot_interaction_backward, (x, None, grad, 1, "lower", False))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_any_batch():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if "tilewright" in str(node.target)])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    for batch in (6, 2):
        tensors = drawn((batch, 5), (5, 4), (4,), (batch, 3, 4))
        assert_close(with_gradients(compiled, tensors), with_gradients(theirs, tensors))
    assert graphs == [["tilewright.matmul.default", "tilewright.dot_interaction.default"]]


def test_a_tangent_inside_a_compiled_function_is_not_lost():
    a, b = (each.detach() for each in drawn(*SHAPES[:2]))

    def by_jvp(a):
        return torch.func.jvp(lambda a: tw.torch.matmul(a, b), (a,), (2 * a,))[1]

    def by_hand(a):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(tw.torch.matmul(forward_ad.make_dual(a, 2 * a), b)).tangent

    for function in (by_jvp, by_hand):
        assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(a), 2 * a @ b)


@pytest.mark.parametrize("way", ["eager", "operator", "compiled"])
def test_autocast_casts_to_the_regions_type_and_gradients_keep_their_own(way):
    tensors = drawn(*SHAPES, dtype=torch.float32)
    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if way == "compiled" else ours

    def mixed(*tensors):
        with torch.autocast("cpu", torch.bfloat16):
            if way != "operator":
                return function(*tensors)
            return OPS.dot_interaction(OPS.matmul(*tensors[:3], 1), tensors[3], 1, "upper", False)

    expected = with_gradients(lambda *each: ours(*(x.bfloat16() for x in each)), tensors)
    assert_close(with_gradients(mixed, tensors), expected, rtol=0, atol=0)
    assert [each.dtype for each in expected] == [torch.bfloat16, *4 * [torch.float32]]


def test_autocast_leaves_f64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert ours(*drawn(*SHAPES)).dtype == torch.float64


def test_eager_calls_go_round_the_operators_unless_something_watches(monkeypatch):
    tensors = drawn(*SHAPES)
    with Seen() as names:
        watched = with_gradients(ours, tensors)
    assert names == ["matmul", "dot_interaction", "dot_interaction_backward", "matmul", "matmul"]
    for operator in (_matmul._MATMUL, _interaction._FORWARD, _interaction._BACKWARD):
        monkeypatch.setattr(operator, "overload", None)
    assert_close(with_gradients(ours, tensors), watched, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(ours(*tensors), watched[0])


def test_checkpointing():
    tensors = drawn(*SHAPES)
    recomputed = with_gradients(lambda *each: checkpoint(ours, *each, use_reentrant=False), tensors)
    assert_close(recomputed, with_gradients(theirs, tensors))


@pytest.mark.parametrize(
    ("hip", "gpu", "expected"),
    [
        (None, {"major": 9}, "tuned"),
        (None, {"major": 8}, "untuned"),
        (None, {"major": 10}, "untuned"),
        (None, {"major": 7}, "unsupported"),
        ("7.0", {"major": 9, "gcnArchName": "gfx942:sramecc+:xnack-"}, "untuned"),
        ("7.0", {"major": 9, "gcnArchName": "gfx803"}, "unsupported"),
    ],
)
def test_only_hopper_counts_as_tuned(monkeypatch, hip, gpu, expected):
    monkeypatch.setattr(_choice, "_standings", {})
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**gpu))
    assert _choice.standing(torch.device("cuda:0")) == expected


@pytest.mark.parametrize(("standing", "kept"), [("untuned", ["dot_interaction", "matmul"]), ("unsupported", [])])
def test_elsewhere_torch_gets_what_it_does_faster(monkeypatch, standing, kept):
    monkeypatch.setattr(_choice, "_standings", {torch.device("cpu"): standing})
    tensors, (many,) = drawn(*SHAPES), drawn((1024, 2, 2))
    with Seen() as names:
        results = ours(*tensors), tw.torch.matmul(many, many), tw.torch.matmul(many[:8], many[:8], bias=many[0])
    assert names == kept
    assert_close(results, (theirs(*tensors), many @ many, many[:8] @ many[:8] + many[0]))


def test_tensors_that_we_have_no_kernel_for_go_to_torch():
    class Tagged(torch.Tensor):
        pass

    layer, x = tw.torch.Linear(3, 3), torch.eye(3)
    with Seen() as names:
        assert type(layer(x.as_subclass(Tagged))) is Tagged
        assert layer(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)).is_nested
        assert torch.equal(tw.torch.matmul(x.to_sparse(), x), x)
        assert torch.equal(tw.torch.matmul(x.long(), x.long()), x.long())
        assert layer.to("meta")(x.to("meta")).is_meta
    assert not names


A, X = torch.ones(3, 3), torch.ones(2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.torch.matmul(A, A.numpy()), TypeError, "b must be a torch tensor, not ndarray"),
        (lambda: tw.torch.matmul(A, A, bias=1.0), TypeError, "bias must be a torch tensor, not float"),
        (lambda: tw.torch.matmul(A, A.double()), TypeError, "b is torch.float64 but a is torch.float32"),
        (lambda: tw.torch.matmul(A, A[:2]), ValueError, "columns do not match"),
        (lambda: tw.torch.matmul(A, A, bias=X), ValueError, "does not broadcast"),
        (lambda: tw.torch.matmul(A, A, activation="tanh"), ValueError, "unknown activation 'tanh'"),
        (lambda: OPS.matmul(A.to("meta"), A[:2].to("meta"), None, 0), ValueError, "columns do not match"),
        (lambda: tw.torch.dot_interaction(A), ValueError, r"pass \[batch, features, dim\]"),
        (lambda: tw.torch.dot_interaction(A.to("meta"), X.to("meta")), ValueError, r"sparse \(2, 3, 3\)"),
        (lambda: tw.torch.dot_interaction(A[:2], [A, A]), TypeError, "sparse must be a torch tensor, not list"),
        (lambda: tw.torch.dot_interaction(A[:2], X.half()), TypeError, "sparse is f16 but x is f32"),
        (lambda: tw.torch.dot_interaction(X, order="tril"), ValueError, "unknown order 'tril'"),
        (lambda: tw.torch.dot_interaction(X, pad_to=0), ValueError, "pad_to must be at least 1"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()

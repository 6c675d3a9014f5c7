"""The layers, and `accelerate`."""

import pickle
import runpy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilewright as tw

from twins import ACTIVATIONS, drawn, plain_interaction

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_loads_torchs_weights_and_gives_its_results(activation):
    (x,), plain = drawn((3, 5)), nn.Linear(5, 4, dtype=torch.float64)
    layer = tw.torch.Linear(5, 4, dtype=torch.float64, activation=activation)
    layer.load_state_dict(plain.state_dict())
    with torch.no_grad():
        assert_close(layer(x), ACTIVATIONS[activation](plain(x)))
    assert repr(layer).endswith(f"bias=True, activation={activation!r})")


def test_a_warm_layer_follows_its_inputs_and_its_weights():
    layer, (wide,) = tw.torch.Linear(5, 5, dtype=torch.float64), drawn((4, 5))
    with torch.no_grad():
        for x in (wide[:3], wide[1:], torch._neg_view(wide[:3]), wide[:3]):
            assert_close(layer(x), x @ layer.weight.T + layer.bias)
            assert_close(tw.torch.matmul(x, layer.weight, bias=layer.bias), x @ layer.weight + layer.bias)
            assert_close(tw.torch.matmul(x, layer.weight, bias=x[0, 0]), x @ layer.weight + x[0, 0])
            layer.weight, layer.bias = nn.Parameter(2 * layer.weight), nn.Parameter(layer.bias + 1)
    assert layer(x).requires_grad
    wide.untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(ValueError, match="has no memory"):
        layer(x)


def test_dot_interaction_takes_torchrecs_keywords():
    (dense, sparse), layer = drawn((2, 3), (2, 3, 3)), tw.torch.DotInteraction(order="upper")
    expected = plain_interaction(dense, sparse, order="upper")
    assert_close(layer(dense, sparse), expected)
    assert_close(layer(dense_features=dense, sparse_features=sparse), expected)
    assert not layer.state_dict()


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.interact = tw.torch.Linear(5, 4, activation="relu"), tw.torch.DotInteraction(order="lower")

    def forward(self, x, sparse):
        return self.interact(self.bottom(x), sparse)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, inputs: torch.fx.symbolic_trace(model),
        lambda model, inputs: torch.export.export(model, inputs).module(),
        pytest.param(
            lambda model, inputs: torch.jit.trace(model, inputs),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
        ),
    ],
    ids=["fx", "export", "jit"],
)
def test_a_traced_model_computes_on_new_inputs(capture):
    model, inputs = Tower().double(), tuple(drawn((6, 5), (6, 3, 4)))
    traced = capture(model, tuple(torch.zeros_like(each) for each in inputs))
    assert torch.equal(traced(*inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore:.*the subclass Doubling")
def test_accelerate_changes_nothing_but_the_classes():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, tied, seen = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), []
    tied.weight = shared.weight
    shared.register_forward_hook(lambda *_: seen.append("hook"))
    model = nn.Sequential(shared, nn.ReLU(inplace=True), nn.Sequential(shared, tied), Doubling(4, 4)).double()
    (x,), before = drawn((3, 4)), model.state_dict(keep_vars=True)
    expected = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])

    assert tw.torch.accelerate(tw.torch.accelerate(model)) is model
    assert [type(each) for each in (shared, tied, model[-1])] == [tw.torch.Linear, tw.torch.Linear, Doubling]
    after = model.state_dict(keep_vars=True)
    assert [(name, id(each)) for name, each in after.items()] == [(name, id(each)) for name, each in before.items()]
    assert_close(torch.autograd.grad(model(x).sum(), [x, *model.parameters()]), expected)
    assert len(seen) == 4


def test_accelerate_takes_the_conv1d_of_transformers():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    (x,), layer = drawn((2, 3, 5)), conv1d(4, 5).double()
    nn.init.normal_(layer.bias)
    expected = layer(x)
    result = pickle.loads(pickle.dumps(tw.torch.accelerate(layer)))(x)
    assert_close(result, expected)
    assert type(layer) is not conv1d
    assert isinstance(layer, conv1d)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.torch.Linear(3, 3, activation="swish"), ValueError, "unknown activation 'swish'"),
        (lambda: tw.torch.Linear(3, 3)([1.0, 2.0, 3.0]), TypeError, "input must be a torch tensor, not list"),
        (lambda: tw.torch.DotInteraction(), TypeError, "order"),
        (lambda: tw.torch.DotInteraction(order="Upper"), ValueError, "unknown order 'Upper'"),
        (lambda: tw.torch.DotInteraction(order="lower")(torch.ones(2, 3, 3)), TypeError, "takes two tensors"),
        (lambda: tw.torch.accelerate({}), TypeError, r"model must be a torch\.nn\.Module, not dict"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_older_torch_is_told_what_it_needs(monkeypatch):
    path = tw.torch.__file__
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.7.1"))
    with pytest.raises(ImportError, match=r"needs torch 2\.8 or later, not 2\.7\.1"):
        runpy.run_path(path)

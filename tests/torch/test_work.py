"""torch's counters see our work, and there is no more of it than torch does."""

import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.torch import _matmul

from support import run_python
from twins import drawn, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_the_flop_counter_counts_as_it_does_for_torch(device):
    assert flops(tw.torch.Linear(64, 64, device=device), torch.ones(4, 64, device=device)) == 32768
    for shapes in ([(3, 5), (5, 4)], [(2, 3, 5), (5, 4)], [(2, 3, 5), (2, 5, 4)]):
        tensors = drawn(*shapes)
        assert flops(with_gradients, tw.torch.matmul, tensors) == flops(with_gradients, torch.matmul, tensors)
    (x,) = drawn((2, 4, 3))
    assert flops(with_gradients, tw.torch.dot_interaction, [x]) == 2 * flops(torch.bmm, x, x.mT)


def test_a_counter_inside_which_the_package_is_first_named_counts_too():
    printed = run_python("""if True:
        import torch, tilewright as tw
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            tw.torch.matmul(torch.ones(2, 2), torch.ones(2, 2))
        print(counter.get_total_flops())
    """)
    assert int(printed) == 16


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_profiler_counts_a_product_once(device, gradients, autocast):
    layer, x = tw.torch.Linear(64, 64, device=device), torch.ones(4, 64, device=device)
    cpu = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with cpu as profile, torch.set_grad_enabled(gradients), torch.autocast(device, enabled=autocast):
        layer(x)
    names = [event.name for event in profile.events()]
    assert [name for name in names if name.endswith(("matmul", "mm"))] == ["tilewright::matmul"]


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_tracers_and_function_modes_see_the_operator():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is torch.ops.tilewright.matmul.default else result

    a, b = (each.detach() for each in drawn((3, 5), (5, 4)))
    assert_close(make_fx(lambda a, b: tw.torch.matmul(a, b))(0 * a, 0 * b)(a, b), a @ b)
    assert_close(torch.func.linearize(lambda a: tw.torch.matmul(a, b), a)[1](2 * a), 2 * a @ b)
    with Halving():
        assert_close(tw.torch.matmul(a, b), a @ b / 2)


def test_a_layer_keeps_one_cast_of_its_weight_in_a_region(device):
    layer, saved = tw.torch.Linear(64, 64, device=device), []
    x = torch.ones(4, 64, device=device, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    with torch.autocast(device, torch.bfloat16):
        with torch.no_grad():
            layer(x)  # whose cast has no gradient
        with hooks:
            total = sum(layer(x).sum() for _ in range(50))
    assert len({each.data_ptr() for each in saved if each.shape == (64, 64)}) == 1
    total.backward()
    assert (layer.weight.grad == 200).all()


def test_a_cast_lasts_no_longer_than_its_region_or_its_weights_values(device):
    layer, x = tw.torch.Linear(64, 64, bias=False, device=device), torch.ones(4, 64, device=device)
    graphs = []
    for value in (1, 2):
        layer.weight.data.fill_(value)  # which leaves its version as it is
        with torch.autocast(device, torch.bfloat16):
            graphs.append(layer(x))
            assert (graphs[-1] == 64 * value).all()
            nn.init.zeros_(layer.weight)
            assert not layer(x).any()
    with torch.autocast(device, torch.bfloat16), torch.inference_mode():
        layer(x)
    weight = weakref.ref(layer.weight)
    del layer, graphs
    assert weight() is None


@pytest.mark.parametrize("autocast", [False, True])
def test_a_checkpoint_skips_its_last_product_as_torchs_does(monkeypatch, device, autocast):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device)
    (x,) = drawn((4, 64), dtype=torch.float32, device=device)

    def step(checkpointed=True):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            result = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        model.zero_grad()
        result.sum().backward()
        return [each.grad for each in model.parameters()]

    torchs, products, matmul = flops(step), [], _matmul.products.matmul
    tw.torch.accelerate(model, batch_invariant=True)  # which leaves nothing to torch
    assert flops(step) == torchs == 7 * 32768
    expected = step(checkpointed=False)
    monkeypatch.setattr(_matmul.products, "matmul", lambda *x, **options: products.append(1) or matmul(*x, **options))
    assert_close(step(), expected, rtol=0, atol=0)
    assert len(products) == 7


def test_second_derivatives_pass_through_a_checkpoint():
    def function(x, weight):
        return tw.torch.dot_interaction(tw.torch.matmul(x, weight))

    assert torch.autograd.gradgradcheck(
        lambda *each: checkpoint(function, *each, use_reentrant=False), drawn((2, 2, 3), (3, 3)), fast_mode=True
    )

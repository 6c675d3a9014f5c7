"""Which products `accelerate` takes, and the warm path that serves them."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.torch import _choice, _warm

from twins import drawn, plain_product, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


@pytest.fixture
def launches(monkeypatch):
    """One item for each product that takes the warm path to our kernels."""
    seen, launch = [], _warm._Prepared.launch
    monkeypatch.setattr(_warm._Prepared, "launch", lambda *each: seen.append(each[1].shape) or launch(*each))
    return seen


@pytest.mark.parametrize(
    ("place", "dtype", "rows", "k", "trains", "is_ours"),
    [
        ("cpu", F32, 1, 576, False, True),
        ("cpu", F32, 512, 576, False, False),
        ("cpu", F32, 512, 576, True, False),
        ("cpu", BF16, 512, 576, True, True),
        ("cpu", BF16, 2, 576, True, False),
        ("cpu with AMX", BF16, 512, 576, False, False),
        ("cuda", BF16, 8, 4096, False, True),
        ("cuda", BF16, 4096, 4096, False, False),
        ("cuda", BF16, 2048, 768, True, False),
        ("cuda", BF16, 4096, 4095, True, True),
        ("cuda", BF16, 4096, 13, True, False),
        ("cuda", F32, 4096, 4096, True, True),
        ("cuda", F64, 4096, 4096, False, False),
    ],
)
def test_the_rule_takes_what_gains_and_no_more(monkeypatch, place, dtype, rows, k, trains, is_ours):
    device = torch.device("cuda:0" if place == "cuda" else "cpu")
    monkeypatch.setitem(_choice._standings, device, _choice.TUNED)
    monkeypatch.setattr(_choice, "_has_matrix_units", lambda: "AMX" in place)
    monkeypatch.setattr(_choice, "needs_gradient", lambda *_: trains)
    with FakeTensorMode():
        x, weight = (torch.empty(each, k, dtype=dtype, device=device) for each in (rows, 1024))
        assert _choice.ruling(x, weight, None, None, True, False, True).is_ours == is_ours
        with torch.set_grad_enabled(trains):
            assert not (is_ours and _choice.trains_as_fast_on_torch(weight.requires_grad_()))
        assert _choice.ruling(x, weight, None, None, True, True, True).is_ours
        assert _choice.ruling(x, weight, None, None, True, False, False).is_ours


def test_what_is_left_to_torch_has_torchs_bits_and_torchs_graph(device, launches):
    plain = nn.Linear(24, 16, device=device)
    layer, (x, few) = tw.torch.accelerate(copy.deepcopy(plain)), drawn((200, 24), (2, 24), dtype=F32, device=device)
    for _ in range(2):
        assert torch.equal(layer(x), plain(x))
        assert layer(few).grad_fn.name() == plain(few).grad_fn.name()
        with torch.no_grad():
            assert torch.equal(layer(x), plain(x))
            assert_close(layer(few), (few.double() @ plain.weight.double().T + plain.bias).float())
    assert launches == [few.shape] * 2


@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_warm_gradients_are_right_and_lie_as_the_weight_does(device, launches, is_linear, is_transposed):
    x, weight, bias = drawn((2, 3, 5), (4, 5) if is_linear != is_transposed else (5, 4), (4,), device=device)
    weight = weight.detach().T.requires_grad_() if is_transposed else weight
    expected = with_gradients(lambda x, w, b: plain_product(x, w.T if is_linear else w, b, "relu"), [x, weight, bias])
    for _ in range(2):
        found = with_gradients(lambda *each: _warm.product(*each, "relu", is_linear, False, False), [x, weight, bias])
        assert_close(found, expected)
        assert found[2].stride() == weight.stride()
    assert len(launches) == 6


def test_a_warm_layer_notices_all_that_a_guard_does_not(device):
    layer = tw.torch.Linear(8, 8, device=device)
    (memory,) = drawn((33,), dtype=F32, device=device)
    aligned, skewed = memory[:32].view(4, 8).detach(), memory[1:].view(4, 8).detach()

    def check(x, dtype=F32, **tolerance):
        result = layer(x)
        assert result.dtype == dtype
        assert_close(result.double(), x.double() @ layer.weight.double().T + layer.bias, **tolerance)

    with torch.no_grad():
        for x in (aligned, skewed, aligned):
            check(x, rtol=1e-5, atol=1e-5)
        for dtype in (BF16, torch.float16, BF16):
            with torch.autocast(device, dtype):
                check(aligned, dtype, rtol=0.02, atol=0.02)
                check(aligned.bfloat16(), dtype, rtol=0.02, atol=0.02)
        prune.l1_unstructured(layer, "weight", 0.5)
        check(aligned, rtol=1e-5, atol=1e-5)
        layer.bias.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="bias has no memory"):
            layer(aligned)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_whatever_watches_sees_a_layer_that_is_already_warm():
    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    layer, x, seen = tw.torch.Linear(8, 8, bias=False).requires_grad_(False), torch.randn(4, 8), []
    expected = layer(x)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    with torch.profiler.profile() as profile:
        layer(x)
    with Recording():
        layer(x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent, expected)
    assert counter.get_total_flops() == 2 * 4 * 8 * 8
    assert "tilewright::matmul" in [each.name for each in profile.events()]
    assert torch.ops.tilewright.matmul.default in seen
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(layer, x, check_trace=False)(2 * x), 2 * expected)
    assert_close(torch.vmap(layer)(torch.stack([x, -x])), torch.stack([expected, -expected]))


@pytest.mark.filterwarnings("ignore:.*(nested tensors is in prototype|Sparse CSR)")
def test_tensors_of_other_layouts_pass_a_warm_layer():
    layer, x = tw.torch.Linear(3, 3).requires_grad_(False), torch.eye(3)
    expected = layer(x)
    for other in (x.to_sparse_csr(), x.to_sparse(), x.to_mkldnn()):
        assert_close(layer(other).to_dense(), expected)
    assert_close(layer(torch.nested.nested_tensor([x, x[:2]]))[0], expected)


@pytest.mark.parametrize("way", ["eager", "training", "compiled"])
def test_batch_invariance_holds_through_a_model(device, way, monkeypatch):
    monkeypatch.setattr(tw.runtime.plan, "choose", tw.planning.ranking.choose)  # small tiles ignore the option
    model = tw.torch.accelerate(nn.Sequential(nn.Linear(300, 40, device=device)), batch_invariant=True)
    (x,), run = drawn((150, 300), dtype=F32, device=device), model
    if way == "compiled":
        run = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.set_grad_enabled(way == "training"):
        whole = run(x)
        assert all(torch.equal(run(x[start:end]), whole[start:end]) for start, end in ((7, 9), (100, 140)))
        assert_close(whole, (x.double() @ model[0].weight.double().T + model[0].bias).float())


def test_an_untuned_gpu_runs_our_kernels_for_invariance(monkeypatch):
    monkeypatch.setitem(_choice._standings, torch.device("cpu"), _choice.UNTUNED)
    x = torch.ones(2, 2)
    assert [_choice.ruling(x, x, None, None, True, each, True).is_ours for each in (False, True)] == [False, True]


@pytest.mark.parametrize("order", ["accelerate first", "adapter first"])
def test_adapters_are_reached_whenever_they_are_added(order, launches):
    peft = pytest.importorskip("peft")
    model, (x,) = nn.Sequential(nn.Linear(5, 4)).double(), drawn((3, 5))
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["0"])
    steps = [
        lambda: tw.torch.accelerate(model, batch_invariant=True),
        lambda: peft.inject_adapter_in_model(config, model),
    ]
    for step in steps if order == "accelerate first" else steps[::-1]:
        step()
    with pytest.warns(UserWarning, match="peft_config"):
        peft.inject_adapter_in_model(config, model, "later")
    model[0].set_adapter(["default", "later"])
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    assert [(type(each), each.batch_invariant) for each in layers] == [(tw.torch.Linear, True)] * 5
    merged = model[0].weight + sum(model[0].get_delta_weight(name) for name in ("default", "later"))
    assert_close(model(x), x @ merged.T + model[0].bias)
    assert len(launches) == 5
    model.append(nn.Linear(4, 4))
    assert type(model[1]) is nn.Linear


def test_a_compiled_model_keeps_the_operator_whatever_its_rows():
    model, graphs = tw.torch.accelerate(nn.Sequential(nn.Linear(5, 4))), []
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows in (2, 200):
        x = torch.ones(rows, 5)
        assert_close(compiled(x), model(x))
    assert ["tilewright.matmul" in each.code for each in graphs] == [True]

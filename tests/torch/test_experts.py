"""The layer of experts, against a loop over them in f64."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw

from support import capturing
from twins import ACTIVATIONS, drawn, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")
EXPERTS, HIDDEN, INNER = 5, 32, 16
GPT_OSS = {"activation": "gpt_oss", "interleaved": True}


def layer(tokens=9, top=3, **like):
    """x, gate_up, down, the routing weights and the two biases; and ids, which leave out expert 1."""
    matrices = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    tensors = drawn((tokens, HIDDEN), *matrices, (tokens, top), *(each[:2] for each in matrices), **like)
    ids = torch.randint(-1, EXPERTS + 1, (tokens, top), generator=torch.Generator().manual_seed(0))
    return tensors, ids.where(ids != 1, 2**32).to(tensors[0].device)


def ours(ids, x, gate_up, down, weights, first=None, second=None, **options):
    return tw.torch.experts(x, gate_up, down, ids, weights, gate_up_bias=first, down_bias=second, **options)


def looped(ids, *tensors, activation="silu", interleaved=False, limit=None):
    x, gate_up, down, weights, *biases = (each.double() for each in tensors)
    result, limit = torch.zeros_like(x), limit or (7 if activation == "gpt_oss" else torch.inf)
    for expert in range(len(down)):
        tokens, slots = torch.where(ids == expert)
        both = x[tokens] @ gate_up[expert].T + (biases[0][expert] if biases else 0)
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        is_oss = activation == "gpt_oss"
        inner = (up + 1) * gate * torch.sigmoid(1.702 * gate) if is_oss else ACTIVATIONS[activation](gate) * up
        rows = inner @ down[expert].T + (biases[1][expert] if biases else 0)
        result = result.index_add(0, tokens, rows * weights[tokens, slots, None])
    return result


def assert_near(found, expected, tolerance):
    """Leaving out one k of 32 would change a result by a sixth."""
    for one, other in zip(found, expected, strict=True):
        assert (one.double() - other).norm() <= tolerance * other.double().norm()


@pytest.mark.parametrize(("tokens", "top"), [(9, 3), (1, 8)])
@pytest.mark.parametrize(("count", "options"), [(4, {"activation": "gelu", "limit": 2.5}), (6, GPT_OSS)])
def test_results_and_gradients_match_a_loop(device, count, options, tokens, top):
    tensors, ids = layer(tokens, top, device=device)
    expected = with_gradients(partial(looped, ids, **options), tensors[:count])
    assert_close(with_gradients(partial(ours, ids, **options), tensors[:count]), expected)
    with torch.no_grad():
        assert_close(ours(ids, *tensors[:count], **options), expected[0])


def test_one_token_leaves_out_slots_without_an_expert(device):
    (tensors, _), ids = layer(1, 6, device=device), torch.tensor([[4, -1, 0, 2**32, 4, EXPERTS]], device=device)
    with torch.no_grad():
        expected = looped(ids, *tensors)
        tensors[3][:, 1::2] = tensors[1][1] = torch.nan
        assert_close(ours(ids, *tensors), expected)
        assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(ids, *tensors), expected)
        with FlopCounterMode(display=False) as counter:
            ours(ids, *tensors)
    assert counter.get_flop_counts()["Global"] == {torch.ops.tilewright.experts: 6 * 6 * INNER * HIDDEN}


@pytest.mark.parametrize("tokens", [1, 9])
def test_second_derivatives_and_transforms(tokens):
    def second(function):
        return lambda *each: torch.autograd.grad(function(ids, *each).square().sum(), each[0], create_graph=True)[0]

    tensors, ids = layer(tokens)
    assert_close(with_gradients(second(ours), tensors), with_gradients(second(looped), tensors))
    assert_close(*(torch.func.jvp(partial(each, ids), (*tensors,), (*tensors,)) for each in (ours, looped)))


def test_slots_without_an_expert_add_nothing_whatever_they_hold(device):
    tensors, ids = layer(device=device)
    ids = ids.clamp(max=EXPERTS).int()
    ids[0] = -7
    expected = with_gradients(partial(looped, ids), tensors)
    with torch.no_grad():
        tensors[3][(ids < 0) | (ids == EXPERTS)] = tensors[0][0] = torch.nan
        for parameter in (*tensors[1:3], *tensors[4:]):
            parameter[1] = torch.nan
        assert_close(ours(ids, *tensors), expected[0])
    assert_close(with_gradients(partial(ours, ids), tensors), expected)


@pytest.mark.parametrize(("tokens", "top"), [(0, 3), (2, 0), (1, 0), (1, 1), (1, 17), (2, 17)])
def test_few_and_many_slots(tokens, top):
    tensors, ids = layer(tokens, top)
    assert_close(with_gradients(partial(ours, ids), tensors), with_gradients(partial(looped, ids), tensors))
    with torch.no_grad():
        assert_close(ours(ids, *tensors), looped(ids, *tensors))


def test_a_tokens_bits_are_the_same_alone_among_others_and_in_training(device):
    (x, gate_up, down, weights, *_), ids = layer(4097, dtype=torch.float32, device=device)
    for dtype in (torch.float32, torch.bfloat16) if device == "cuda" else (torch.float32,):
        x, gate_up, down = (each.to(dtype) for each in (x, gate_up, down))
        among = ours(ids, x, gate_up, down, weights, batch_invariant=True)
        assert_near([among], [looped(ids, x, gate_up, down, weights)], 0.01)
        for token in (slice(at, at + 1) for at in (0, 77, 2000, 4096)):
            with torch.no_grad():
                alone = ours(ids[token], x[token], gate_up, down, weights[token], batch_invariant=True)
            assert torch.equal(alone, among[token])


@pytest.mark.parametrize(("tokens", "top"), [(9, 3), (1, 8)])
def test_quantised_experts_pass_gradients_through(device, tokens, top):
    (x, gate_up, down, weights, *_), ids = layer(tokens, top, dtype=torch.float32, device=device)
    frozen = tw.prepack(tw.quantize(gate_up.detach(), "i4", block=(1, 16))), tw.quantize(down.detach(), "e4m3")
    values = [each.dequantize() for each in frozen]
    expected = with_gradients(lambda x, weights: looped(ids, x, *values, weights), [x, weights])
    assert_near(with_gradients(lambda x, weights: ours(ids, x, *frozen, weights), [x, weights]), expected, 1e-4)
    with torch.no_grad():
        assert_near(
            [torch.compile(ours, backend="eager", fullgraph=True)(ids, x, *frozen, weights)], expected[:1], 1e-4
        )


def test_one_compiled_graph_trains_under_autocast_with_any_routing_and_batch(device):
    def mixed(*arguments):
        with torch.autocast(device, torch.bfloat16):
            return ours(*arguments)

    compiled = torch.compile(mixed, backend="aot_eager", fullgraph=True)
    for tokens, stance in ((9, "default"), (12, "fail_on_recompile")):
        tensors, ids = layer(tokens, dtype=torch.float32, device=device)
        for each in (ids, tensors[0], tensors[3]):
            torch._dynamo.mark_dynamic(each, 0)
        with torch.compiler.set_stance(stance):
            found = with_gradients(partial(compiled, ids), tensors)
        assert [each.dtype for each in found] == [torch.bfloat16, *6 * [torch.float32]]
        assert_near(found, with_gradients(partial(looped, ids), tensors), 0.03)
        by_hand = [each if each is tensors[3] else each.bfloat16() for each in tensors]
        assert torch.equal(found[0], mixed(ids, *tensors))
        assert torch.equal(found[0], ours(ids, *by_hand))  # the routing weights stay in f32


def test_the_flop_counter_counts_two_products_and_their_gradients():
    tensors, ids = layer()
    forward = 2 * ids.numel() * 3 * INNER * HIDDEN
    with FlopCounterMode(display=False) as counter:
        with_gradients(partial(ours, ids), tensors[:4])
    assert counter.get_total_flops() == 3 * forward
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        ours(ids, *tensors[:4])
    assert counter.get_total_flops() == forward


def test_training_keeps_no_more_than_sorting_and_torchs_grouped_products_do():
    def sorted_way(ids, x, gate_up, down, weights):
        keys, slots = ids.flatten().sort()
        ends, tokens = keys.bincount(minlength=EXPERTS).cumsum(0).int(), slots // ids.shape[1]
        gate, up = torch._grouped_mm(x[tokens], gate_up.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends) * weights.flatten()[slots, None]
        return rows[slots.argsort()].unflatten(0, ids.shape).sum(1)

    def saved_bytes(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            function(ids.clamp(0, EXPERTS - 1), *tensors[:4])
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values())

    if torch.__version__ < "2.10":
        pytest.skip("this torch may have no grouped product on the CPU")
    tensors, ids = layer(64, dtype=torch.float32)
    assert saved_bytes(ours) <= saved_bytes(sorted_way)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss"])
def test_it_stands_in_for_the_experts_of_transformers(name):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"moe_intermediate_size" if name == "Qwen3Moe" else "intermediate_size": INNER}
    config = getattr(transformers, name + "Config")(hidden_size=HIDDEN, num_local_experts=EXPERTS, **sizes)
    source = pytest.importorskip(type(config).__module__.replace("configuration_", "modeling_"))
    ((x, gate_up, down, weights, *biases), ids), module = layer(), getattr(source, name + "Experts")(config)
    ids, parameters = ids.clamp(0, EXPERTS - 1), {"gate_up_proj": gate_up, "down_proj": down}
    if name == "GptOss":
        parameters = {key: each.mT for key, each in parameters.items()}
        parameters |= {"gate_up_proj_bias": biases[0], "down_proj_bias": biases[1]}
    biases, options = (biases, GPT_OSS) if name == "GptOss" else ((), {})
    found = ours(ids, x, gate_up, down, weights, *biases, **options)
    assert_close(found, torch.func.functional_call(module, parameters, (x, ids, weights)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_captured_step_replays_under_another_routing(tokens):
    """A wait for the device would fail the capture."""

    def step(tensors):
        with torch.no_grad():
            inference = ours(ids, *tensors)
        return [inference, *with_gradients(partial(ours, ids), tensors)]

    (tensors, ids), graph = layer(tokens, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    with capturing(graph, stream=torch.cuda.Stream()):
        captured = step(tensors)
    for routing in ((ids.flip(0) + 2) % EXPERTS, torch.full_like(ids, 3)):
        ids.copy_(routing)
        graph.replay()
        fresh = [each.detach().clone().requires_grad_() for each in tensors]
        assert_close(captured, step(fresh), rtol=0, atol=0)
        assert_near(captured[:2], [looped(ids, *fresh)] * 2, 0.02)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[None], ValueError, "flatten its leading axes"),
        ("gate_up", lambda x: x[:, 1:], ValueError, r"needs \[E, 2I, H\] with H = 32"),
        ("down", lambda x: x.mT, ValueError, r"needs \[E, H, I\], which is \(5, 32, 16\)"),
        ("ids", lambda x: x[1:], ValueError, "with 9 tokens"),
        ("weights", lambda x: x[:, 1:], ValueError, r"weights has shape \(9, 2\)"),
        ("down_bias", lambda x: x[0], ValueError, r"needs \[E, H\]"),
        ("ids", lambda x: x.float(), TypeError, "ids is torch.float32"),
        ("down", lambda x: x.float(), TypeError, "down is torch.float32 but x is torch.float64"),
        ("ids", lambda x: x.to("meta"), ValueError, "ids is on meta"),
        ("weights", lambda x: None, TypeError, "weights must be a torch tensor"),
        ("activation", lambda x: "swish", ValueError, "unknown activation 'swish'"),
        ("limit", lambda x: 0, ValueError, "limit must be positive"),
    ],
)
def test_bad_calls_are_refused(name, change, error, message):
    tensors, ids = layer()
    given = dict(zip(("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"), tensors, strict=True), ids=ids)
    with torch.no_grad():
        tw.torch.experts(**given)  # so that a warm call would leave out the checks
        with pytest.raises(error, match=message):
            tw.torch.experts(**given | {name: change(given.get(name))})


def test_a_warm_layer_still_records_gradients_and_follows_autocast_and_strides():
    tensors, ids = layer(dtype=torch.float32)
    with torch.no_grad():
        cold, warm = ours(ids, *tensors), ours(ids, *tensors)
        assert torch.equal(cold, warm)
        assert torch.equal(cold, ours(ids.T.contiguous().T, tensors[0].T.contiguous().T, *tensors[1:]))
        with torch.autocast("cpu", torch.bfloat16):
            assert ours(ids, *tensors).dtype is torch.bfloat16
    assert_near(with_gradients(partial(ours, ids), tensors), with_gradients(partial(looped, ids), tensors), 1e-5)

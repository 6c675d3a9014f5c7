"""`tw.jax` under JAX's transforms, against JAX's own functions in f64."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import tilewright as tw

from support import assert_product, bf16, f32, factors

pytestmark = pytest.mark.usefixtures("small_tiles")
QUICKLY = {"xla_backend_optimization_level": 0}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    try:
        found = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX has no plugin for the GPU")
    with jax.default_device(found):
        yield found


def drawn(*shapes):
    dice = np.random.default_rng(0)
    return [dice.standard_normal(shape, f32) for shape in shapes]


def with_gradients(function):
    """The result, and the gradients of a sum in which each of its elements has its own weight."""

    def both(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return result, *pull_back(np.cos(np.arange(result.size)).reshape(result.shape).astype(result.dtype))

    return both


def assert_agree(ours, theirs, *shapes):
    arrays = drawn(*shapes)
    found = jax.jit(with_gradients(ours), compiler_options=QUICKLY)(*arrays)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(with_gradients(theirs), compiler_options=QUICKLY)(*(each.astype("f8") for each in arrays))
    for one, other in zip(found, map(np.asarray, expected), strict=True):
        assert (one.dtype, one.shape) == (f32, other.shape)
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5 * abs(other).max(initial=0))


def our_layer(a, b, bias):
    return tw.jax.matmul(a, b, bias=bias, activation="silu")


def on_shards(layer):
    def sharded(*arrays):
        mesh, spec = jax.sharding.Mesh([jax.config.jax_default_device], "rows"), jax.sharding.PartitionSpec
        return jax.shard_map(layer, mesh=mesh, in_specs=(spec("rows"), spec(), spec()), out_specs=spec("rows"))(*arrays)

    return sharded


def their_layer(a, b, bias):
    return jax.nn.silu(a @ b + bias)


def test_a_call_outside_any_transform_runs_our_kernel(device):
    (a, b), (bias,) = factors(20, 24, 72, bf16), drawn(24)
    result = tw.jax.matmul(a, b, bias=bias.astype(bf16), activation="gelu")
    assert result.devices() == {device}
    assert_product(np.asarray(result), a, b, bias=bias.astype(bf16), activation="gelu")
    assert "custom_call @tilewright" in jax.jit(tw.jax.matmul).lower(a, b).as_text()


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 5), (5, 4), (4,)],
        [(2, 1, 3, 5), (2, 5, 4), (4,)],
        [(3, 5), (5,), (3,)],
        [(0, 5), (5, 4), (4,)],
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_products_gradients(device, shapes):
    assert_agree(our_layer, their_layer, *shapes)


@pytest.mark.parametrize(
    ("transform", "shapes"),
    [
        (partial(jax.vmap, in_axes=(None, 0, 0)), [(3, 3, 5), (2, 5, 4), (2, 4)]),
        (partial(jax.vmap, in_axes=(None, None, 0)), [(3, 5), (5, 4), (2, 4)]),
        (lambda f: jax.vmap(jax.grad(lambda *x: f(*x).sum(), 1), (0, None, None)), [(2, 3, 5), (5, 4), (4,)]),
        (lambda f: jax.grad(lambda *x: jax.checkpoint(f)(*x).sum()), [(3, 5), (5, 4), (4,)]),
        (on_shards, [(3, 5), (5, 4), (4,)]),
    ],
    ids=["weights", "bias", "per-sample", "second order", "shard_map"],
)
def test_transforms_compose(device, transform, shapes):
    assert_agree(transform(our_layer), transform(their_layer), *shapes)


def plain_groups(a, b, sizes):
    ends = jnp.cumsum(sizes)
    places = jnp.arange(a.shape[b.ndim == 2])
    masks = ((ends - sizes)[:, None] <= places) & (places < ends[:, None])
    return jnp.einsum("gt,tk,gkn->tn" if b.ndim == 3 else "gt,mt,tn->gmn", masks, a, b)


@pytest.mark.parametrize("shapes", [[(9, 5), (3, 5, 4)], [(5, 9), (9, 4)]], ids=["rows", "K"])
@pytest.mark.sampled(2)
def test_groups_to_second_order_and_with_a_table_for_each_element(device, shapes):
    tables = np.array([[3, 0, 4], [1, 7, 1]], "i4")

    def transformed(product):
        def loss(a, b):
            return jnp.sin(jax.vmap(product, (None, None, 0))(a, b, tables)).sum()

        return lambda a, b: jnp.concatenate([each.ravel() for each in jax.grad(loss, (0, 1))(a, b)])

    ours = transformed(lambda a, b, sizes: tw.jax.grouped_matmul(a, b, sizes=sizes))
    assert_agree(ours, transformed(plain_groups), *shapes)
    a, b = drawn(*shapes)
    by_sizes = tw.jax.grouped_matmul(a, b, sizes=tables[0])
    np.testing.assert_array_equal(tw.jax.grouped_matmul(a, b, ends=[3, 3, 7]), by_sizes)


def plain_interaction(x, sparse=None):
    x = x if sparse is None else jnp.concatenate([x[:, None], sparse], 1)
    return jnp.concatenate([x[:, 0], (x @ x.mT)[:, *np.triu_indices(x.shape[1], 1)]], 1)


def test_the_interaction(device):
    ours = partial(tw.jax.dot_interaction, order="upper")
    assert_agree(ours, plain_interaction, (2, 4, 3))
    assert_agree(jax.vmap(ours, (None, 0)), jax.vmap(plain_interaction, (None, 0)), (2, 3), (5, 2, 3, 3))


def test_a_deep_product_gets_its_workspace_and_threads_and_keeps_subnormals(device):
    dice = np.random.default_rng(0)
    a, b = (dice.integers(-2, 3, shape).astype("f8") for shape in ((16, 40_000), (40_000, 24)))
    scale = 2.0**-140 if device.platform == "cpu" else 1  # XLA's threads flush them
    results = [tw.jax.matmul((scale * a).astype(f32), b.astype(f32)) for _ in range(8)]
    for result in results:
        np.testing.assert_array_equal(np.asarray(result).astype("f8"), scale * (a @ b))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: tw.jax.matmul(a, a[:2]), ValueError, "columns do not match"),
        (lambda a: tw.jax.matmul(a, a[0], bias=a), ValueError, "does not broadcast"),
        (lambda a: tw.jax.matmul(a, a, activation="tanh"), ValueError, "unknown activation 'tanh'"),
        (lambda a: tw.jax.matmul(a, [1.0]), TypeError, "b must be a JAX or NumPy array, not list"),
        (lambda a: tw.jax.matmul(a.astype("i4"), a.astype("i4")), TypeError, "a and b"),
        (lambda a: tw.jax.grouped_matmul(a, a), TypeError, "exactly one of sizes and ends"),
        (lambda a: tw.jax.grouped_matmul(a, a, sizes=a[0]), TypeError, "sizes"),
        (lambda a: tw.jax.dot_interaction(a), ValueError, r"pass \[batch, features, dim\]"),
        (lambda a: jax.jit(tw.matmul)(a, a), TypeError, r"use tw\.jax"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((3, 3), f32))

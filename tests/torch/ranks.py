"""Runs each sharding on two gloo ranks, and prints where its result lay. A wrong result is an exception.

The ranks are forks of this process, which imports torch once for both.
"""

import json
import multiprocessing
import os
import socket
import sys
from datetime import timedelta
from functools import partial

import torch
import torch._dynamo  # which each rank would otherwise import for itself
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import tilewright as tw
import tilewright.torch
from tilewright.targets import cache

from small_tiles import on_small_tiles
from twins import drawn, plain_interaction, plain_product

WHOLE = None
LAYER, BATCHED, FEATURES = [(4, 4), (4, 4), (4,)], [(2, 4, 4), (1, 4, 4), (2, 1, 4)], [(4, 5), (4, 3, 5)]
PADDED = {"order": "upper", "diagonal": True, "pad_to": 8}
# The shapes, the axis along which each tensor is sharded, and the options. Odd sizes make the shards uneven.
PRODUCTS = {
    "whole": (LAYER, [WHOLE, WHOLE, WHOLE], {}),
    "batch": (BATCHED, [0, WHOLE, 0], {}),
    "rows": (LAYER, [0, WHOLE, WHOLE], {"activation": "relu"}),
    "rows of a batch": ([(1, 8, 4), (4, 4)], [1, WHOLE], {}),
    "columns": (LAYER, [WHOLE, 1, 0], {"activation": "relu"}),
    "k": (LAYER, [1, 0, WHOLE], {}),
    "k of b alone": (LAYER, [WHOLE, 0, WHOLE], {}),
    "k of b alone, activated": (LAYER, [WHOLE, 0, WHOLE], {"activation": "relu"}),
    "k, activated": (LAYER, [1, 0, WHOLE], {"activation": "relu"}),
}
INTERACTIONS = {
    "samples": (FEATURES, [0, 0], {}),
    "samples, with the diagonal": (FEATURES, [0, 0], {"diagonal": True}),
    "dim": (FEATURES, [1, 2], PADDED),
    "features": (FEATURES, [0, 1], {}),
}


def product(a, b, bias=None, **options):
    return tw.torch.matmul(a, b, bias=bias, **options)


def check(mesh, ours, theirs, shapes, axes, options):
    tensors = drawn(*shapes)
    placements = [Replicate() if axis is WHOLE else Shard(axis) for axis in axes]
    sharded = [
        distribute_tensor(x.detach(), mesh, [at]).requires_grad_() for x, at in zip(tensors, placements, strict=True)
    ]
    result, expected = ours(*sharded, **options), theirs(*tensors, **options)
    assert_close(whole := result.full_tensor(), expected)
    gradients = torch.autograd.grad(whole.sin().sum(), sharded)
    assert_close([each.full_tensor() for each in gradients], torch.autograd.grad(expected.sin().sum(), tensors))
    (placement,) = result.placements
    return "partial" if placement.is_partial() else "whole" if placement.is_replicate() else placement.dim


def check_tensor_parallel_layers(mesh):
    torch.manual_seed(0)
    model = torch.nn.Sequential(tw.torch.Linear(4, 4, activation="relu"), tw.torch.Linear(4, 4)).double()
    (x,) = drawn((4, 4))
    expected = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    grad_x, *others = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])
    assert_close([grad_x, *(each.full_tensor() for each in others)], expected)


@on_small_tiles()
def run(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=100), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    found = {name: check(mesh, product, plain_product, *case) for name, case in PRODUCTS.items()}
    check_interaction = partial(check, mesh, tw.torch.dot_interaction, plain_interaction)
    found |= {name: check_interaction(*case) for name, case in INTERACTIONS.items()}
    check_tensor_parallel_layers(mesh)
    distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps(found))


def in_turns(lock, function):
    """The ranks want the same kernels at the same time. This way one compiles each, and the other finds it on disk."""

    def locked(*arguments):
        with lock:
            return function(*arguments)

    return locked


def main(store):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    cache.cached = in_turns(context.RLock(), cache.cached)
    ranks = [context.Process(target=run, args=(rank, store)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))

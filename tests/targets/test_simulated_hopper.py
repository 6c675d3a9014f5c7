"""The simulator stops a kernel that a Hopper card would only sometimes punish, and says where."""

import numpy as np
import pytest

from tilewright.arrays.dtypes import f16, f32
from tilewright.builder.hopper import Accumulator, MappedTensor, Mbarriers, SwizzledTile, hopper_of
from tilewright.targets.launch import Address, TensorMap
from tilewright.targets.simulator.memory import SimulationError

from support import launch, small_integers

TILE = SwizzledTile(64, 64, True, f16)


def squared(k, *, waits=True, size=8192, parity=0, settles=True, refills=False):
    """One warpgroup loads a tile, and multiplies it by its transpose."""
    full, tile = Mbarriers.allocate(k, "full", 1, 1), k.shared("tile", f16, TILE.elements, align=1024)
    zero, sums = k.index(0), Accumulator(k, (f16, f16), 1, 64)

    def load():
        with k.when(k.thread == 0):
            full.arrive_expecting(zero, k.index(size))
            MappedTensor.argument(k, "map").load(tile, [zero, zero], full.first)

    with k.when(k.thread == 0):
        full.initialise()
    k.barrier()
    load()
    if waits:
        full.wait(zero, k.index(parity))
    sums.multiply([(TILE.describe(tile),) * 2], add=None)
    if refills:
        load()
    if not settles:
        sums.await_batches = lambda in_flight: None
    sums.settle()
    place = k.pointer("out", f32, writable=True) + (k.wave * 16 + k.lane // 4) * 64 + k.lane % 4 * 2
    for index, fragment in enumerate(sums.fragments()[0]):
        (place + 8 * index).store(fragment[:2])
        (place + (8 * index + 8 * 64)).store(fragment[2:])


def run(body, rows=64, stride=128):
    x, out = small_integers((rows, 64), np.float16), np.full((64, 64), np.nan, np.float32)
    tensor = TensorMap(Address("x", 0, (0, x.nbytes)), f16, (64, rows), (stride,), (64, 64), 128)
    launch("sim:sm_90", body, 128, x=x, out=out, map=tensor)
    return x.astype(float), out


def test_a_box_is_swizzled_as_wgmma_reads_it_and_filled_with_zeros_past_the_edge():
    x, out = run(squared, rows=40)
    np.testing.assert_array_equal(out, np.pad(x @ x.T, (0, 24)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"waits": False}, "has wgmma read byte 1024 of shared memory before it has waited for the copy"),
        ({"parity": 1}, "before it has waited for the copy that fills it"),
        (
            {"size": 8320},
            r"is in a deadlock: it waits for phase 0 of 'full'\[0\], which lacks 0 arrivals and 128 bytes",
        ),
        ({"size": 4096}, "gets 4096 bytes more than were announced"),
        ({"settles": False}, "reads sums that wgmma still has in flight"),
        ({"refills": True}, "has TMA fill byte 1024 of shared memory that is still in use"),
    ],
)
def test_a_fault_is_an_error_that_names_its_place(fault, message):
    with pytest.raises(SimulationError, match=message + r".*, at test_simulated_hopper\.py:\d+ in (squared|load)"):
        run(lambda k: squared(k, **fault))


@pytest.mark.parametrize(("stride", "message"), [(136, "no multiple of 16 bytes"), (144, "reaches outside its array")])
def test_a_tensor_map_is_held_to_the_drivers_rules_and_to_its_array(stride, message):
    with pytest.raises(SimulationError, match=f"the tensor map 'map' .*{message}"):
        run(squared, stride=stride)


def test_a_kernel_that_starts_early_may_not_touch_memory_ahead_of_its_wait():
    def body(k):
        k.pointer("out", f32).load()
        k.machine.await_earlier_kernels(k)

    with pytest.raises(SimulationError, match="reads 'out' before it has waited for earlier kernels"):
        run(body)


def test_other_chips_refuse_hoppers_instructions():
    with pytest.raises(TypeError, match="sm_80 does not have Hopper's instructions"):
        launch("sim:sm_80", lambda k: hopper_of(k).sync_warp(k), 32)

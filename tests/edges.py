"""Every kernel family on sizes that no tile divides, with each array in memory of its own. A process runs this.

python tests/edges.py cpu                  # between pages that may not be touched; families and types take turns
python tests/edges.py cpu --all            # each family on each type and instruction set, which takes minutes
python tests/edges.py cuda Tiled others    # for compute-sanitizer: families by their class, and all that is no product
python tests/edges.py fenced Persistent    # the same between unmapped pages
"""

import ctypes
import faulthandler
import mmap
import re
import resource
import sys
from collections import Counter
from functools import partial
from itertools import cycle, product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import tilewright as tw
from tilewright.arrays.libraries import NumPy
from tilewright.arrays.recognising import library_of
from tilewright.formats.array import parts_of
from tilewright.kernels import instances_for, interaction
from tilewright.targets import running_target, workspace
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.nvidia.driver import api, check

from exact_weights import SCHEMES, exact_weight
from quantized import SCALES, assert_quantized, packed, scale_shape, to_device, to_host, values_of
from support import (
    BYTE_TYPES,
    Backend,
    bf16,
    c64,
    c128,
    e4m3,
    f16,
    f32,
    f64,
    factors,
    from_torch,
    i8,
    i32,
    plan_for,
    poisoned,
    small_integers,
    widened,
)


class Guarded:
    """Host arrays that lie flush against a forbidden page: at their end, or else at their start."""

    def __init__(self, target):
        self.target, self.at_end = target, True
        patch.object(
            NumPy, "allocator", lambda _, view, like: partial(self.empty, view.shape, view.dtype.numpy)
        ).start()
        patch("tilewright.targets.host.target.host_workspace", self._lend).start()

    def sides(self):
        for self.at_end in (True, False):
            yield

    def empty(self, shape, dtype):
        size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
        room = -(-size // page) * page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for guard in (memory[:page], memory[-page:]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
        content = memory[page + (room - size) * self.at_end :][:size]
        content[:] = 0xFF
        return content.view(dtype).reshape(shape)

    def _lend(self, size, counter_bytes):
        (counters := self.empty(counter_bytes, np.uint8))[:] = 0
        return self.empty(-(-size // 64) * 64, np.uint8), counters

    def put(self, array):
        if isinstance(array, tw.Quantized):
            return array.unchecked(format=array.format, **{name: self.put(x) for name, x in parts_of(array).items()})
        is_turned = array.ndim > 1 and not array.flags.c_contiguous
        copy = self.empty(array.mT.shape, array.dtype).mT if is_turned else self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def get(self, array):
        return array


class Allocated:
    """Tensors on a GPU. Without torch's cache each is one allocation of its exact size, and so is each workspace."""

    target = "cuda:0"

    def __init__(self):
        patch.multiple(workspace, next_power_of_two=int, _KEPT_BYTES=0).start()

    def sides(self):
        yield

    def put(self, array):
        return to_device(Backend("torch"), array)

    def get(self, array):
        return from_torch(array)


class Fenced(Allocated):
    """Tensors that lie flush against unmapped addresses. compute-sanitizer does not see all that TMA touches."""

    PAGE = 2 << 20
    sides = Guarded.sides

    def put(self, array):
        (backend := Backend("torch")).upload = self._upload
        return to_device(backend, array)

    def _upload(self, content):
        import torch

        torch.zeros(1, device="cuda")  # which makes its context current
        cu, room = api(), (content.size // self.PAGE + 1) * self.PAGE
        kind, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        start = int(check(cu.cuMemAddressReserve(room + 2 * self.PAGE, 0, 0, 0))) + self.PAGE
        check(cu.cuMemMap(start, room, 0, check(cu.cuMemCreate(room, kind, 0)), 0))
        check(cu.cuMemSetAccess(start, room, [access], 1))
        start += (room - content.size) * self.at_end
        layout = {"shape": content.shape, "typestr": "|u1", "data": (start, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
        return memory.copy_(torch.tensor(content))


class Kind(NamedTuple):
    """All that a kernel is specialised on."""

    dtype: Any  # or a name, for factors with scales
    layout: str
    has_epilogue: bool = False


class Shape(NamedTuple):
    sizes: tuple[int, int, int]
    batch: tuple[int, ...] = ()
    split_k: int | None = None


def families(chip):
    return sorted({type(each).__name__ for each in instances_for(chip)})


def operands(kind, shape):
    """Two factors whose sums are exact."""
    dtype = {"fp8": e4m3, "fp4": f16, "mxfp4": bf16}.get(kind.dtype, kind.dtype)
    a, b = factors(*shape.sizes, dtype, kind.layout, shape.batch, small_integers)

    def scaled(codes, shape, block, **options):
        return tw.Quantized(codes, np.full(scale_shape(shape, block), 2, f32), block, **options)

    if kind.dtype == "fp8":
        return scaled(a, a.shape, (1, 128)), scaled(b, b.shape, (128, 128))
    if kind.dtype == "fp4":
        depth = a.shape[-1] // 2 * 2
        a, b = a[..., :depth].copy(), b[..., :depth, :].astype(BYTE_TYPES[-1])
        return a, scaled(packed(b, -2), b.shape, (32, 1), dtype="e2m1x2", packed_axis=-2)
    if kind.dtype == "mxfp4":
        scales = np.full(scale_shape(b.shape, (32, 1)), 2, SCALES["e8m0"])
        return a, tw.Quantized(packed(b.mT.astype(BYTE_TYPES[-1]), -1).mT, scales, (32, 1), packed_axis=-2)
    if dtype is f32 and shape.split_k:  # a value that does not split into pieces, and so takes another path
        a[..., 0, 0], b[..., 0, :] = 2.0**-140, 0
    return a, b


def multiply(memory, family, kind, shape, used):
    """With the family's instance whose like has been `used` least. Returns its name, or None if none suits."""
    a, b = operands(kind, shape)
    expected = np.matmul(*(values_of(x) if isinstance(x, tw.Quantized) else widened(x) for x in (a, b)))
    out_type = kind.dtype if kind.dtype in (f16, bf16, f64, c64, c128) else i32 if kind.dtype is i8 else f32
    terms = {"c": small_integers(expected.shape, out_type), "bias": small_integers(expected.shape[-1:], out_type)}
    terms = terms if kind.has_epilogue else {}
    expected = (expected + sum(map(widened, terms.values()))).astype(out_type)
    names = [each.name for each in instances_for(running_target(memory.target).chip) if type(each).__name__ == family]
    for _ in memory.sides():
        arrays = {"a": a, "b": b, "out": poisoned(expected.shape, out_type), **terms}
        given = {name: memory.put(x) for name, x in arrays.items()} | {"split_k": shape.split_k}
        fit = [each.name for each in tw.instances(**given, target=memory.target) if each.name in names]
        if not fit:
            return None
        name = min(sorted(fit), key=lambda name: (used[variant_of(name)], used[name]))
        print(memory.target, name, kind, shape, flush=True)
        result = memory.get(tw.matmul(**given, instance=name, target=memory.target))
        np.testing.assert_array_equal(widened(result), widened(expected))
    return name


def variant_of(name):
    """An instance's name without the sizes of its tile."""
    return re.sub(r"\d", "", name)


CPU_KINDS = [
    *(Kind(f32, "NN", True), Kind(f16, "TT"), Kind(bf16, "NT"), Kind(i8, "TN"), Kind(f64, "NT", True)),
    *(Kind(c64, "NN"), Kind("fp8", "NT"), Kind("fp4", "NN"), Kind(e4m3, "TT"), Kind(c128, "TN")),
]
CPU_SHAPES = [Shape((5, 7, 9), (50,)), Shape((3, 131, 67)), Shape((37, 70, 601), (2,)), Shape((13, 33, 259), (), 3)]


def products_on_the_cpu(memory, everything):
    targets = [f"cpu:{chip.name}" for chip in runnable_chips()]
    names, ran, used = families(running_target("cpu").chip), Counter(), Counter()

    def suits(family, kind):
        chosen = {multiply(memory, family, kind, shape, used) for shape in CPU_SHAPES} - {None}
        used.update(chosen)
        ran[family] += bool(chosen)
        return bool(chosen)

    if everything:
        for memory.target, family, kind, layout in product(targets, names, CPU_KINDS, ("NN", "TT")):
            suits(family, kind._replace(layout=layout))
    else:
        for memory.target, kind in zip(cycle(targets), CPU_KINDS[:-2]):
            assert any(suits(family, kind) for family in sorted(names, key=ran.__getitem__))
    assert all(ran[family] for family in names), ran


WEIGHTS = [  # K ends in a whole chunk of codes, in half of one, or inside a short block
    *(("uint4", "dots_2x4", 256), ("nvfp4", "dots_1x4", 272), ("fp8", "dots_1x2", 131)),
    *(("uint4", "packed_3x2v", 262), ("mxfp4", "packed_8x1v", 96), ("fp8", "packed_8x1v", 144)),
]


def weights(memory, cases, targets):
    """Whose decoders load codes, scales and zero points a vector at a time. They take turns at the targets."""
    for (name, instance, k), target in zip(cases, cycle(targets)):
        x, (q, values) = small_integers((3, k), SCHEMES[name].activations), exact_weight(name, (19, k))
        for _ in memory.sides():
            print(target, instance, name, k, flush=True)
            result = tw.matmul(memory.put(x), memory.put(q).T, out_dtype=f32, instance=instance, target=target)
            np.testing.assert_array_equal(result, widened(x) @ values.T)


class Cut(NamedTuple):
    """A grouped product: M or K is cut by a `table`, of which the kernel is to make these `sizes`."""

    kind: Kind
    shape: Shape
    axis: str
    table: dict[str, Any]
    sizes: list[int]


def multiply_groups(memory, cut, names):
    """With the first of the instances that suits. Returns its name, or None."""
    (m, n, _), count, ends = cut.shape.sizes, len(cut.sizes), np.cumsum(cut.sizes)
    a = operands(cut.kind, cut.shape)[0]
    b = operands(cut.kind, cut.shape._replace(batch=(count,) * (cut.axis == "M")))[1]
    left, right = widened(a), values_of(b) if isinstance(b, tw.Quantized) else widened(b)
    expected = np.zeros((m, n) if cut.axis == "M" else (count, m, n))
    for number, own in enumerate(map(slice, ends - cut.sizes, ends)):
        if cut.axis == "M":
            expected[own] = left[own] @ right[number]
        else:
            expected[number] = left[:, own] @ right[own]
    out_type = f16 if cut.kind.dtype is f16 else f32
    for name in names:
        for _ in memory.sides():
            arrays = {"a": a, "b": b, "out": poisoned(expected.shape, out_type), **cut.table}
            given = {slot: memory.put(x) for slot, x in arrays.items()} | {"split_k": cut.shape.split_k}
            print(memory.target, name, cut[:3], flush=True)
            try:
                result = memory.get(tw.grouped_matmul(**given, instance=name, target=memory.target))
            except ValueError:
                break
            np.testing.assert_array_equal(widened(result), widened(expected.astype(out_type)))
        else:
            return name
    return None


# The last group ends with the arrays, except in one case. The first has more tiles than workgroups, in slices of K.
_SIZES, _MANY = [5, 0, 31, 1], [*np.random.default_rng(0).integers(0, 4, 1000)]
CPU_CUTS = {
    "dots_2x4": Cut(Kind(f16, "NT"), Shape((sum(_MANY), 7, 67), (), 2), "M", {"ends": np.cumsum(_MANY)}, _MANY),
    "streamed_2x4v": Cut(Kind(f32, "NN"), Shape((40, 70, 19)), "M", {"sizes": np.int32(_SIZES)}, _SIZES),
    "packed_3x2v": Cut(Kind(f32, "NT"), Shape((37, 331, 601)), "M", {"sizes": np.int64(_SIZES)}, _SIZES),
    "packed_8x1v": Cut(Kind(bf16, "TN"), Shape((13, 33, 37)), "K", {"ends": np.int32([5, 5, 36, 37])}, _SIZES),
}
# Only a GPU takes tables that are negative, falling or too large. Lines are 16-byte aligned, but for the last case's.
_NEGATIVE = {"sizes": np.int32([9, -4, 2**31 - 1, 3])}, [9, 0, 141, 0]
_FALLING = {"ends": np.int64([-7, 131, 5, 2**32 + 140])}, [0, 131, 0, 19]
GPU_CUTS = [
    Cut(Kind(f16, "NT"), Shape((150, 136, 72)), "M", *_NEGATIVE),
    Cut(Kind(f16, "TN"), Shape((72, 136, 150)), "K", *_FALLING),
    Cut(Kind("mxfp4", "NT"), Shape((150, 72, 256)), "M", *_FALLING),
    Cut(Kind(f16, "NN"), Shape((150, 69, 75)), "M", {"sizes": np.int64([-(2**63), 3, 0, 70])}, [0, 3, 0, 70]),
]


_RAGGED, _ODD = Shape((136, 200, 72), (2,)), Shape((131, 197, 75))
_DEEP, _ODD_DEEP = Shape((24, 72, 1400), (), 4), Shape((23, 69, 1403), (2,), 22)
GPU_CASES = [
    *(
        (Kind(f16, "NT", True), _RAGGED),
        (Kind(f16, "TN"), _ODD),
        (Kind(f16, "NN"), _DEEP),
        (Kind(f16, "NT"), _ODD_DEEP),
    ),
    *((Kind(f32, "TN"), _ODD), (Kind(f32, "NT", True), _ODD._replace(split_k=1)), (Kind(i8, "NN"), _ODD)),
    *((Kind(f64, "TT"), _ODD), (Kind(c64, "NT"), _ODD), (Kind(c128, "NN"), Shape((33, 17, 129)))),
    *((Kind("fp8", "NT"), Shape((136, 200, 272))), (Kind("fp4", "NN"), Shape((5, 200, 288)))),
    *((Kind("mxfp4", "NT"), Shape((5, 203, 416))), (Kind("mxfp4", "NT", True), Shape((19, 70, 1056), (2,), 3))),
    *((Kind(f64, "NN"), Shape((13, 5, 13), (101,))), (Kind(f16, "NT"), Shape((3, 7, 5), (299,)))),
]


def products_on_a_gpu(memory, family):
    """Each case once, and then the variants of the family that have had no turn."""
    used = Counter()
    for kind, shape in GPU_CASES:
        if name := multiply(memory, family, kind, shape, used):
            used.update((name, variant_of(name)))
    assert used, f"no case suits the family {family}: add one"
    own = (each for each in instances_for(running_target(memory.target).chip) if type(each).__name__ == family)
    for _ in {variant_of(each.name) for each in own} - set(used):
        if name := multiply(memory, family, *GPU_CASES[0], used):
            used.update((name, variant_of(name)))


def groups_on_a_gpu(memory, family):
    """The family's instances take turns, in the order of their names."""
    own = [each for each in instances_for(running_target(memory.target).chip) if type(each).__name__ == family]
    if names := sorted(each.name for each in own if each.takes_domains):
        starts = (turn * len(names) // len(GPU_CUTS) for turn in range(len(GPU_CUTS)))
        ran = [multiply_groups(memory, cut, names[at:] + names[:at]) for cut, at in zip(GPU_CUTS, starts, strict=True)]
        assert any(ran), f"no grouped case suits the family {family}: add one"


def graphs(memory):
    """Along rows with a broadcast, and through shared memory for an input that lies the other way."""
    along_rows = tw.fuse(lambda x, row: x * 2 + row, target=memory.target)
    turned = tw.fuse(lambda x, y: x + y, target=memory.target)
    for shape, _ in ((shape, side) for shape in ((37, 67), (70, 131)) for side in memory.sides()):
        print(memory.target, "graphs", shape, flush=True)
        x, row, y = small_integers(shape, f16), small_integers(shape[1:], f16), small_integers(shape[::-1], f16).T
        np.testing.assert_array_equal(memory.get(along_rows(memory.put(x), memory.put(row))), widened(x) * 2 + row)
        np.testing.assert_array_equal(memory.get(turned(memory.put(x), memory.put(y))), widened(x) + y)


QUANTIZING = [  # short blocks at both edges; pairs in a byte; and one scale, which is found in parts
    (f32, "e4m3", (4, 32), [(2, 7, 67), (2, 9, 33)]),
    (f16, "e2m1", (1, 32), [(5, 70), (3, 130)]),
    (f32, "i8", None, [(3, 33_333)]),
]


def quantizing(memory, cases):
    for source, dtype, block, shapes in cases:
        for x, _ in ((small_integers(shape, source), side) for shape in shapes for side in memory.sides()):
            print(memory.target, "quantize", dtype, x.shape, flush=True)
            q = tw.quantize(memory.put(x), dtype, block=block, target=memory.target, search=False)
            assert_quantized(q, x, dtype, block)
            if dtype == "e2m1":
                found = tw.quantize(memory.put(x), dtype, block=block, target=memory.target)
                np.testing.assert_array_equal(values_of(found), values_of(tw.quantize(x, dtype, block=block)))
            np.testing.assert_array_equal(to_host(q.dequantize(target=memory.target), f32), values_of(q, f32))


INTERACTIONS = [(f16, (3, 11, 13)), (f32, (5, 27, 16)), (f64, (2, 6, 7)), (f16, (1, 131, 72))]


def interactions(memory, cases):
    tiles = interaction.instances_for(running_target(memory.target).chip)
    for turn, (dtype, (batch, features, dim)) in enumerate(cases):
        (i, j), x = np.tril_indices(features, -1), small_integers((batch, features, dim), dtype)
        grad, s = small_integers((batch, dim + len(i)), dtype), np.zeros((batch, features, features))
        s[:, i, j] = s[:, j, i] = grad[:, dim:]
        y = np.concatenate([x[:, 0], (widened(x) @ widened(x).mT)[:, i, j]], 1)
        options = {"instance": tiles[turn % len(tiles)].name, "target": memory.target}
        for _ in memory.sides():
            print(memory.target, "interaction", x.shape, flush=True)
            dense, sparse = memory.put(x[:, 0].copy()), memory.put(x[:, 1:].copy())
            results = [tw.dot_interaction(dense, sparse, **options)]
            results += tw.dot_interaction_backward(dense, memory.put(grad), sparse, **options)
            for result, wanted in zip(results, (y, s @ widened(x), grad[:, :dim]), strict=True):
                np.testing.assert_array_equal(memory.get(result), wanted.astype(dtype))


def overrun(memory):
    """A read of one row past the end of an array, which whoever watches this process must notice."""
    a, b, out = (memory.put(np.ones(shape, f64)) for shape in ((7, 8), (8, 8), (8, 8)))
    addresses = tuple(library_of(x, "").address(x) for x in (a, b, out))
    plain = next(each.name for each in tw.instances(b, b) if not each.name.startswith("hopper"))  # with no TMA
    schedule = plan_for(memory.target, 8, 8, 8, f64, instance=plain).schedule
    running_target(memory.target).prepare(schedule, ("a", "b", "out"))(addresses, 0)
    memory.get(out)


def on_the_cpu(*, everything):
    memory = Guarded("cpu")
    products_on_the_cpu(memory, everything)
    targets = [f"cpu:{chip.name}" for chip in runnable_chips()]
    for target in targets if everything else ():
        weights(memory, [(name, *case[1:]) for name in SCHEMES if name != "nf4" for case in WEIGHTS], [target])
    weights(memory, WEIGHTS, targets[:2])
    for memory.target in targets if everything else ["cpu"]:
        for name, cut in CPU_CUTS.items():
            assert multiply_groups(memory, cut, [name]), name
        graphs(memory)
        quantizing(memory, QUANTIZING if everything else QUANTIZING[1:2])
        interactions(memory, INTERACTIONS if everything else INTERACTIONS[:1])


def on_a_gpu(memory, parts):
    for part in parts:
        if part == "overrun":
            overrun(memory)
        elif part == "others":
            graphs(memory)
            quantizing(memory, QUANTIZING)
            interactions(memory, INTERACTIONS)
        else:
            products_on_a_gpu(memory, part)
            groups_on_a_gpu(memory, part)


if __name__ == "__main__":
    faulthandler.enable()
    if sys.argv[1] == "cuda":
        on_a_gpu(Allocated(), sys.argv[2:])
    elif sys.argv[1] == "fenced":
        on_a_gpu(Fenced(), sys.argv[2:])
    else:
        on_the_cpu(everything="--all" in sys.argv)
    print("all are right", flush=True)
    if "--then-overrun" in sys.argv:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        overrun(Guarded("cpu"))

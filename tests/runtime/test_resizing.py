"""A call of a new size that is replayed from another's recording is the call that would have been planned."""

import random
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.dtypes import bf16, c64, e4m3, f16, f32, f64, i8, i32
from tilewright.arrays.view import CPU, View
from tilewright.builder import Parameter
from tilewright.formats.format import Format
from tilewright.fusion.experts import Experts
from tilewright.planning import tuning
from tilewright.planning.request import Number
from tilewright.products.gated import Gate
from tilewright.products.interaction import InteractionOp
from tilewright.products.matmul import Matmul, _describe
from tilewright.runtime import dispatch, resizing
from tilewright.targets import GPUS, running_target
from tilewright.targets.cache import Binary
from tilewright.targets.launch import Slot, TensorMap
from tilewright.targets.launcher.table import Loaded, Station
from tilewright.targets.launcher.target import NativeTarget

pytestmark = pytest.mark.usefixtures("afresh")


class Planner(NativeTarget):
    """It compiles nothing: a kernel takes all that its launch offers, and a launcher is its table and its times."""

    code = provider = fail = None

    def __init__(self, name):
        self.name = self.title = name
        self.chip, self.device, self.station = GPUS.get(name) or running_target(name).chip, CPU, Station()
        self.is_brief, self.kernels = running_target("cpu").is_brief, {}

    def loaded(self, launch):
        parameters, end = [], 0
        for name, argument in launch.arguments.items():
            kinds = {TensorMap: "128s", bytes: "4096s", float | Slot: "d", object: "q"}
            code = next(code for kind, code in kinds.items() if isinstance(argument, kind))
            parameters.append(Parameter(name, code, end))
            end += struct.calcsize(code)
        return Loaded(self.kernels.setdefault(launch.kernel, len(self.kernels)), Binary(b"", tuple(parameters)))

    def bind(self, contents, detour):
        return contents.packed(), contents.seconds, contents.groups


def replays_as_planned(kind, views, formats, settings):
    """Whether there was a recording for it."""
    dynamic, op = dispatch._dynamic(kind, views, formats, settings, 0), kind(views, formats, *settings)
    if replayed := dynamic.replayed():
        assert replayed[1:] == (resizing.launcher_of(op), [each.shape for each in op.results.values()]), views
    else:
        dynamic.compile(op)
    return bool(replayed)


def neighbours(draw, base):
    """Sizes near each other, which mostly differ along one axis, and at times are equal or tiny."""
    axis, step = draw.randrange(len(base)), draw.choice((1, 8))
    for _ in range(14):
        sizes = [*base]
        sizes[axis] = max(sizes[axis] - step * draw.randrange(8), 0)
        if draw.random() < 0.2:
            sizes[draw.randrange(len(base))] = draw.choice((1, 2, *sizes, sizes[axis] + 1))
        yield sizes


def product(draw, target):
    dtype, batch = draw.choice((bf16, bf16, f16, f32, f32, f64, c64, i8, e4m3)), draw.choice(((), (), (), (3,), (40,)))
    layouts = [draw.choice(("rows", "rows", "rows", "columns", "columns", "padded", "reversed")) for _ in range(4)]
    terms, split_k = draw.sample(("out", "c", "bias"), draw.randrange(3)), draw.choice((None, None, None, 3))
    result, is_scaled = c64 if dtype is c64 else f32, dtype is e4m3 and not batch

    def matrix(dtype, rows, columns, layout):
        strides = {"rows": (columns, 1), "columns": (1, rows), "padded": (columns + 8, 1), "reversed": (-columns, 1)}
        return View(dtype, (*batch, rows, columns), (*[rows * (columns + 8)] * len(batch), *strides[layout]))

    for m, n, k in neighbours(draw, [8 * int(2 ** draw.uniform(0, 10)) for _ in "mnk"]):
        views, formats = {"a": matrix(dtype, m, k, layouts[0]), "b": matrix(dtype, k, n, layouts[1])}, {}
        if is_scaled:
            views["a.scale"] = View.contiguous(f32, (m, -(-k // 128)))
            formats["a"] = Format(e4m3, f32, (1, 128), (1, 1))
        others = {"out": matrix(result, m, n, layouts[2]), "c": matrix(result, m, n, layouts[3])}
        views |= {name: others.get(name, View.contiguous(result, (n,))) for name in terms}
        yield Matmul, views, formats, ((("alpha", Number.REAL),), target, result, None, "default", split_k, False, None)


@pytest.mark.parametrize("name", ["cpu", "sm_90", "sm_80", "gfx942"])
def test_a_replayed_product_has_the_table_of_a_planned_one(name):
    draw, target = random.Random(name), Planner(name)
    replayed = [replays_as_planned(*call) for _ in range(24) for call in product(draw, target)]
    assert sum(replayed) > len(replayed) / 5


@pytest.mark.parametrize("name", ["cpu", "sm_90"])
@pytest.mark.parametrize("is_backward", [False, True])
def test_a_replayed_interaction_has_the_table_of_a_planned_one(name, is_backward):
    draw, target, replayed = random.Random(0), Planner(name), []
    for batch in (int(2 ** draw.uniform(0, 16)) for _ in range(60)):
        views = {"x": View.contiguous(f16, (batch, 27, 128))}
        views |= {"grad": View.contiguous(f16, (batch, 479))} if is_backward else {}
        replayed.append(replays_as_planned(InteractionOp, views, {}, (target,)))
    assert sum(replayed) > len(replayed) / 3


@pytest.mark.parametrize("name", ["cpu", "sm_90"])
def test_a_replayed_layer_of_experts_has_the_table_of_a_planned_one(name):
    target, replayed = Planner(name), []
    for tokens in (1, 1, 1, *range(33, 60), 1):
        shapes = {"x": (tokens, 256), "gate_up": (8, 256, 192), "down": (8, 96, 256), "weights": (tokens, 2)}
        views = {name: View.contiguous(bf16, shape) for name, shape in shapes.items()}
        views["ids"] = View.contiguous(i32, (tokens, 2))
        replayed.append(replays_as_planned(Experts, views, {}, (Gate("silu"), target, "default", False)))
    assert sum(replayed) > len(replayed) / 3


@pytest.fixture
def planned(monkeypatch):
    """The ops of the calls that were not replayed."""
    ops, launcher_of = [], resizing.launcher_of
    monkeypatch.setattr(resizing, "launcher_of", lambda op: (ops.append(op), launcher_of(op))[1])
    return ops


_DRAW = np.random.default_rng(0)
A, B = (_DRAW.standard_normal(shape, np.float32) for shape in ((400, 72), (72, 40)))
ROWS = range(300, 340)


def through_blas(rows, lda=72, a=A):
    out = np.empty((rows, 40), np.float32)
    tw.blas.sgemm(tw.blas.Handle("cpu"), "N", "N", 40, rows, 72, 1, B.ravel(), 40, a.ravel(), lda, 0, out.ravel(), 40)
    return out


@pytest.mark.parametrize("multiply", [lambda rows: tw.matmul(A[:rows], B), through_blas], ids=["matmul", "blas"])
def test_bits_depend_neither_on_earlier_calls_nor_on_other_threads(multiply, planned):
    alone = [(dispatch.forget(), multiply(rows))[1] for rows in ROWS]
    planned.clear()
    in_turn = [multiply(rows) for rows in ROWS]
    assert len(planned) < len(ROWS) / 3
    dispatch.forget()
    with ThreadPoolExecutor(4) as threads:
        at_once = [*threads.map(multiply, ROWS)]
    for rows, *results in zip(ROWS, alone, in_turn, at_once, strict=True):
        np.testing.assert_allclose(results[0], A[:rows].astype(float) @ B, atol=1e-4)
        assert len({each.tobytes() for each in results}) == 1


def test_a_replayed_call_whose_result_lies_over_a_factor_takes_a_detour_of_its_own_size(planned):
    for rows in ROWS:
        a = A[:rows].copy()
        out = a.ravel()[: rows * 40].reshape(rows, 40)
        np.testing.assert_allclose(tw.matmul(a, B, out=out), A[:rows] @ B, atol=1e-4)
    assert len(planned) < len(ROWS) / 3


def test_bad_calls_of_new_sizes_get_their_errors():
    out = np.empty((400, 40), np.float32)
    for rows in ROWS:
        tw.matmul(A[:rows], B, out=out[:rows])
        through_blas(rows, a=A[:390])
    with pytest.raises(ValueError, match="out has shape"):
        tw.matmul(A[:310], B, out=out[:311])
    with pytest.raises(ValueError, match="do not match"):
        tw.matmul(A[:310, :71], B, out=out[:310])
    with pytest.raises(ValueError, match="may share memory"):
        tw.matmul(A[:310], B, out=np.lib.stride_tricks.as_strided(out, (310, 40), (4 * 39, 4)))
    with pytest.raises(tw.blas.BlasError, match="reach from element 0 to 22319 of b, which has 22248"):
        through_blas(310, a=A[:309])
    with pytest.raises(tw.blas.BlasError, match="ldb is 71"):
        through_blas(310, lda=71)


@pytest.mark.parametrize("is_there_first", [True, False])
def test_a_tuning_file_reaches_a_size_whose_neighbours_are_recorded(is_there_first, planned, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    plan, other = _describe(A[:310], B)[0].plan, tw.instances(A[:310], B)[1].name
    steps = [
        lambda: tuning.store(plan.problem, plan.target, tuning.Winner(other, 1), 1.0),
        lambda: [tw.matmul(A[:rows], B) for rows in ROWS if rows != 310],
    ]
    for step in steps if is_there_first else steps[::-1]:
        step()
    tw.matmul(A[:310], B)
    assert (planned[-1].plan.problem.m, planned[-1].plan.choice.name) == (310, other)

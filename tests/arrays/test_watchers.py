"""A call that a tracer, a mode or an array's own rules would miss is refused, also when its signature is warm."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import ir
from tilewright.arrays import libraries
from tilewright.arrays.view import Device

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
doubled = tw.fuse(lambda x: 2 * x)


@ir.kernel(threads=4)
def fill(k, out: ir.Out):
    out[0, k.thread] = 4.0


def gemm(x, out):
    handle = tw.blas.Handle(str(x.device))
    tw.blas.sgemm(handle, "N", "N", 4, 4, 4, 1, x.view(-1), 4, x.view(-1), 4, 0, out.view(-1), 4)
    return out


def bound(x, out):
    step = tw.plan(x, x).bind(x, x, out=out)
    return lambda x: step()


# Each is given a 4x4 of ones and one of zeros, and makes a function of the first, whose result starts with this number.
CALLS = {
    "matmul": (lambda x, out: lambda x: tw.matmul(x, x), 4),
    "out": (lambda x, out: lambda x: tw.matmul(x, x, out=out), 4),
    "plan": (lambda x, out: lambda x, plan=tw.plan(x, x): plan(x, x), 4),  # noqa: B008
    "bind": (bound, 4),
    "fuse": (lambda x, out: doubled, 2),
    "no axes": (lambda x, out: lambda x: doubled(x[0, 0]), 2),
    "blas": (lambda x, out: lambda x: gemm(x, out), 4),
    "ir": (lambda x, out: lambda x: fill(out, groups=1) or out, 4),
    "interaction": (lambda x, out: lambda x: tw.dot_interaction(x, x[:, None]), 1),
    "quantize": (lambda x, out: lambda x: tw.quantize(x, "i8").data, 127),
}


def under(mode):
    def run(call, x):
        with mode():
            return call(x)

    return run


WATCHERS = [
    lambda call, x: make_fx(lambda x: call(x))(x),
    lambda call, x: make_fx(lambda x: call(x), pre_dispatch=True)(x),
    *[lambda call, x: torch.jit.trace(lambda x: call(x), x)] * hasattr(torch.jit, "trace"),
    under(lambda: FlopCounterMode(display=False)),
    under(BaseTorchFunctionMode),
]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_call_that_would_be_missed_is_refused_before_it_writes(device, name):
    (make, first), x, out = CALLS[name], torch.ones(4, 4, device=device), torch.zeros(4, 4, device=device)
    call = make(x, out)
    for watch in WATCHERS:
        assert call(x).flatten()[0] == first
        out.zero_()
        with pytest.raises(TypeError, match=r"would not see this call: use tw\.torch"):
            watch(call, x)
        assert not out.any()
    assert under(lambda: torch.device("meta"))(call, x).flatten()[0] == first


class Square(torch.nn.Module):
    def forward(self, x):
        return tw.matmul(x, x)


@pytest.mark.parametrize(
    "trace",
    [
        lambda x: torch.func.linearize(Square(), x),
        lambda x: torch.func.linearize(lambda y: y + doubled(x), x),
        lambda x: torch.fx.symbolic_trace(Square()),
        lambda x: torch.export.export(Square(), (x,)),
    ],
)
def test_other_tracers_are_refused(trace):
    with pytest.raises(TypeError, match=r"tw\.torch"):
        trace(torch.ones(4, 4))


def test_a_custom_operator_around_a_call_is_seen_by_all():
    @torch.library.custom_op("tilewright_tests::doubled", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return doubled(x)

    x = torch.ones(4, 4)
    results = [watch(operator, x) for watch in WATCHERS]
    assert all(((each(x + 2) == 6) if callable(each) else (each == 2)).all() for each in results)


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


class Masked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Quantity:
    """As pint's, which is no subclass."""

    __array_ufunc__ = Metres.__array_ufunc__

    def __getattr__(self, name):
        return getattr(np.ones((4, 4), "f4"), name)


@pytest.mark.parametrize(
    ("plain", "special"),
    [
        (np.ones((4, 4), "f4"), np.ones((4, 4), "f4").view(Metres)),
        (np.ones((4, 4), "f4"), Quantity()),
        (torch.ones(4, 4), torch.ones(4, 4).as_subclass(Masked)),
    ],
    ids=["subclass", "wrapper", "tensor"],
)
def test_an_array_with_its_own_arithmetic_is_refused_in_any_place(plain, special):
    for call in (
        lambda x: tw.matmul(x, plain),
        lambda x: tw.matmul(plain, x),
        lambda x: tw.matmul(plain, plain, bias=x),
        lambda x: tw.matmul(plain, plain, out=x),
        lambda x: tw.quantize(x, "i8"),
        doubled,
    ):
        call(plain + 0)
        with pytest.raises(TypeError, match=r"would be skipped: .*tw\.torch"):
            call(special)


def test_subclasses_that_keep_their_librarys_arithmetic_are_read(tmp_path):
    class Tagged(torch.Tensor):
        pass

    mapped = np.memmap(tmp_path / "ones", "f4", "w+", shape=(4, 4))
    mapped[:] = 1
    for x in (mapped, torch.nn.Parameter(torch.ones(4, 4), False), torch.ones(4, 4).as_subclass(Tagged)):
        assert (tw.matmul(x, x) == 4).all()


def test_cupy_13_allocates_on_a_named_stream(monkeypatch):
    entered = []

    @contextmanager
    def noted(number):
        entered.append(number)
        yield

    cuda = SimpleNamespace(Device=noted, Stream=object, ExternalStream=noted)
    monkeypatch.setitem(libraries.sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    assert libraries.CuPy().allocate_on(77, Device("cuda", 1), entered.copy) == [1, 77]

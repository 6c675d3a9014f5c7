"""Results do not depend on the mode that another library has left the processor in, and that mode stays."""

import ctypes
import platform
import struct
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import tilewright as tw
from tilewright.float_mode import is_ieee

from support import f32, f64, run_python

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it sets MXCSR through glibc's fenv_t"
)

MODES = {"flushing": 0x8040, "downward": 0x2000, "upward": 0x4000, "toward zero": 0x6000}
TINY = f32(1e-40)


def mxcsr(new=None):
    libm, environment = ctypes.CDLL(None), ctypes.create_string_buffer(32)
    libm.fegetenv(environment)
    if new is not None:
        struct.pack_into("I", environment, 28, new)
        libm.fesetenv(environment)
    return struct.unpack_from("I", environment, 28)[0] & ~0x3F  # without the flags


@contextmanager
def left_in(mode):
    usual = mxcsr()
    try:
        mxcsr(usual | MODES[mode])
        assert not is_ieee()
        yield
        assert mxcsr() == usual | MODES[mode]
    finally:
        mxcsr(usual)


def test_no_thread_inherits_a_flushing_mode():
    run_python("""if True:
        import processes
        from test_float_mode import TINY, f32, left_in, np, tw
        processes.pretend_four_cores()
        a, identity = np.full((512, 512), TINY), np.eye(512, dtype=f32)
        with left_in("flushing"):
            during = tw.matmul(a, identity)
        assert processes.workers() == 3
        for result in (during, *(tw.matmul(a, identity) for _ in range(3))):
            assert (result == TINY).all()
    """)


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
@pytest.mark.parametrize("mode", MODES)
def test_sums_and_scalars_have_the_same_bits_in_any_mode(mode, target):
    a = np.random.default_rng(0).standard_normal((16, 16), f32)
    for alpha in (0.1, 0.7, 1e-40, TINY):
        with left_in(mode):
            result = tw.matmul(a, a, alpha=alpha, target=target)
        assert result.all()
        assert result.tobytes() == tw.matmul(a, a, alpha=alpha, target=target).tobytes()


def test_a_subnormal_alpha_is_not_taken_for_zero():
    one, alpha = np.ones((1, 1), f64), 1e-320
    with left_in("flushing"):
        result = tw.matmul(one, one, alpha=alpha)
    assert result == alpha


@pytest.mark.parametrize("mode", ["flushing", "upward"])
def test_a_kernel_compiled_in_another_mode_has_its_constants(mode, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    number, x = {"flushing": 3e-41, "upward": 0.7}[mode], np.ones(8, f32)
    with left_in(mode):
        result = tw.fuse(lambda x: x * number)(x)
    assert (result == f32(number)).all()


def test_the_check_sees_subnormals_while_the_thread_flushes():
    a, b = np.full((8, 8), TINY), np.eye(8, dtype=f32) * f32(2.0**60)
    right = a @ b
    with left_in("flushing"):
        assert tw.check.verify(a, b, right)
        assert not tw.check.verify(a, b, np.zeros_like(right))

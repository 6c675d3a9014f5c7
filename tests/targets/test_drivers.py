"""A driver or an extra that is missing, old or unusable: the error says what to do."""

import os
import sys
from enum import IntEnum
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tilewright.targets import driver as drivers
from tilewright.targets.amd import driver as hip
from tilewright.targets.driver import DriverError
from tilewright.targets.nvidia import driver as cuda

from support import run_python

# Without their memory of an earlier start
start_cuda, load_hip = cuda.api.__wrapped__.__wrapped__, hip._runtime.__wrapped__


def failure(name):
    return (IntEnum("CUresult", [f"CUDA_ERROR_{name}"])(1),)


@pytest.fixture
def bindings(monkeypatch):
    """NVIDIA's for CUDA 13, on a driver of their own age."""
    driver = Mock(CUDA_VERSION=13030, **{"cuInit.return_value": (0,), "cuDriverGetVersion.return_value": (0, 13000)})
    monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=driver))
    return driver


@pytest.mark.parametrize(
    ("module", "start", "advice"),
    [
        ("cuda.bindings", start_cuda, "the 'cuda' extra: pip install cuda-bindings"),
        ("rocm.bindings", load_hip, "the 'rocm' extra: pip install rocm-bindings-hip"),
    ],
    ids=["cuda", "rocm"],
)
def test_a_missing_extra_is_named(monkeypatch, module, start, advice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DriverError, match=advice):
        start()


def test_the_torch_face_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tilewright.torch", raising=False)
    with pytest.raises(ModuleNotFoundError, match="the 'torch' extra: pip install torch"):
        import_module("tilewright.torch")


@pytest.mark.parametrize(
    ("behaviour", "advice"),
    [
        ({"cuInit.side_effect": RuntimeError("libcuda.so.1")}, "no usable NVIDIA driver .* install one of version 525"),
        ({"cuDriverGetVersion.return_value": (0, 11080)}, "too old: install one of version 525"),
        ({"cuInit.return_value": failure("STUB_LIBRARY")}, "install one of version 525"),
        ({"cuInit.return_value": failure("SYSTEM_DRIVER_MISMATCH")}, "reboot, or install it again"),
        ({"cuInit.return_value": failure("NO_DEVICE")}, "CUDA_VISIBLE_DEVICES"),
        ({"cuInit.return_value": failure("NOT_INITIALIZED")}, "if this process was forked, .* 'spawn'"),
        (
            {"cuDriverGetVersion.return_value": (0, 12020), "cuStreamGetCaptureInfo.side_effect": RuntimeError},
            r"too old for these bindings: .* pip install 'cuda-bindings==12\.\*'",
        ),
    ],
)
def test_an_nvidia_driver_that_cannot_serve_says_what_to_do(bindings, behaviour, advice):
    assert start_cuda() is bindings
    bindings.configure_mock(**behaviour)
    with pytest.raises(DriverError, match=advice):
        start_cuda()


def test_an_older_driver_that_has_what_is_needed_serves(bindings):
    bindings.cuDriverGetVersion.return_value = (0, 12080)
    assert start_cuda() is bindings


def test_a_missing_hip_runtime_is_named(monkeypatch, tmp_path):
    paths = SimpleNamespace(get_library_path=lambda name: bytes(tmp_path / "libamdhip64.so"))
    monkeypatch.setitem(sys.modules, "rocm.bindings", SimpleNamespace(hip=None))
    monkeypatch.setitem(sys.modules, "rocm.bindings.util", SimpleNamespace(paths=paths))
    monkeypatch.setattr(hip, "runtimes_in_process", list)
    with pytest.raises(DriverError, match=r"no HIP runtime was found: install ROCm 6\.0"):
        load_hip()


def test_a_forked_child_is_refused_only_a_driver_that_its_parent_started(monkeypatch):
    def fork():
        monkeypatch.setattr(os, "getpid", Mock(return_value=os.getpid() + 1))
        in_child.call_args.args[0]()

    monkeypatch.setattr(drivers, "after_fork", in_child := Mock())
    api = drivers.started_once(lambda: "bindings")
    fork()
    assert api() == "bindings"
    fork()
    with pytest.raises(DriverError, match=r"was forked from one that had started the GPU's driver: .* 'spawn'"):
        api()


@pytest.mark.gpu
def test_a_child_forked_after_gpu_work_gets_a_clear_error_and_can_use_the_cpu():
    printed = run_python("""if True:
        import os, numpy as np, torch, tilewright as tw
        a, out = torch.ones(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
        calls = [lambda: tw.matmul(a, a, out=out), lambda: tw.matmul(a, a, out=out, split_k=2)]
        [call() for call in calls]
        if os.fork() == 0:
            for call in (*calls, lambda: tw.matmul(a, a, out=out, activation="relu")):
                try:
                    call()
                except Exception as error:
                    print("spawn" in str(error) or repr(error), flush=True)
            print(tw.matmul(np.eye(2), np.eye(2)).sum() == 2, flush=True)
            os._exit(0)
        print(os.wait()[1] == 0, bool((calls[0]() == 64).all()))
    """)
    assert printed.split() == ["True"] * 6, printed

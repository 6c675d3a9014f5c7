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
    with pytest.raises(DriverError, match=r"no HIP runtime was found: install ROCm 6\.2"):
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
def test_a_split_product_runs_while_torchs_idle_cache_holds_the_card():
    printed = run_python("""if True:
        import torch, tilewright as tw
        a, out = torch.ones(1024, 8192, device="cuda").half(), torch.empty(1024, 1024, device="cuda")
        plan = tw.plan(a, a.T, out=out, split_k=32)
        torch.cuda.empty_cache()
        idle = []
        while (free := torch.cuda.mem_get_info()[0]) > 48 << 20:
            idle.append(torch.empty(max(free // 2, 20 << 20), dtype=torch.uint8, device="cuda"))
        del idle
        print(bool((plan(a, a.T, out=out).cpu() == 8192).all()))
    """)
    assert printed.split() == ["True"]


@pytest.mark.gpu
def test_products_run_without_memory_pools():
    printed = run_python("""if True:
        import torch, tilewright as tw
        from tilewright.targets import running_target
        running_target("cuda").driver.has_pools = False
        a, graph = torch.ones(1024, 8192, device="cuda").half(), torch.cuda.CUDAGraph()
        results = [tw.matmul(a, a.T, split_k=splits) for splits in (2, 32, 16)]
        with torch.cuda.graph(graph):
            results.append(tw.matmul(a, a.T, split_k=16))
        graph.replay()
        print(*[bool((each == 8192).all()) for each in results])
    """)
    assert printed.split() == ["True"] * 4


@pytest.mark.gpu
def test_two_green_contexts_split_products_at_once_on_their_default_streams():
    printed = run_python("""if True:
        import torch, tilewright as tw
        from tilewright.targets import running_target
        from tilewright.targets.nvidia.driver import api, check
        cu, target = api(), running_target("cuda")
        factors = [torch.full((256, 16384), level, device="cuda").half() for level in (1.0, 2.0)]
        results = torch.full((2, 50, 256, 256), torch.nan, device="cuda")
        torch.cuda.synchronize()
        device = check(cu.cuDeviceGet(0))
        whole = check(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
        contexts, identities = [], set()
        for share in check(cu.cuDevSmResourceSplitByCount(2, whole, 0, 32))[0]:
            description = check(cu.cuDevResourceGenerateDesc([share], 1))
            flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            green = check(cu.cuGreenCtxCreate(description, device, flags))
            contexts.append(check(cu.cuCtxFromGreenCtx(green)))
        for turn in range(50):
            for context, a, outs in zip(contexts, factors, results, strict=True):
                check(cu.cuCtxSetCurrent(context))
                tw.matmul(a, a.T, out=outs[turn], split_k=16)
                identities.add(target.driver.identity(0))
        for context in (*contexts, target.context):
            check(cu.cuCtxSetCurrent(context))
            check(cu.cuCtxSynchronize())
        print(len(identities), *[bool((outs == total).all()) for outs, total in zip(results, (16384, 65536))])
    """)
    assert printed.split() == ["2", "True", "True"]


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

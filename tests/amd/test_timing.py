"""bench, tune, replay and diagnose on the stand-in runtime. Host tensors pass for those of ROCm's torch."""

import json
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tilewright.arrays.libraries import Torch
from tilewright.arrays.view import Device
from tilewright.bench import cuda, devices, hip, sensors
from tilewright.cli import diagnose
from tilewright.runtime import plan

from commands import run, run_json

STREAM, SMALL = 0x10, "-m 24 -n 40 -k 64 --dtype bf16 --layout NT --rounds 1"
SECONDS = {"launch": 1e-3, "cublas": 3e-3, "cublaslt": 2e-3}


class RocmTorch:
    """In place of torch.cuda. A graph lasts as long as the launches and the libraries' calls that it has captured."""

    def __init__(self, runtime):
        self.runtime, self.now, self.called, self.library, self.has_lt = runtime, 0.0, [], "cublas", True
        self.set_device = self.synchronize = self.empty_cache = self.Stream = lambda *device: None
        self.stream, self.mem_get_info, self.is_available = nullcontext, lambda: (1 << 30, 1 << 30), lambda: True
        self.get_device_properties = lambda device: SimpleNamespace(pci_domain_id=0, pci_bus_id=193, pci_device_id=0)

    def prefer(self, library=None):
        self.library = getattr(library, "name", library or self.library).lower() if self.has_lt else "cublas"
        return getattr(torch._C._BlasBackend, self.library.title())

    @contextmanager
    def graph(self, graph, stream):
        self.runtime.begin_capture(STREAM)
        self.called.clear()
        yield
        work = self.called + ["launch"] * len(self.runtime.end_capture(STREAM).launches)
        graph.replay = lambda: setattr(self, "now", self.now + sum(map(SECONDS.get, work)))

    def CUDAGraph(self):  # noqa: N802
        return SimpleNamespace()

    def Event(self, enable_timing):  # noqa: N802
        event = SimpleNamespace(synchronize=lambda: None, query=iter([False, True]).__next__)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: 1e3 * (end.at - event.at)
        return event


@pytest.fixture
def rocm(install, afresh, monkeypatch, tmp_path):
    fake, view, matmul = RocmTorch(install()), Torch.view, torch.matmul
    (hwmon := tmp_path / "0000:c1:00.0/hwmon/hwmon3").mkdir(parents=True)
    (hwmon / "freq1_input").write_text("2100000000\n")
    (hwmon / "power1_average").write_text("750000000\n")
    for holder, name, value in (
        (torch, "cuda", fake),
        (torch, "matmul", lambda a, b, out: fake.called.append(fake.library) or matmul(a, b, out=out)),
        (torch.version, "hip", "7.1"),
        (torch.backends.cuda, "preferred_blas_library", fake.prefer),
        (Torch, "view", lambda *arguments: replace(view(*arguments), device=Device("hip", 0))),
        (Torch, "current_stream", lambda self, device: lambda: STREAM),
        (cuda, "torch_name", lambda device, real=cuda.torch_name: {"cuda:0": "cpu"}[real(device)]),
        (cuda, "READING_SECONDS", 0),
        (hip, "ROTATION_BYTES", 10_000),
        (devices, "AMD_DRIVER", tmp_path),
        (devices, "device_count", int),
        (sensors, "PCI_DEVICES", tmp_path),
    ):
        monkeypatch.setattr(holder, name, value)
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path))
    return fake


def test_bench_finds_the_card_and_times_it_beside_both_libraries(rocm):
    document = run_json(f"bench {SMALL}")
    (row,), machine = document["results"], document["machine"]
    assert (machine["target"], machine["chip"], machine["ROCm"]) == ("hip:0", "gfx942", "7.1")
    assert row["peer_seconds"] == pytest.approx({"rocBLAS": 3e-3, "hipBLASLt": 2e-3})
    assert (row["seconds"], row["speed_up"], row["megahertz"], row["watts"]) == pytest.approx((1e-3, 2, 2100, 750))
    assert rocm.library == "cublas"


def test_a_library_that_torch_will_not_use_is_no_peer(rocm):
    rocm.has_lt = False
    (row,) = run_json(f"bench {SMALL} --target hip")["results"]
    assert (list(row["peer_seconds"]), row["peer"]) == (["rocBLAS"], "rocBLAS")
    assert "hipBLASLt refused (torch does not use it on this chip)" in row["note"]


def test_a_wrong_result_gets_no_speed(rocm):
    rocm.runtime.simulates = False
    (row,) = run_json(f"bench {SMALL}", status=1)["results"]
    assert (row["status"], row["seconds"]) == ("wrong", None)


def test_tune_stores_a_winner_that_bench_then_takes(rocm, monkeypatch):
    monkeypatch.setattr(plan, "rank", lambda *problem, rank=plan.rank: rank(*problem)[:2])
    tuned = run_json(f"tune {SMALL} --split-k 1")
    assert [each["status"] for each in tuned["results"][0]["trials"]] == ["ok", "ok"]
    assert "amd-stand-in" in tuned["file"]
    (row,) = run_json(f"bench {SMALL}")["results"]
    assert (row["tuned"], row["instance"]) == (True, tuned["results"][0]["instance"])


def test_replay_and_amds_own_command_lines_run_on_the_card(rocm, tmp_path):
    line = "rocblas-bench -f gemm -r s -m 40 -n 24 -k 32"
    (log := tmp_path / "app.log").write_text(f"{line}\n")
    (row,) = run_json(f"replay {log} --rounds 1")["results"]
    assert (row["status"], row["peer"], row["speed_up"]) == ("ok", "hipBLASLt", pytest.approx(2))
    rocm.runtime.launched.clear()
    run(f"{line} -v 1 -i 1 -j 0 --target hip")
    assert rocm.runtime.launched


def test_without_rocms_torch_the_cpu_is_the_default_and_the_card_gets_advice(rocm, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert devices.default_target() == "cpu"
    assert "needs a ROCm build of torch" in run(f"bench {SMALL} --target hip", status=2).stderr


def test_the_report_holds_both_parts_and_outlives_a_fault(rocm, monkeypatch, tmp_path):
    """The benchmark's process prints what a real one printed. That of the self-test dies as in a kernel's fault."""
    (printed := tmp_path / "printed").write_text("a driver's warning\n" + run(f"bench {SMALL} --json").stdout)
    script = f"""if True:
        import os, sys
        if sys.argv[1] == "info":
            print("[7/90] Types: c64", file=sys.stderr, flush=True)
            os.kill(os.getpid(), 9)
        print(open({str(printed)!r}).read())"""
    monkeypatch.setattr(diagnose, "COMMAND", (sys.executable, "-c", script))
    shown = run(f"diagnose {tmp_path / 'report.json'} --target hip:0", status=1).stdout
    assert "info ended with status -9.\n[7/90] Types: c64\nBenchmark on hip:0: 1 ok." in shown
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["self_test"]["last_lines"] == ["[7/90] Types: c64"]
    assert report["bench"]["words"] == ["bench", "--suite", "quick", "--target", "hip:0", "--json"]
    assert report["bench"]["document"]["results"][0]["speed_up"] == pytest.approx(2)


@pytest.mark.parametrize(("name", "complaint"), [("report.txt", "end the name"), ("none/report.json", "not a folder")])
def test_a_report_that_could_not_be_saved_is_refused_at_once(tmp_path, name, complaint):
    assert complaint in run(f"diagnose {tmp_path / name}", status=2).stderr

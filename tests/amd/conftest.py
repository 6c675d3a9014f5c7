import os
from pathlib import Path

import pytest

from tilewright.targets.amd import driver
from tilewright.targets.amd.chips import chip_named
from tilewright.targets.amd.device import AmdDevice
from tilewright.targets.amd.linker import find_linker
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.simulator.target import Simulator

from support import forget_targets


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    pytest.importorskip("rocm.bindings.hip")
    if find_linker() is None:
        pytest.skip("there is no ld.lld: install the package lld")
    driver.device_count()
    if driver.runtimes_in_process():
        pytest.skip("this machine has a real HIP runtime: `tilewright info --self-test` tests that")
    from amd.runtime import Library

    return Library(tmp_path_factory.mktemp("rocm"))


@pytest.fixture
def install(hip_library, monkeypatch):
    """Puts two cards of a chip in the machine, and returns their runtime."""
    from amd.runtime import Runtime

    real_loaded = AmdDevice.loaded

    def loaded(device, launch):
        """Each launch gets a handle of its own, by which the runtime finds our record of it."""
        kernel = real_loaded(device, launch)
        return kernel._replace(function=hip_library.runtime.alias(kernel.function, launch, kernel.binary.parameters))

    def install(architecture="gfx942:sramecc+:xnack-", units=304):
        simulator = Simulator(chip_named(architecture)) if architecture != "gfx1030" else None
        hip_library.runtime = Runtime(architecture, units, simulator)
        return hip_library.runtime

    monkeypatch.setattr(AmdDevice, "loaded", loaded)
    yield install
    runtime, hip_library.runtime = hip_library.runtime, None
    driver.api.cache_clear()
    forget_targets()
    if runtime and runtime.faults:
        raise runtime.faults[0]


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    from amd.emulator.gpu import Emulator
    from amd.emulator.outside import ARCHIVE, Tinygrad

    data = Path(os.environ.get("TILEWRIGHT_TEST_DATA", "/"))
    archive, layouts = data.resolve().parent / ARCHIVE, data / "amd_lane_layouts.csv"
    if not (archive.is_file() and layouts.is_file()):
        pytest.skip(f"TILEWRIGHT_TEST_DATA does not name a folder with AMD's data, and with {ARCHIVE} beside it")
    if "avx2" not in (chip.name for chip in runnable_chips()):
        pytest.skip("the emulator's instructions are compiled for AVX2")
    return Emulator(Tinygrad(archive, tmp_path_factory.mktemp("emulator")), layouts)


@pytest.fixture
def emulate(install, emulator):
    """Like `install`, for cards that run machine code."""

    def emulate(chip):
        runtime = install(chip, 40)
        runtime.emulator = emulator
        return runtime

    yield emulate
    emulator.observers.clear()

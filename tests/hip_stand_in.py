"""Fixtures that put a stand-in for AMD's runtime in the process, which has room for one."""

import pytest

from tilewright.targets.amd import driver
from tilewright.targets.amd.chips import chip_named
from tilewright.targets.amd.device import AmdDevice
from tilewright.targets.amd.linker import find_linker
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

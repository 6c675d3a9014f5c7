import os
from pathlib import Path

import pytest

from tilewright.targets.host.target import runnable_chips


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

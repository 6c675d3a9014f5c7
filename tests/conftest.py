import gc
import os
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from zlib import crc32

import pytest
from hip_stand_in import hip_library, install  # noqa: F401, fixtures
from hypothesis import HealthCheck, settings

import tilewright as tw
from tilewright.targets.nvidia.driver import device_count

from small_tiles import small_tiles  # noqa: F401, a fixture
from support import BACKENDS, EVERYTHING, GPU_LIBRARIES, Backend

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else JAX takes most of the GPU's memory
os.environ["USE_HUB_KERNELS"] = "0"  # else transformers would download kernels for a model on a GPU
gc.set_threshold(50_000)  # generating a kernel makes many objects, and the collector would take an eighth of the time

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Tests neither read nor write the user's tuning files, and use their cache only if it is named.

    xdist's workers inherit the cache, and so compile a kernel once.
    """
    config.add_cleanup((folder := TemporaryDirectory(prefix="tilewright-")).cleanup)
    os.environ["TILEWRIGHT_TUNING_DIR"] = str(Path(folder.name, "tuning"))
    os.environ.setdefault("TILEWRIGHT_CACHE_DIR", str(Path(folder.name, "kernels")))


def out_of_turn(items):
    """A case that runs on several simulated chips keeps one of them, and the next case the next."""
    cases = defaultdict(list)
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_own = item.get_closest_marker("every_simulator") or item.path.parent.name in ("amd", "builder")
        if (name := str(given.get("backend"))).startswith("sim:") and not is_own:
            cases[item.nodeid.replace(name, "")].append(item)
    return {each for turn, case in enumerate(cases.values()) for each in case if each is not case[turn % len(case)]}


def out_of_sample(items):
    """A test marked `sampled(n)` keeps one in n of the cases that need no GPU."""
    cases = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            cases[item.function, *marker.args].append(item)
    shuffled = {key: sorted(own, key=lambda item: crc32(item.name.encode())) for key, own in cases.items()}
    return {item for (_, step), own in shuffled.items() for number, item in enumerate(own) if number % step}


def pytest_collection_modifyitems(config, items):
    for choose in () if EVERYTHING else (out_of_turn, out_of_sample):
        dropped = choose(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    if not device_count():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no NVIDIA GPU"))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The CPU, the simulator as each kind of GPU, and a real GPU from each library."""
    if request.param in GPU_LIBRARIES:
        pytest.importorskip(request.param)
    return Backend(request.param)


@pytest.fixture
def afresh():
    """For a test that changes how calls are prepared: it finds none that is ready, and leaves none."""
    tw.set_num_threads(None)
    yield
    tw.set_num_threads(None)


@pytest.fixture
def test_data():
    folder = os.environ.get("TILEWRIGHT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TILEWRIGHT_TEST_DATA does not name a folder with AMD's data")
    return Path(folder)

"""Plant faults in Hopper's kernels one at a time, and see that the tests catch each of them without a GPU.

python tools/faults.py              # all of them, which takes some minutes
python tools/faults.py swizzle      # those whose names hold a word
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS, BUILDER = "kernels/gpu/hopper", "builder/hopper"
PIPELINE, MAINLOOPS, EPILOGUE = (f"{KERNELS}/{name}.py" for name in ("pipeline", "mainloops", "epilogue"))
DECODING = f"{KERNELS}/decoding.py"

# By name: a file of the package, some text that it holds once, and what takes its place.
FAULTS = {
    "no wait for a full stage": (PIPELINE, "        self._full.wait(stage, parity)\n", ""),
    "no wait for an empty stage": (PIPELINE, "        self._empty.wait(stage, parity ^ 1)\n", ""),
    "the wrong phase of a full stage": (PIPELINE, "_full.wait(stage, parity)", "_full.wait(stage, parity ^ 1)"),
    "a phase that never flips": (PIPELINE, "^= wraps.to(self._parity.value.dtype)", "^= 0"),
    "a phase lost in a skip": (PIPELINE, "^= laps & 1", "^= laps & 0"),
    "too few readers counted": (PIPELINE, "reading_warps * self._sharers", "reading_warps"),
    "a byte count too large": (PIPELINE, 'k.argument("stage_bytes"))', 'k.argument("stage_bytes") + 16)'),
    "a byte count too small": (PIPELINE, 'k.argument("stage_bytes"))', 'k.argument("stage_bytes") - 128)'),
    "no cluster barrier after set-up": (PIPELINE, "self.k) if self._sharers > 1 else", "self.k) if False else"),
    "no drain before a pair ends": (f"{KERNELS}/persistent.py", "pipeline.drain()", "pass"),
    "no warp barrier before a release": (PIPELINE, "hopper_of(k).sync_warp(k)", "pass"),
    "no wait for earlier kernels": (PIPELINE, "k.machine.await_earlier_kernels(k)", "pass"),
    "a multicast to one workgroup": (f"{KERNELS}/loaders.py", "to=everyone", "to=None"),
    "a dual product's halves overlaid": (f"{KERNELS}/loaders.py", "index * half.tile.elements", "0"),
    "no wait for the last batch": (MAINLOOPS, "sums.await_batches(in_flight=1)", "sums.await_batches(in_flight=2)"),
    "a stage released in flight": (MAINLOOPS, "release(previous.value, where=step > 0)", "release(stage)"),
    "sums that are not added": (MAINLOOPS, "add=step > 0, width=width", "add=step > 1, width=width"),
    "sums read in flight": (f"{BUILDER}/wgmma.py", "self.await_batches(0)", "self.await_batches(1)"),
    "no wgmma fence": ("targets/nvidia/wgmma.py", "wgmma.fence.sync.aligned; ", ""),
    "the wrong swizzle in a descriptor": (f"{BUILDER}/wgmma.py", "{128: 1, 64: 2, 32: 3}", "{128: 2, 64: 2, 32: 3}"),
    "the wrong descriptor step": (f"{BUILDER}/wgmma.py", "self._pieces(0, WGMMA_K_BYTES", "self._pieces(0, 16"),
    "the wrong descriptor stride": (f"{BUILDER}/wgmma.py", "= 8 * line_bytes", "= 4 * line_bytes"),
    "the wrong swizzle in a store": (EPILOGUE, "row % 8 * self._piece", "row % 4 * self._piece"),
    "no proxy fence before a store": (EPILOGUE, "        hopper.fence_async_proxy(k)\n", ""),
    "no warp barrier after the fence": (
        EPILOGUE,
        "fence_async_proxy(k)\n        hopper.sync_warp(k)",
        "fence_async_proxy(k)",
    ),
    "no wait for a store's buffer": (EPILOGUE, "await_stores(k, in_flight=1)", "await_stores(k, in_flight=2)"),
    "no wait for the last store": (EPILOGUE, "warp.k, in_flight=0", "warp.k, in_flight=1"),
    "a missed edge of rows": (EPILOGUE, "(row + down < operands.m) & (across < columns)", "across < columns"),
    "a missed edge of an overlap": (EPILOGUE, "(above < down + ROWS) &", "(above < down + 9999) &"),
    "a missed edge of a side overlap": (EPILOGUE, "(before < across + self._line)", "(before < across + 9999)"),
    "a missed edge of K": (f"{KERNELS}/scheduler.py", "k.ceil_div(operands.k, self.depth)", "operands.k // self.depth"),
    "no barrier before stages become buffers": (
        f"{KERNELS}/roles.py",
        'k.argument("stages_in_buffers") != 0',
        'k.argument("stages_in_buffers") > 1',
    ),
    "ping-pong's turn never passed on": (f"{KERNELS}/roles.py", "self.warp // WARPS ^ 1,", "self.warp // WARPS,"),
    "no cluster barrier before the end": ("kernels/gpu/epilogue.py", "self._meet(work, publish=False)", "pass"),
    "scales of the wrong step": (
        f"{KERNELS}/scales.py",
        "self._fetch(row, step + 1 + _QUAD)",
        "self._fetch(row, step + _QUAD)",
    ),
    "codes read without their swizzle": (DECODING, "(turn * VECTOR_BYTES ^ byte)", "(0 * turn ^ byte)"),
    "weights' scales of the wrong step": (DECODING, "self._from_global(step + 1)", "self._from_global(step)"),
    "codes released before they are read": (DECODING, "previous.value, where=step > tile.first", "stage"),
    "staged scales left out of the byte count": (DECODING, " + sum(box.bytes for box in self.boxes))", ")"),
    "two weights' halves overlaid": (DECODING, "stage + self._matrix * (", "stage + 0 * ("),
}


def outcome(name: str) -> str | None:
    """The first test that fails with this fault planted in a copy of the project, and why."""
    file, right, wrong = FAULTS[name]
    with tempfile.TemporaryDirectory() as folder:
        for each in ("src", "tests"):
            shutil.copytree(ROOT / each, Path(folder, each))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "src/tilewright", file)
        path.write_text(path.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "-rf", "--tb=line", "-m", "not gpu", "tests/kernels/hopper"]
        command += ["-k", "not still_has_its_place"]
        printed = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    assert re.search(r"\d+ (passed|failed)", printed), printed
    why, test = (
        re.search(r"^E +(?:\S+\.)?(.*)", printed, re.MULTILINE),
        re.search(r"^FAILED \S+::(\S+)", printed, re.MULTILINE),
    )
    return f"{test[1]}\n    {why[1] if why else ''}" if test else None


if __name__ == "__main__":
    names = [name for name in FAULTS if all(word in name for word in sys.argv[1:])]
    missed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name, caught in zip(names, pool.map(outcome, names), strict=True):
            print(f"{name}: {caught or 'NOT CAUGHT'}", flush=True)
            missed += caught is None
    sys.exit(f"{missed} of {len(names)} faults were not caught" if missed else 0)

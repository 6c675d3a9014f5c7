"""Turning LLVM's relocatable object into the shared one that HIP loads. llvmlite has no linker, so lld does it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tilewright.targets.driver import DriverError

_NAMES = ("ld.lld", *(f"ld.lld-{version}" for version in range(30, 14, -1)))  # Debian and Ubuntu number theirs


def _rocm_roots() -> Iterator[Path]:
    yield Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")
    if wheel := find_spec("_rocm_sdk_core"):  # ROCm installed with pip
        yield from map(Path, wheel.submodule_search_locations or ())


def find_linker() -> str | None:
    """ROCm's own ld.lld, or else one on PATH."""
    folders = (root / folder for root in _rocm_roots() for folder in ("llvm/bin", "lib/llvm/bin"))
    own = (shutil.which("ld.lld", path=folder) for folder in folders)
    return next(filter(None, own), None) or next(filter(None, map(shutil.which, _NAMES)), None)


def link(relocatable: bytes) -> bytes:
    if (linker := find_linker()) is None:
        raise DriverError("AMD GPUs need ld.lld: set ROCM_PATH to ROCm's folder, or install the package lld")
    with tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(relocatable)
        command = [linker, "-shared", "--no-undefined", "--threads=1", str(source), "-o", str(linked)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            raise DriverError(f"{linker} could not link a kernel: {run.stderr.strip()}")
        return linked.read_bytes()

"""The costs of starting, each in a process of its own and with its bytecode cached, as after `pip install`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from tilewright.arrays.view import CPU
from tilewright.bench.budgets.reading import Reading
from tilewright.bench.case import Case
from tilewright.bench.cuda import torch_name
from tilewright.bench.rig import Rig

_IMPORTS = 5
_OPENER = Case(2, 2, 2, dtype="f64", layout="NT")  # starts LLVM and the driver, which a process does once
_ON_CPU = tuple(Case(200, 200, 200, dtype=dtype, layout="NT") for dtype in ("bf16", "f32"))  # whose sums take no time
_ON_GPU = (
    Case(4096, 4096, 4096, dtype="bf16", layout="NT"),
    Case(128, 256, 16384, dtype="f32", layout="NT"),  # which takes the most code, and has the most splits to weigh
    Case(4096, 28672, 4096, dtype="bf16", layout="NT"),  # which takes the largest tile
    Case(1031, 1033, 1035, dtype="f16", layout="NT"),
)

_IMPORT = """
import time
start = time.perf_counter()
import tilewright
print(time.perf_counter() - start)
"""
_FIRST_CALLS = """
import json, sys, time
bytecode, device, target, problems = json.loads(sys.argv[1])
if device == "cpu":
    import ml_dtypes, numpy
    ones, wait = numpy.ones, lambda: None
else:
    import torch
    ones = lambda shape, dtype: torch.ones(shape, dtype=getattr(torch, dtype), device=device)
    wait = lambda: torch.cuda.synchronize(device)
sys.pycache_prefix, sys.dont_write_bytecode = bytecode, False  # only now, or all of torch would be compiled again
import tilewright
times = []
for m, n, k, dtype in problems:
    a, b = ones((m, k), dtype), ones((n, k), dtype).T
    wait()
    start = time.perf_counter()
    tilewright.matmul(a, b, target=target)
    times.append(time.perf_counter() - start)
wait()
print(times)
"""


def _printed_by(script: str, argument: object = None, **environment: str) -> Any:
    command = [sys.executable, "-c", script, json.dumps(argument)]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if run.returncode:
        raise RuntimeError(f"a new process ended with status {run.returncode}: {run.stderr.strip()[-300:]}")
    return json.loads(run.stdout.splitlines()[-1])


def start_up(rig: Rig) -> Iterator[Reading]:
    with TemporaryDirectory() as folder:
        bytecode = str(Path(folder, "bytecode"))
        cached = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        _, *imports = (_printed_by(_IMPORT, **cached) for _ in range(1 + _IMPORTS))
        yield Reading("import", "tilewright, and NumPy with it", median(imports), 0.3, "seconds")

        cases = (_OPENER, *(_ON_CPU if rig.target.device == CPU else _ON_GPU))
        problems = [(case.m, case.n, case.k, case.element.long_name) for case in cases]

        def first_calls(cache: str) -> Any:
            kernels, drivers = (str(Path(folder, cache, each)) for each in ("kernels", "driver"))
            order = bytecode, torch_name(rig.target.device), rig.target_option, problems
            return _printed_by(_FIRST_CALLS, order, TILEWRIGHT_CACHE_DIR=kernels, CUDA_CACHE_PATH=drivers)

        first_calls("unused")  # for the bytecode of what they import
        for cost, budget in (("first call of a new problem", 1.0), ("first call, from the disk cache", 0.05)):
            for case, seconds in zip(cases, first_calls("cache"), strict=True):
                limit, note = (None, "the process's first, which also starts LLVM") if case is _OPENER else (budget, "")
                yield Reading(cost, str(case), seconds, limit, "seconds", note)

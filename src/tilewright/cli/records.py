"""Results as JSON."""

import json
import platform
from collections.abc import Iterable
from dataclasses import asdict, replace
from math import comb
from typing import Any

import llvmlite
from llvmlite import binding

import tilewright
from tilewright.bench.case import Case
from tilewright.bench.logs.call import LoggedCall
from tilewright.bench.results import Result
from tilewright.bench.rig import Rig
from tilewright.bench.sensors import Conditions
from tilewright.bench.timing import BLOCK_SECONDS
from tilewright.bench.workload import plan_for
from tilewright.cli.saved import FORMAT
from tilewright.kernels import roofline
from tilewright.planning.options import Options
from tilewright.planning.tuning import path_for
from tilewright.products.matmul import get_num_threads
from tilewright.targets.chips import Cpu

_VERDICTS = {"ok": "passed", "skipped": "skipped", "wrong": "failed", "failed": "failed"}


def document(command: str, **content: Any) -> dict[str, Any]:
    return {"format": FORMAT, "command": command, **content}


def text(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def emit(command: str, **content: Any) -> None:
    print(text(document(command, **content)))


def versions() -> dict[str, str]:
    return {
        "Tilewright": tilewright.__version__,
        "Python": platform.python_version(),
        "llvmlite": llvmlite.__version__,
        "LLVM": ".".join(map(str, binding.llvm_version_info)),
    }


def machine(rig: Rig) -> dict[str, str]:
    return {"target": rig.target.name, **rig.describe(), **versions()}


def result(row: Result, call: LoggedCall | None = None) -> dict[str, Any]:
    """A logged problem is given as it was logged, and not as the row-major case that repeats it."""
    case = row.case
    words = (call, call.extras) if call else (case, case.op * (case.op != "matmul") + " hot" * case.hot)
    return {
        "problem": " ".join(map(str, words)).strip(),
        **(call.record() if call else asdict(case)),
        "status": row.status,
        "note": row.note,
        "instance": row.kernel and row.kernel.name,
        "split_k": row.kernel and row.kernel.split_k,
        "tuned": row.is_tuned,
        "model_seconds": row.kernel and row.kernel.seconds - row.kernel.penalty,
        "seconds": row.seconds,
        "tflops": row.seconds and case.flops / row.seconds / 1e12,
        "gigabytes_per_second": row.seconds and case.traffic / row.seconds / 1e9,
        "peer": row.peer,
        "peer_seconds": dict(row.peer_seconds),
        "speed_up": row.race and row.race.speed_up,
        **_conditions("", row.race.conditions if row.race else None),
        **_conditions("peer_", row.race.rival_conditions if row.race else None),
    }


def _conditions(prefix: str, seen: Conditions | None) -> dict[str, float | None]:
    return {prefix + name: getattr(seen, name, None) for name in Conditions._fields}


def roofs(row: Result, rig: Rig, options: Options) -> dict[str, float | None]:
    """The rates that the model takes the device to have, for this row's types and math mode."""
    problem = plan_for(row.case, rig, options).problem if row.seconds else None
    if problem is None or not problem.flops:
        return dict.fromkeys(("peak_tflops", "peak_gigabytes_per_second"))
    arithmetic, memory = roofline(problem, rig.target.chip)
    cores = get_num_threads() if isinstance(rig.target.chip, Cpu) else 1
    return {
        "peak_tflops": cores * problem.flops / arithmetic / 1e12,
        "peak_gigabytes_per_second": cores * problem.bytes_moved / memory / 1e9,
    }


def caveats(results: Iterable[tuple[object, Result]], rig: Rig) -> list[str]:
    """What a reader must know before quoting the speed-ups. Each result comes after its problem's name."""
    timed = [(name, each) for name, each in results if each.race]
    notes = [f"On {name}, {each.note}." for name, each in timed if each.note]
    if any(each.case.terms.activation and "torch.compile" not in each.peer_seconds for _, each in timed):
        notes.append("For products with an activation, torch.compile is not among the peers.")
    if any(each.is_tuned for _, each in timed):
        notes.append(f"* The instance comes from the tuning file {path_for(rig.target)}")
    if seen := [each.race.conditions for _, each in timed if each.race and each.race.conditions]:
        clock, power = (f"{min(each):,.0f} to {max(each):,.0f}" for each in zip(*seen, strict=True))
        notes.append(f"Under Tilewright's kernels the GPU ran at {clock} MHz and drew {power} W.")
    if rig.block_seconds and rig.block_seconds < BLOCK_SECONDS:
        notes.append(
            f"Blocks of timing took {rig.block_seconds * 1e3:g} ms, which a power limit may not catch up with."
        )
    if caveat := rig.caveat():
        notes.append(caveat)
    return notes


def rated(row: Result, rig: Rig, options: Options) -> dict[str, Any]:
    """With the device's roofs. An interaction has rocWMMA's figures, and a roofline of the products that it needs."""
    if not (case := row.case).is_interaction:
        return result(row) | roofs(row, rig, options)
    product = Case(case.m, case.n, case.k, dtype=case.dtype, layout=case.layout)
    peaks, share = roofs(replace(row, case=product), rig, Options()), None
    tflops, gigabytes = peaks.values()
    if row.seconds and tflops and gigabytes:
        needed_flops = 2 * case.batch * comb(case.m, 2) * case.k * (2 if case.op == "backward" else 1)
        share = max(needed_flops / tflops / 1e12, case.traffic / gigabytes / 1e9) / row.seconds
    figures = {"max_relative_error": row.error, "gflop": case.flops / 1e9, "roofline_share": share}
    return result(row) | peaks | figures | {"verdict": _VERDICTS[row.status]}

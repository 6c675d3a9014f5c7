"""`tilewright bench --op interaction`, and the record of an interaction's row in any run."""

from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import as_dtype
from tilewright.bench import suites
from tilewright.bench.case import Case
from tilewright.bench.devices import open_rig
from tilewright.bench.interaction import InteractionCase, measure, plan_for
from tilewright.bench.results import Result
from tilewright.bench.rig import Rig
from tilewright.cli import records
from tilewright.cli.saved import INTERACTION
from tilewright.cli.terminal import reading_the_call, work_through
from tilewright.planning.options import Options
from tilewright.products.interaction import TYPES

_BATCH = 64  # as in rocWMMA's tests
_VERDICTS = {"ok": "passed", "skipped": "skipped", "wrong": "failed", "failed": "failed"}


class _Job(NamedTuple):
    case: Case
    instance: str | None

    def __str__(self) -> str:
        return f"{self.case.shape} {self.case.dtype} {self.case.op} {self.instance or ''}".strip()


def both_directions(m: int | None, k: int | None, batch: int | None, dtype: str | None) -> list[Case]:
    """The problems that the flags describe; none if none of them was given."""
    if all(flag is None for flag in (m, k, batch, dtype)):
        return []
    if m is None or k is None:
        raise ValueError("an interaction needs both -m, its features, and -k, their dim")
    element = as_dtype(dtype or "f32", "--dtype", TYPES).name
    return [Case(m, m, k, batch or _BATCH, element, "NT", op=op) for op in ("forward", "backward")]


def run(
    cases: list[Case],
    suite: str | None,
    seed: int | None,
    instance: str | None,
    all_instances: bool,
    target: str | None,
    rounds: int,
) -> dict[str, Any]:
    with reading_the_call():
        if (cases and (suite or seed is not None)) or (instance and all_instances):
            raise ValueError("give either -m and -k or --suite, and either --instance or --all-instances")
        rig = open_rig(target)
        cases = cases or suites.load(suite or "full", rig.target.device, ["interaction"], seed)
        names = [each.name for each in plan_for(cases[0], rig, instance).candidates]
    jobs = [_Job(case, name) for case in cases for name in (sorted(names) if all_instances else [instance])]
    results = work_through(jobs, lambda job: measure(job.case, rig, Options(instance=job.instance), rounds))
    rows = [record(each, rig) for each in results]
    return records.beside_peers(INTERACTION, rig, Options(instance=instance), results, rows, len(jobs))


def record(result: Result, rig: Rig) -> dict[str, Any]:
    """With rocWMMA's figures. The roofline counts only the products that are needed."""
    case, share = result.case, None
    assert isinstance(case, InteractionCase)
    product = Case(case.m, case.n, case.k, dtype=case.dtype, layout=case.layout)
    roofs = records.roofs(replace(result, case=product), rig, Options())
    tflops, gigabytes = roofs["peak_tflops"], roofs["peak_gigabytes_per_second"]
    if result.seconds and tflops and gigabytes:
        share = max(case.needed_flops / tflops / 1e12, case.traffic / gigabytes / 1e9) / result.seconds
    return {
        **records.result(result),
        **roofs,
        "max_relative_error": result.error,
        "gflop": case.flops / 1e9,
        "roofline_share": share,
        "verdict": _VERDICTS[result.status],
    }

"""`tilewright bench --suite models`."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any, NoReturn

from tilewright.arrays.view import CPU
from tilewright.bench.rig import Rig
from tilewright.cli import records, tables
from tilewright.cli.terminal import WRONG_CALL, fail, finish, work_through


def run(rig: Rig, groups: Sequence[str], rounds: int, json: bool) -> NoReturn:
    """A target that is missed is a finding. A wrong result or a failure is a fault, and spares the other rows."""
    if not (find_spec("torch") and find_spec("transformers")):
        fail("--suite models needs torch and transformers: pip install torch transformers", WRONG_CALL)
    import torch

    from tilewright.bench import models

    is_cpu, wanted = rig.target.device == CPU, [each.lower() for each in groups]
    jobs, device = (models.ON_CPU, "cpu") if is_cpu else (models.ON_GPU, f"cuda:{rig.target.device.number}")
    known = dict.fromkeys(job.model for job in jobs)
    if unknown := [each for each in wanted if each not in known]:
        fail(f"this device's models suite has no group '{unknown[0]}': use one of {', '.join(known)}", WRONG_CALL)

    def measure(job: models.ModelJob) -> dict[str, Any]:
        try:
            timing = models.measure(job, device, rig.wait, rounds)
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed", job)
            timing = models.ModelTiming(note=f"{type(error).__name__}: {error}")
        return asdict(timing) | job._asdict() | {"name": str(job)}

    chosen = [job for job in jobs if not wanted or job.model in wanted]
    rows, machine = work_through(chosen, measure), records.machine(rig)
    if is_cpu:
        machine["threads"] = str(torch.get_num_threads())
    if json:
        records.emit("bench --suite models", machine=machine, results=rows, interrupted=len(rows) < len(chosen))
    else:
        tables.header(machine)
        tables.models(rows)
    finish(faulty=any(row["note"] for row in rows), interrupted=len(rows) < len(chosen))

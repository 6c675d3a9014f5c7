"""`tilewright tune`."""

from dataclasses import replace
from typing import Any

from tilewright.bench import tune as tuner
from tilewright.bench.devices import open_rig
from tilewright.bench.logs.flags import printable
from tilewright.bench.timing import ROUNDS
from tilewright.cli import flags, records, tables
from tilewright.cli.flags import Task
from tilewright.cli.replay import Files, read_workload
from tilewright.cli.saved import Row
from tilewright.cli.terminal import FAULT, fail, finish, reading_the_call, work_through
from tilewright.planning.options import Options
from tilewright.planning.tuning import TuningFileError, path_for, read_entries


def tune(
    files: Files = None,
    op: flags.Op = "matmul",
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batch: flags.Batch = None,
    dtype: flags.Dtype = None,
    layout: flags.Layout = None,
    lda: flags.Lda = None,
    ldb: flags.Ldb = None,
    ldc: flags.Ldc = None,
    math: flags.Math = "default",
    split_k: flags.SplitK = None,
    suite: flags.Suite = None,
    group: flags.Groups = None,
    target: flags.Target = None,
    rounds: flags.Rounds = ROUNDS,
    json: flags.Json = False,
) -> None:
    """Find the fastest instances, and store them for later calls."""
    with reading_the_call():
        case = flags.one_problem(op, dtype, layout, m=m, n=n, k=k, batch=batch, lda=lda, ldb=ldb, ldc=ldc)
        options = Options.checked(math.lower(), split_k, False, None)
        if files and (case or suite or group or options.math != "default"):
            raise ValueError("files name the problems and their math modes: give only --split-k and --target with them")
    log = read_workload(files) if files else None
    with reading_the_call():
        rig = open_rig(target)
        if log:
            calls = dict.fromkeys(call for each in log.heaviest_first() for call in each.call.products)
            jobs = [Task(call.case(), replace(options, math=call.math), call) for call in calls]
        else:
            jobs = [Task(each, options) for each in flags.problems(case, suite, group, rig.target.device)]
    machine, path = records.machine(rig), path_for(rig.target)
    try:
        read_entries(path)
        rows = work_through(jobs, lambda job: _record(tuner.tune(job.case, rig, job.options, rounds), job))
    except TuningFileError as error:
        fail(f"{error}: mend it, or move it away", FAULT)
    except OSError as error:
        fail(f"cannot write {path} ({error}): set TILEWRIGHT_TUNING_DIR to a writable folder", FAULT)
    interrupted = len(rows) < len(jobs)
    # A problem without a winner has a fault of its own, or none.
    tried = [Row.of(each) for row in rows for each in row["trials"] + [row] * (row["instance"] is None)]
    if json:
        records.emit("tune", machine=machine, file=str(path), results=rows, interrupted=interrupted)
    else:
        stored = sum(row["status"] == "ok" for row in rows)
        tables.header(machine)
        tables.tunings((Row.of(row), len(row["trials"]), row["gain"]) for row in rows)
        tables.footer(tried, [f"Stored {stored} of {len(jobs)} in {printable(str(path))}"])
    finish(faulty=any(row.is_fault for row in tried) or bool(log and log.unreadable), interrupted=interrupted)


def _record(found: tuner.Tuning, job: Task) -> dict[str, Any]:
    trials = [records.result(each, job.call) for each in found.trials]
    return records.result(found, job.call) | {"gain": found.gain, "trials": trials}

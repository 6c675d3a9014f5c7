"""`tilewright bench`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option

from tilewright.arrays.view import CPU
from tilewright.bench import suites
from tilewright.bench.ahead import compiling_ahead
from tilewright.bench.case import Case
from tilewright.bench.devices import open_rig
from tilewright.bench.interaction import InteractionWorkload
from tilewright.bench.measure import measure, workload_type
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.sweep import fastest_first, supporting, trial
from tilewright.bench.timing import ROUNDS
from tilewright.bench.workload import plan_for
from tilewright.cli import budgets as budget_table
from tilewright.cli import flags, models, records
from tilewright.cli.flags import Task
from tilewright.cli.saved import ALL_INSTANCES, INTERACTION, Row, grouped
from tilewright.cli.saving import check_destinations, deliver
from tilewright.cli.terminal import FAULT, fail, reading_the_call, work_through
from tilewright.planning.options import Options


def bench(
    op: flags.OpOrInteraction = "matmul",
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
    instance: flags.Instance = None,
    batch_invariant: flags.BatchInvariant = False,
    all_instances: Annotated[
        bool, Option("--all-instances", help="Time every instance that supports the problem, without peers.")
    ] = False,
    budgets: Annotated[
        bool, Option("--budgets", help="Measure host time, import, first calls, compiles and memory instead.")
    ] = False,
    suite: flags.Suite = None,
    group: flags.Groups = None,
    seed: flags.Seed = None,
    hot: Annotated[
        bool, Option("--hot", help="Give one group half of all rows, and one expert half of all tokens.")
    ] = False,
    target: flags.Target = None,
    rounds: flags.Rounds = ROUNDS,
    json: flags.Json = False,
    save: flags.Save = None,
) -> None:
    """Check products, and time them beside cuBLAS, rocBLAS, hipBLASLt, NumPy and torch."""
    has_options = any((layout, lda, ldb, ldc, split_k, batch_invariant, hot, math != "default"))
    of_a_product = has_options or bool(group)
    is_interaction, of_models = op.lower() == "interaction", (suite or "").lower() == "models"
    with reading_the_call():
        check_destinations(save)
        others = m, n, k, batch, dtype, seed is not None, op.lower() != "matmul", instance, all_instances, save
        if of_models and any((*others, has_options, (target or "").lower().startswith("cpu:"))):
            raise ValueError("--suite models takes only --group, --rounds, --json, and a device as --target")
        if budgets and any((*others, suite, of_a_product)):
            raise ValueError("--budgets has its own problems, and takes only --target, --rounds and --json")
        if is_interaction and (of_a_product or n not in (None, m)):
            raise ValueError("an interaction takes -m, -k, --batch and --dtype, and none of a product's options")
        options, rig = Options.checked(math.lower(), split_k, batch_invariant, instance), open_rig(target)
    if budgets:
        budget_table.run(rig, rounds, json)
    if of_models:
        models.run(rig, group or (), rounds, json)
    if is_interaction:
        with reading_the_call():
            cases = flags.both_directions(m, k, batch, dtype)
            if (cases and (suite or seed is not None)) or (instance and all_instances):
                raise ValueError("give either -m and -k or --suite, and either --instance or --all-instances")
            cases = cases or suites.load(suite or "full", rig.target.device, ["interaction"], seed)
            names = sorted(each.name for each in InteractionWorkload.plan(cases[0], rig, options).candidates)
        choices = [Options(instance=name) for name in names] if all_instances else [options]
        tasks = [Task(case, choice) for case in cases for choice in choices]
        deliver(_beside_peers(INTERACTION, tasks, rig, options, rounds), save, json)
    with reading_the_call():
        case = flags.one_problem(op, dtype, layout, m=m, n=n, k=k, batch=batch, lda=lda, ldb=ldb, ldc=ldc)
        if all_instances and (case is None or instance is not None):
            raise ValueError("--all-instances takes one problem (-m, -n, -k), and no --instance")
        cases = flags.problems(case, suite, group, rig.target.device, seed)
        if hot and not (cases := [replace(each, hot=True) for each in cases if each.is_routed]):
            raise ValueError("--hot is for groups and experts: pass --suite llm, or --op grouped")
        if case is not None and (reason := rig.lacks(case.element)):
            raise ValueError(reason)
        if case is not None and not all_instances:
            _ = plan_for(case, rig, options).choice  # in a suite, a refusal only skips its row
    if all_instances:
        deliver(_every_instance(cases[0], rig, options, rounds), save, json)
    deliver(_beside_peers("bench", [Task(case, options) for case in cases], rig, options, rounds), save, json)


def _beside_peers(command: str, tasks: Sequence[Task], rig: Rig, options: Options, rounds: int) -> dict[str, Any]:
    if rig.target.device != CPU:  # where compiling would take longer than timing
        with compiling_ahead((task[:2] for task in tasks), str(rig.target.device)):
            pass
    results = work_through(tasks, lambda task: measure(task.case, rig, task.options, rounds))
    rows = [records.rated(each, rig, options) for each in results]
    return records.document(
        command,
        machine=records.machine(rig),
        options=asdict(options),
        results=rows,
        groups={
            group.name: {
                "rows": sum(row.speed_up is not None for row in group.rows),
                "geometric_mean": group.mean,
                "worst": worst.speed_up,
                "worst_problem": " ".join(worst.words[:3]),
            }
            for group in grouped(map(Row.of, rows))
            if group.name and (worst := group.worst)
        },
        notes=records.caveats(((each.case, each) for each in results), rig),
        interrupted=len(results) < len(tasks),
    )


def _every_instance(case: Case, rig: Rig, options: Options, rounds: int) -> dict[str, Any]:
    kernels = supporting(case, rig, options)
    if not kernels:
        reasons = dict.fromkeys(str(each.reason) for each in plan_for(case, rig, options).candidates)
        fail(f"no instance supports {case}: {'; '.join(reasons)}", FAULT)
    try:
        workload = workload_type(case)(case, rig, options.math)
    except UnmeasuredError as error:
        fail(f"{case} is {error}", FAULT)
    trials = fastest_first(work_through(kernels, lambda kernel: trial(workload, kernel, options, rounds)))
    pick, times = kernels[0], {each.kernel: each.seconds for each in trials if each.seconds}
    share = min(times.values()) / times[pick] if pick in times else None
    return records.document(
        ALL_INSTANCES,
        machine=records.machine(rig),
        options=asdict(options),
        results=[records.rated(each, rig, options) | {"picked": each.kernel == pick} for each in trials],
        model={"instance": pick.name, "split_k": pick.split_k, "share_of_best": share},
        notes=[f"On {case} the model's pick has {share:.2f} of the best speed."] if share else [],
        interrupted=len(trials) < len(kernels),
    )

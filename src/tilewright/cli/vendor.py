"""`tilewright rocblas-bench` and `tilewright hipblaslt-bench`. They read their words as the vendors' tools do."""

from collections.abc import Iterator
from functools import partial
from textwrap import fill

import typer

import tilewright
from tilewright.arrays.view import GPU_KINDS
from tilewright.bench.devices import default_target, open_rig
from tilewright.bench.logs import reading, records
from tilewright.bench.logs.flags import Flags, UnreadableError
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.vendor.jobs import Job
from tilewright.bench.vendor.tools import HipblasltJob, RocblasJob
from tilewright.bench.workload import plan_for
from tilewright.blas.planning import index_of
from tilewright.cli.terminal import FAULT, WRONG_CALL, fail, finish, reading_the_call, remark
from tilewright.planning.options import Options
from tilewright.targets.driver import DriverError

TOOLS: dict[str, type[Job]] = {tool.name: tool for tool in (RocblasJob, HipblasltJob)}
RAW_WORDS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

_VERSION = f"Tilewright version: {tilewright.__version__}"


def stand_in(context: typer.Context) -> None:
    tool, words = TOOLS[str(context.info_name)], context.args
    with reading_the_call():
        flags = tool.syntax.parse(words)
    if "help" in flags or (not words and tool is RocblasJob):
        print(_help(tool))
        return
    if "version" in flags:
        print(_VERSION)
        return
    with reading_the_call():
        for name in ("data", "parallel_devices"):
            if flags.get(name, "0") != "0":
                raise ValueError(f"--{name} is not supported")
        jobs = list(_from_yaml(tool, flags)) if "yaml" in flags else [tool(flags, from_yaml=False)]
        jobs = [job for job in jobs if _passes_filters(job.flags)]
        rig = open_rig(_target(flags))
        chosen = [(job, _options(job, rig)) for job in jobs]
    print(f"{_VERSION}\nDevice {rig.target.name}: {rig.target.title}\n")
    faulty = False
    try:
        for job, options in chosen:
            if fault := _run(job, rig, options):
                remark(f"Error: {job.call}: {fault}")
                faulty = True
    except KeyboardInterrupt:
        finish(faulty=faulty, interrupted=True)
    finish(faulty=faulty, interrupted=False)


def _help(tool: type[Job]) -> str:
    paragraphs = (
        f"Runs a product with Tilewright, with the options, defaults, fills and columns of AMD's {tool.name}. "
        "A wrong result exits with 1. --target is cpu, cpu:avx2, cuda[:N] or hip[:N].",
        "Fills have that tool's patterns, but not its random streams. --solution_index takes the indices of "
        "tw.blas.solutions. Options that only steer AMD's kernels, search or timer have no effect. --yaml takes "
        "records such as '- { M: 64..256..64 }', without includes, anchors or groups. Calls rotate through at most "
        "4,096 copies.",
        *tool.notes,
        f"Options: {' '.join(tool.syntax.offered)}",
    )
    wrapped = map(partial(fill, width=100, break_on_hyphens=False), paragraphs)
    return "\n\n".join((f"Usage: tilewright {tool.name} {tool.example}", *wrapped))


def _target(flags: Flags) -> str:
    name, device = flags.get("target") or default_target(), flags.size("device", 0)
    kind = name if name in GPU_KINDS else "cuda"
    return f"{kind}:{device}" if device and (name == kind or "target" not in flags) else name


def _from_yaml(tool: type[Job], defaults: Flags) -> Iterator[Job]:
    """A record's keys come before the command line's options."""
    path, number, count = defaults["yaml"], 0, 0
    try:
        with reading.opened(path) as file:
            lines = reading.numbered(file, path)
            for number, line in lines:  # noqa: B007
                for flags in records.in_yaml(reading.joined(line, lines).lower(), tool.syntax):
                    if (count := count + 1) > reading.MAX_PROBLEMS:
                        raise UnreadableError(f"there are more than {reading.MAX_PROBLEMS:,} problems")
                    yield tool(Flags(defaults | flags), from_yaml=True)
    except OSError as error:
        fail(f"cannot read {path} ({error.strerror})", WRONG_CALL)
    except UnreadableError as error:
        fail(f"{path}:{number}: {error}", FAULT)
    if not count:
        fail(f"{path} has no GEMM for {tool.name}", FAULT)


def _passes_filters(flags: Flags) -> bool:
    texts = {"function_filter": flags.get("function", "matmul"), "name_filter": flags.get("name", "")}
    return all(flags.get(name, "").lower() in text.lower() for name, text in texts.items())


def _options(job: Job, rig: Rig) -> Options:
    """Refuses what the planner would. AMD's solution_index changes no arithmetic, so it only gets a note."""
    options, index = Options(job.call.math, job.split_k), job.flags.integer("solution_index", 0)
    try:
        plans = [plan_for(case, rig, options) for case in job.cases]
        _ = [plan.choice for plan in plans]
    except UnmeasuredError:
        return options  # `_run` says why
    if index <= 0 or (job.call.function != "matmul" and job.flags.size("algo", 0) != 1):
        return options
    names = set.intersection(*({each.name for each in plan.candidates if each.supported} for plan in plans))
    instance = {index_of(name): name for name in names}.get(index)
    if instance is None:
        typer.echo(f"--solution_index {index} is none of Tilewright's for {job.call}, so the model chooses.", err=True)
    return Options(job.call.math, job.split_k, instance=instance)


def _run(job: Job, rig: Rig, options: Options) -> str | None:
    """Prints what the tool would, and returns what went wrong."""
    for name, value in job.raised:
        print(f"{job.name} INFO: {name} < min_{name}, set {name} = {value}")
    for text in job.remarks:
        typer.echo(text, err=True)
    if 0 in (job.case.m, job.case.n, job.case.batch):
        return None  # a quick return, for which the tools print nothing
    try:
        plan_for(job.case, rig, options)
        outcome = job.run(rig, options)
    except (UnmeasuredError, MemoryError, RuntimeError, DriverError) as error:
        return str(error) or "ran out of memory"
    if job.iters < 1:
        typer.echo(f"{job.call} was checked but not timed, since --iters is {job.iters}.", err=True)
    else:
        print(job.lines(outcome), flush=True)
    return outcome.fault

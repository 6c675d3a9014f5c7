"""`tilewright asm`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from tilewright.arrays.dtypes import RESULT_TYPES, as_dtype
from tilewright.arrays.view import View
from tilewright.bench.devices import default_target
from tilewright.cli import flags
from tilewright.cli.terminal import reading_the_call
from tilewright.graph.activations import ACTIVATIONS
from tilewright.planning.options import Options
from tilewright.runtime.plan import Plan
from tilewright.targets import assembling_target
from tilewright.targets.amd.driver import device_count

_TARGETS = "A chip (sm_90, gfx942, avx512, neon, ...), cpu, cuda, hip or sim:CHIP; by default this machine."


def _present() -> str:
    timed = default_target()
    return "hip" if timed == "cpu" and device_count() else timed


def asm(
    op: flags.Op = "matmul",
    m: flags.M = None,
    n: flags.N = None,
    k: flags.K = None,
    batch: flags.Batch = None,
    dtype: flags.Dtype = None,
    layout: flags.Layout = None,
    math: flags.Math = "default",
    split_k: flags.SplitK = None,
    instance: flags.Instance = None,
    activation: Annotated[str | None, Option(help=f"One of {', '.join(ACTIVATIONS)}.")] = None,
    bias: Annotated[bool, Option("--bias", help="Add a bias to each row.")] = False,
    out_dtype: Annotated[str | None, Option(help="The result's type; by default as in tw.matmul.")] = None,
    target: Annotated[str | None, Option(help=_TARGETS)] = None,
) -> None:
    """Print the assembly of the kernel that would run. Needs no device."""
    with reading_the_call():
        if (case := flags.one_problem(op, dtype, layout, m=m, n=n, k=k, batch=batch)) is None:
            raise ValueError("asm needs a problem: give -m, -n and -k")
        assembler = assembling_target((target or _present()).lower())
        request = replace(
            case.request(assembler.device),
            given_out=None,
            out_dtype=None if out_dtype is None else as_dtype(out_dtype, "--out-dtype", RESULT_TYPES),
            bias=View.contiguous(case.result, (case.n,), assembler.device) if bias else None,
            activation=activation and activation.lower(),
        )
        plan = Plan(request.problem, Options.checked(math.lower(), split_k, False, instance), assembler)
        _ = plan.choice  # which refuses an instance or a split that does not fit
    print(plan.assembly())

"""The flags that commands share, and the problems that they name."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from tilewright.arrays.dtypes import FACTOR_TYPES, as_dtype
from tilewright.arrays.view import Device
from tilewright.bench import suites
from tilewright.bench.case import BLOCK_FP8, GROUPED_GRADIENT, GROUPED_OPS, WEIGHT_OPS, Case
from tilewright.bench.logs.call import LoggedCall
from tilewright.planning.options import MATH_MODES, Options
from tilewright.products.interaction import TYPES

_INTERACTION_BATCH = 64  # as in rocWMMA's tests


def _count(name: str, text: str) -> Any:
    return Option(name, min=1, max=1 << 48, metavar="N", help=text, show_default=False)


_OPS = f"matmul; {' or '.join(GROUPED_OPS)}, of --batch groups; or a quantised weight's: {', '.join(WEIGHT_OPS)}"
Op = Annotated[str, Option("--op", help=f"{_OPS}.")]
OpOrInteraction = Annotated[str, Option("--op", help=f"{_OPS}; or interaction: DLRM's, of -m features of dim -k.")]
M = Annotated[int | None, _count("-m", "Rows of the result.")]
N = Annotated[int | None, _count("-n", "Columns of the result.")]
K = Annotated[int | None, _count("-k", "Length of the sums.")]
Batch = Annotated[int | None, _count("--batch", "Products in a batch; by default 1.")]
Dtype = Annotated[
    str | None, Option("--dtype", help=f"Of the factors: {', '.join(map(str, FACTOR_TYPES))}; by default f32.")
]
Math = Annotated[str, Option("--math", help=f"One of {', '.join(MATH_MODES)}.")]
Layout = Annotated[str | None, Option("--layout", help="NN (the default), NT, TN or TT; NT is a @ w.T.")]
Lda = Annotated[int | None, _count("--lda", "Elements from one stored row of a to the next.")]
Ldb = Annotated[int | None, _count("--ldb", "The same for b.")]
Ldc = Annotated[int | None, _count("--ldc", "The same for the result.")]
SplitK = Annotated[int | None, _count("--split-k", "Slices to cut K into; by default it is chosen.")]
Instance = Annotated[str | None, Option("--instance", help="The kernel to use; by default it is chosen.")]
BatchInvariant = Annotated[bool, Option("--batch-invariant", help="Sum in the batch-invariant order.")]
Suite = Annotated[
    str | None, Option("--suite", help="quick (the default), full, llm, random or sweep; or for bench, models.")
]
Seed = Annotated[int | None, Option("--seed", metavar="N", help="Of the random suite; by default 0.")]
Groups = Annotated[list[str] | None, Option("--group", help="A group of the suite; may be repeated.")]
Target = Annotated[
    str | None, Option("--target", help="cpu, cpu:avx2, cuda[:N] or hip[:N]; by default the GPU, if any.")
]
Rounds = Annotated[int, Option("--rounds", min=1, metavar="N", help="Rounds of timing to take the median of.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, to standard output.")]
Save = Annotated[
    list[Path] | None,
    Option("--save", metavar="FILE", help="Write a .json, .csv, .html or .svg file; may be repeated."),
]


class Task(NamedTuple):
    """A problem to measure, and its `call` if it was logged."""

    case: Case
    options: Options
    call: LoggedCall | None = None

    def __str__(self) -> str:
        direction = self.case.op if self.case.is_interaction or self.case.weight_format or self.case.is_routed else None
        return " ".join(filter(None, (str(self.call or self.case), direction, self.options.instance)))


def one_problem(op: str, dtype: str | None, layout: str | None, **sizes: int | None) -> Case | None:
    """The problem that the flags describe; None if none of them was given."""
    given: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    if (op := op.lower()) not in (known := ("matmul", *GROUPED_OPS, *WEIGHT_OPS)):
        raise ValueError(f"unknown --op '{op}': use one of {', '.join(known)}, or in bench interaction")
    if op != "matmul":
        dtype = dtype or ("e4m3" if op == BLOCK_FP8 else "bf16")
        layout = layout or ("TN" if op == GROUPED_GRADIENT else "NT")
    if not given and dtype is None and layout is None:
        return None
    if not given.keys() >= {"m", "n", "k"}:
        raise ValueError("a problem needs all of -m, -n and -k")
    element = as_dtype("f32" if dtype is None else dtype, "--dtype")
    return Case(dtype=element.name, layout="NN" if layout is None else layout.upper(), op=op, **given)


def problems(
    case: Case | None, suite: str | None, groups: list[str] | None, device: Device, seed: int | None = None
) -> list[Case]:
    if case is None:
        return suites.load(suite or ("full" if groups else "quick"), device, groups or (), seed)
    if suite or groups or seed is not None:
        raise ValueError("give either a problem (-m, -n, -k) or --suite and --group, not both")
    return [case]


def both_directions(m: int | None, k: int | None, batch: int | None, dtype: str | None) -> list[Case]:
    """The problems that the flags describe; none if none of them was given."""
    if all(flag is None for flag in (m, k, batch, dtype)):
        return []
    if m is None or k is None:
        raise ValueError("an interaction needs both -m, its features, and -k, their dim")
    element = as_dtype(dtype or "f32", "--dtype", TYPES).name
    return [Case(m, m, k, batch or _INTERACTION_BATCH, element, "NT", op=op) for op in ("forward", "backward")]

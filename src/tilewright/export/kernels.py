"""The CPU's kernels, compiled ahead of time: for each mix of types and operations, one of each family that gains.

Each takes alpha, beta and the wanted diagonals as it runs, so that it serves gemm, gemmt, syrk and herk alike.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from tilewright.arrays.dtypes import RESULT_TYPES, DType, as_dtype
from tilewright.blas.enums import DataType, member_of
from tilewright.blas.planning import index_of
from tilewright.blas.rules import MIXES
from tilewright.graph.expression import Expression, Gated, Input, Product, Scalar
from tilewright.kernels import instances_for, roofline
from tilewright.kernels.cpu.packed import KC_BYTES
from tilewright.kernels.cpu.unpacked import Unpacked, single_gemm
from tilewright.matrix import Matrix
from tilewright.problem import Gemm, Triangle
from tilewright.targets import cache
from tilewright.targets.host.chips import CPUS
from tilewright.targets.host.target import HostTarget
from tilewright.targets.host.threads import set_thread_limit
from tilewright.targets.launch import Address, Launch, Slot

FEW = 16  # rows or columns, up to which the other operand is read where it lies
_MANY = 8448
_GATED = Gated(Scalar("alpha"), Product()) + Gated(Scalar("beta"), Input("c"))
_SCALED = Scalar("alpha") * Product()
_SMALL = {"small": _SCALED, "small_update": _SCALED + Scalar("beta") * Input("c")}
_C_TYPES = {"q": "int64_t", "Q": "const void *", "d": "double"}


def number_of(dtype: object) -> int:
    """rocBLAS's for a type."""
    return int(member_of(DataType, dtype))


class Variant(NamedTuple):
    """What the library's kernels are specialised on."""

    factors: str
    results: str
    trans_a: str
    trans_b: str

    @property
    def name(self) -> str:
        return f"{self.factors}_{self.results}_{self.trans_a}{self.trans_b}"

    @property
    def numbers(self) -> tuple[int, int]:
        """Of its types, in rocBLAS."""
        return number_of(self.factors), number_of(self.results)

    def under(self, trans_a: str, trans_b: str) -> "Variant":
        """Real numbers need no conjugating."""
        a, b = (x if as_dtype(self.factors, "a").is_complex else x.replace("C", "T") for x in (trans_a, trans_b))
        return self._replace(trans_a=a, trans_b=b)

    def problem(self, m: int, n: int, k: int, epilogue: Expression = _GATED) -> Gemm:
        def stored(slot: str, dtype: DType, rows: int, columns: int, operation: str = "N") -> Matrix:
            if operation == "N":
                return Matrix(slot, dtype, (1, rows, columns), (0, 1, rows), dtype.size)
            return stored(slot, dtype.conjugate if operation == "C" else dtype, columns, rows).transposed

        factors, results = as_dtype(self.factors, "a"), as_dtype(self.results, "c", RESULT_TYPES)
        a, b = stored("a", factors, m, k, self.trans_a), stored("b", factors, k, n, self.trans_b)
        return Gemm.reading(a, b, stored("d", results, m, n), epilogue, (stored("c", results, m, n),)).normalised()


def variants() -> list[Variant]:
    pairs = dict.fromkeys(mix[:2] for mix in MIXES)
    return [
        Variant(factors.name, results.name, *operations)
        for factors, results in pairs
        for operations in product("NTC" if factors.is_complex else "NT", repeat=2)
    ]


class CompiledKernel(NamedTuple):
    """A kernel, and what `cpu.c` needs to launch it. Its sides are along the m and n of the BLAS."""

    symbol: str
    code: bytes
    solution_index: int
    arguments: list[tuple[str, str]]  # the C type of each, and its value for a `work`
    grain: tuple[int, int]  # a tile is whole register tiles
    tile: tuple[int, int]  # and has at most this area, and these sides unless `stretches`
    stretches: int  # the side that grows as the other one shrinks
    can_split: bool


class Kernels(NamedTuple):
    variant: Variant
    by_role: dict[str, CompiledKernel]
    small: dict[
        str, CompiledKernel
    ]  # without and with C, for whole products of real numbers that are too brief to branch in
    element_bytes: tuple[int, int, int]  # of factors, results and sums
    flop_seconds: float
    most_unpacked_k: int


def compile_variant(variant: Variant, chip_name: str) -> Kernels:
    """For a process of its own. The planner picks each register tile, and the macro-tile for one thread."""
    set_thread_limit(1)
    target, large = HostTarget(CPUS[chip_name]), variant.problem(_MANY, _MANY, _MANY)
    roles = {
        "packed": (large, ("packed",)),
        "few_rows": (variant.problem(FEW, _MANY, _MANY), ("streamed", "dots")),
        "few_columns": (variant.problem(_MANY, FEW, _MANY), ("streamed", "dots")),
        "unpacked": (variant.problem(_MANY, _MANY, FEW), ("unpacked",)),
    }
    if is_wide_real := variant.factors in ("f32", "f64"):  # what LAPACK's updates and small products mostly are
        roles["shallow"] = variant.problem(_MANY, _MANY, FEW), ("packed",)
    by_role = {}
    for role, (problem, families) in roles.items():
        chip, named = target.chip, (each for each in instances_for(target.chip) if each.name.startswith(families))
        if usable := [each for each in named if not each.refusal(problem, chip)]:
            best = min(usable, key=lambda each: each.seconds(problem, chip, 1))
            (launch,) = best.schedule(replace(problem, triangle=Triangle(is_upper=False)), chip, 1).launches
            by_role[role] = _compiled(f"{role}_{variant.name}", launch, target, index_of(best.name))
    small = {}
    for role, epilogue in _SMALL.items() if is_wide_real else ():
        problem = variant.problem(FEW, FEW, FEW, epilogue)
        (launch,) = Unpacked().schedule(problem, target.chip, 1).launches
        launch = replace(launch, kernel=replace(launch.kernel, body=single_gemm))
        small[role] = _compiled(f"{role}_{variant.name}", launch, target, 0)
    flop_seconds = roofline(large, target.chip)[0] / (2 * _MANY**3)
    sizes = large.a.dtype.size, large.out.dtype.size, large.form.accumulator.size
    return Kernels(variant, by_role, small, sizes, flop_seconds, KC_BYTES // sizes[2])


def _compiled(symbol: str, launch: Launch, target: HostTarget, index: int) -> CompiledKernel:
    def build() -> cache.Binary:
        program = launch.kernel.generate(target.machine)
        program.function.name = symbol
        return cache.Binary(target.code(program), program.parameters)

    binary, given = cache.cached(f"{symbol} {target.chip} {target.backend} {launch.kernel!r}", build), launch.arguments
    is_turned = isinstance(a := given["a"], Address) and a.slot == "b"  # it computes Dᵀ = Bᵀ Aᵀ
    arguments = [(_C_TYPES[code], _value(name, launch, is_turned)) for name, code, _ in binary.parameters]
    mr, nr, mc, nc = (size for name in ("mr", "nr", "mc", "nc") if isinstance(size := given[name], int))
    grain, tile = ((nr, mr), (nc, mc)) if is_turned else ((mr, nr), (mc, nc))
    return CompiledKernel(symbol, binary.code, index, arguments, grain, tile, int(not is_turned), "splits" in given)


def _value(name: str, launch: Launch, is_turned: bool) -> str:
    """An argument of a launch, for any other product of its variant."""
    given, (first, second) = launch.arguments[name], ("n", "m") if is_turned else ("m", "n")
    lowest, highest = ("-p->highest", "-p->lowest") if is_turned else ("p->lowest", "p->highest")
    by_name = {"m": f"p->{first}", "n": f"p->{second}", "k": "p->k", "lowest": lowest, "highest": highest}
    by_name |= {"mc": f"work->tile[{int(is_turned)}]", "nc": f"work->tile[{int(not is_turned)}]"}
    by_name |= {each: f"work->{each}" for each in ("pitch", "splits", "partials", "counters")}
    if name in by_name or name == "real_diagonal":
        return by_name.get(name, f"p->{name}")
    if isinstance(given, Address):
        return f"p->{given.slot}"
    if isinstance(given, Slot):
        return f"p->{given.name}[{int(given.part == 'imag')}]"
    matrix, _, axis = name.rpartition(".")
    if axis in ("row", "column") and given != 1 and isinstance(address := launch.arguments[matrix], Address):
        return f"p->ld{address.slot}"
    return str(given)

"""What the families that work in macro-tiles share on the host."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from tilewright.integers import ceil_div
from tilewright.kernels.cpu.arithmetic import Arithmetic
from tilewright.kernels.cpu.epilogue import buffer_pitch, widest_buffer
from tilewright.kernels.cpu.scheduler import SLICE_GRAIN, Blocking
from tilewright.kernels.groups import most_tiles
from tilewright.kernels.instance import Instance
from tilewright.kernels.operands import gemm_arguments
from tilewright.kernels.splitting import with_partials
from tilewright.problem import Form, Gemm, M, N
from tilewright.targets.chips import Cpu
from tilewright.targets.host.pool import threads_for
from tilewright.targets.launch import KernelSpec, Launch, Schedule

CLOCK = 3e9  # the model counts cycles; only their ratios matter
BYTES_A_CYCLE = 7  # that one core draws from beyond its own caches
SKINNY_ROWS = 96
_TABLE_STEPS = 1 << 15  # that all workgroups together may take through a table of groups, at about 5 ns each
_WORKGROUPS_A_THREAD = 8  # but there are never fewer, so that threads finish together


@dataclass(frozen=True)
class Blocked(Instance[Cpu]):
    """Its microkernel holds mr rows of so many vectors of sums."""

    mr: int
    vectors: int

    takes_domains = True

    def split_choices(self, problem: Gemm, chip: Cpu) -> tuple[int]:
        """Slices for results too small to share out. They may not follow the threads, since the bits follow them."""
        tiles = problem.batch * ceil_div(problem.m, 96) * ceil_div(problem.n, 128)
        worth = min(problem.k // 2048, problem.bytes_moved >> 19, 64 // tiles)
        return (1 << max(worth.bit_length() - 1, 0) if tiles < 8 else 1,)


class Skinny(Blocked):
    """For one short side. It reads the long operand once, where it lies."""

    @abstractmethod
    def arithmetic(self, form: Form, chip: Cpu) -> Arithmetic: ...

    @abstractmethod
    def layout_refusal(self, problem: Gemm) -> str | None: ...

    def oriented(self, problem: Gemm) -> Gemm:
        """With the short side as m, so that b is the long operand."""
        return problem if problem.evened.m <= problem.evened.n else problem.transposed

    def refusal(self, problem: Gemm, chip: Cpu) -> str | None:
        if min(problem.evened.m, problem.evened.n) > SKINNY_ROWS:
            return f"it needs M or N to be at most {SKINNY_ROWS}"
        if self.oriented(problem).a.dual:
            return "it needs the factor that two products share to be the short one"
        too_large = self.arithmetic(problem.form, chip).register_refusal(self.mr, self.vectors)
        return too_large or self.layout_refusal(self.oriented(problem))


def schedule_tiles(
    kernel: KernelSpec, problem: Gemm, blocking: Blocking, splits: int, seconds: float, **own: int
) -> Schedule:
    """For a kernel that is made of `MacroTile.each` and a `BufferedEpilogue`, and takes its `own` arguments."""
    form, splits = problem.form, max(min(splits, ceil_div(problem.k, SLICE_GRAIN)), 1)
    threads = threads_for(seconds)
    like = problem.evened
    m, n = problem.m, problem.n
    shares = threads if problem.is_dense or threads == 1 else 4 * threads  # uneven tiles take several to even out
    if problem.groups:  # a tile reads its group's matrix anew, so it is as long as the threads' balance allows
        if problem.groups.axis == M:
            m = min(max(2 * like.m, m // (2 * shares)), m)
        elif problem.groups.axis == N:
            n = min(2 * like.n, n)
    mc, nc = blocking.best(m, n, like.batch * splits, shares, partial(widest_buffer, form))
    tiles = most_tiles(problem, (mc, nc)) if problem.groups else problem.batch * ceil_div(m, mc) * ceil_div(n, nc)
    pitch = buffer_pitch(form, nc)
    arguments = {**gemm_arguments(problem), "mc": mc, "nc": nc, "pitch": pitch, "splits": splits, **own}
    arguments |= {"mr": blocking.mr, "nr": blocking.nr}  # for the C library, which cuts other sizes by them
    workgroups = tiles * splits
    if problem.groups:
        arguments["turns"] = workgroups
        workgroups = min(workgroups, max(_TABLE_STEPS // problem.batch, _WORKGROUPS_A_THREAD * threads))
    launch = Launch(kernel, workgroups, arguments, seconds=seconds)
    return with_partials(launch, form.accumulator, tiles * splits * mc * pitch * (splits > 1), tiles)

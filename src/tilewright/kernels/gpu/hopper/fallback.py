"""What does a split product over when a value turns out not to be the sum of its pieces.

Only the device finds that out, so this kernel is always launched, and leaves at once unless a flag is set.
"""

from collections.abc import Callable
from dataclasses import replace

from tilewright.arrays.dtypes import i32
from tilewright.builder import Builder
from tilewright.kernels.gpu.tiled import Tiled
from tilewright.problem import Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Address, KernelSpec, Launch, Schedule

FLAG_BYTES = 8  # the flag, and a count of the workgroups that have seen it

# Hopper multiplies f64 as fast as it does plain f32, and with such sums no depth needs slices to be accurate.
_INSTANCE = Tiled(64, 32, 64, (4, 2, 1), widened=True)  # of many waves, so that it is short to compile


def schedule(problem: Gemm, chip: Gpu) -> Schedule:
    """One kernel serves every alignment, since it seldom has anything to do."""
    a, b = (replace(each, alignment=each.dtype.size) for each in (problem.a, problem.b))
    problem = replace(problem, a=a, b=b)
    splits = min(_INSTANCE.split_choices(problem, chip), key=lambda each: _INSTANCE.seconds(problem, chip, each))
    return _INSTANCE.schedule(problem, chip, splits)


def after(usual: Launch, spare: Launch, missed: Address, *, in_place: bool) -> tuple[Launch, ...]:
    """The two launches. In place, the usual one must not store anything unless its results will stand."""

    def told(launch: Launch, body: Callable[..., None] | None) -> Launch:
        kernel = KernelSpec(body, (launch.kernel,), launch.kernel.threads) if body else launch.kernel
        return replace(launch, kernel=kernel, arguments={**launch.arguments, "missed": missed})

    return told(usual, split_gemm if in_place else None), told(spare, fallback_gemm)


def split_gemm(k: Builder, product: KernelSpec) -> None:
    k.machine.await_earlier_kernels(k)
    with k.when(k.pointer("missed", i32).load() == 0):
        product.body(k, *product.facts)


def fallback_gemm(k: Builder, product: KernelSpec) -> None:
    """The last workgroup to finish clears the flag for the next product."""
    flag = k.pointer("missed", i32, writable=True)
    k.machine.await_earlier_kernels(k)
    with k.when(flag.load() != 0):
        product.body(k, *product.facts)
        with k.when(k.thread == 0):
            flag.store(k.constant(0, i32, 2), where=(flag + 1).atomic_add(1) == k.groups - 1)

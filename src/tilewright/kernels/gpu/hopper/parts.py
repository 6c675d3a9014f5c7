"""Which loaders and which mainloop carry out a policy."""

from collections.abc import Sequence

from tilewright.builder.fragments import Place
from tilewright.kernels.gpu.hopper.decoding import CodesLoader, DecodingMainloop
from tilewright.kernels.gpu.hopper.gathering import GatherLoader
from tilewright.kernels.gpu.hopper.loaders import DualLoader, TmaLoader
from tilewright.kernels.gpu.hopper.mainloops import (
    F64Mainloop,
    Mainloop,
    PlainMainloop,
    PromotedMainloop,
    SplitF32Mainloop,
)
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy
from tilewright.matrix import Access
from tilewright.problem import Form


def loaders_for(
    form: Form, policy: MainloopPolicy, outers: Place, sharers: Place = (1, 1), left: int = 0
) -> tuple[TmaLoader, TmaLoader]:
    """Those of a and b, in the order of wgmma's operands, of which number `left` is the first."""

    def loader(i: int, access: Access) -> TmaLoader:
        shared = "ab"[i], i, outers[i], policy.is_k_major(access), policy, policy.staging(i, i == left), sharers[i]
        if codes := policy.codes[i]:
            return CodesLoader(*shared, codes=codes, matrices=1 + access.is_dual)
        if i == 0 and form.groups and form.groups.gathered:
            return GatherLoader(*shared)
        return (DualLoader if access.is_dual else TmaLoader)(*shared)

    a, b = loader(0, form.a), loader(1, form.b.transposed)
    return (b, a) if left else (a, b)


def mainloop_for(policy: MainloopPolicy, rows: int, columns: int, widths: Sequence[int] = ()) -> Mainloop:
    if policy.decodes:
        return DecodingMainloop(policy, rows, columns)
    if not policy.on_wgmma:
        return F64Mainloop(policy, rows, columns)
    if policy.promotes:
        return (SplitF32Mainloop if policy.splits_late else PromotedMainloop)(policy, rows, columns)
    return PlainMainloop(policy, rows, columns, widths)

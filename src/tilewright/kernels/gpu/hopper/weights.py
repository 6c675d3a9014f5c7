"""Hopper's instances for quantised weights: its two families, with the weights as the operand that is decoded."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.builder.hopper import WGMMA_M
from tilewright.kernels.gpu import cost
from tilewright.kernels.gpu.chunks import weights_as_b
from tilewright.kernels.gpu.hopper.family import HopperInstance
from tilewright.kernels.gpu.hopper.maps import can_map
from tilewright.kernels.gpu.hopper.parts import loaders_for
from tilewright.kernels.gpu.hopper.persistent import Persistent
from tilewright.kernels.gpu.hopper.pipeline import stages_in
from tilewright.kernels.gpu.hopper.policy import MainloopPolicy, policy_of
from tilewright.kernels.gpu.hopper.sliced import Sliced
from tilewright.problem import Form, Gemm
from tilewright.targets.chips import Gpu
from tilewright.targets.launch import Schedule

_STAGE_BYTES = 52 << 10  # of an SM's, so that it has four or more


@lru_cache(256)
def _deepened(form: Form, tokens: int, weights: int, room: int) -> MainloopPolicy:
    """A step has a cost of its own, so it takes up to a whole line of codes, as far as a stage has room."""
    policy = policy_of(form)
    left = int(policy.codes[0] is None)
    codes, outers = policy.codes[left], (tokens, weights) if left else (weights, tokens)
    deeper = (replace(policy, slabs=slabs) for slabs in (4, 2) if codes and slabs <= 2 * codes.block[1])
    return next((each for each in deeper if stages_in(room, loaders_for(form, each, outers, left=left))), policy)


class _Decoding(HopperInstance):
    decodes = True

    @property
    @abstractmethod
    def stage_shape(self) -> tuple[int, int, int]:
        """Its rows of activations and of weights, and the most bytes that it should take."""

    def policy(self, form: Form) -> MainloopPolicy:
        return _deepened(form, *self.stage_shape)

    def has_compile_penalty(self, problem: Gemm) -> bool:
        return False

    def refusal(self, problem: Gemm, chip: Gpu) -> str | None:
        problem = weights_as_b(problem)
        if reason := super().refusal(problem, chip):
            return reason
        if problem.b.access.is_encoded and not all(map(can_map, problem.b.both)):
            return "TMA cannot reach these codes: prepack them"
        if problem.b.scale and problem.b.zero and problem.k % problem.form.b.qparams[0].field_block[0]:
            return "past K, the last block's zero point would not be cancelled"
        return None

    def split_choices(self, problem: Gemm, chip: Gpu) -> list[int]:
        return list(super().split_choices(weights_as_b(problem), chip))

    def seconds(self, problem: Gemm, chip: Gpu, splits: int) -> float:
        return super().seconds(weights_as_b(problem), chip, splits)

    def schedule(self, problem: Gemm, chip: Gpu, splits: int) -> Schedule:
        return super().schedule(weights_as_b(problem), chip, splits)


@dataclass(frozen=True)
class DecodingSliced(_Decoding, Sliced):
    """For `m` rows of activations. Decoding is what takes the time, so an SM needs eight or more warps at it."""

    rates = cost.DECODING

    @property
    def name(self) -> str:
        return f"hopper_decoding_sliced_{self.m}x{self.n}"

    @property
    def resident(self) -> int:
        return {(16, 64): 3, (32, 64): 2, (48, 64): 3}.get((self.m, self.n), 1)

    @property
    def loads(self) -> int:
        return 8 if self.n > 128 else super().loads

    @property
    def stage_shape(self) -> tuple[int, int, int]:
        return self.m, self.n, _STAGE_BYTES * 4 // 3 // self.resident


@dataclass(frozen=True)
class DecodingPersistent(_Decoding, Persistent):
    """For `m` rows of weights, since it computes the transpose."""

    swapped: bool = True

    @property
    def name(self) -> str:
        return f"hopper_decoding_{self.m}x{self.n}" + "_pair" * bool(self.pair)

    @property
    def consumers(self) -> int:
        """With few rows of activations decoding takes the time, and needs as many warps as there can be."""
        return self.m // WGMMA_M

    @property
    def stage_shape(self) -> tuple[int, int, int]:
        return self.n, self.m, _STAGE_BYTES


INSTANCES = (
    *(DecodingSliced(m, 64) for m in (16, 32, 48)),
    *(DecodingSliced(m, 128) for m in (16, 32, 48, 64, 96, 128)),
    *(DecodingSliced(m, n) for m, n in ((16, 192), (32, 192), (64, 192), (16, 256))),
    *(DecodingPersistent(m, n) for m, n in ((128, 256), (128, 192), (128, 128), (192, 192), (192, 128))),
    DecodingPersistent(128, 256, "m"),
    *(DecodingPersistent(m, n) for m, n in ((256, 16), (192, 16), (256, 32), (192, 48), (192, 96))),
)

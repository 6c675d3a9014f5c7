"""A product by a quantised weight, checked against its decoded values and raced against the same job in 16 bits."""

from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from tilewright.arrays.dtypes import DType, bf16, e2m1, e2m1x2, e4m3, i4, i8, nf4
from tilewright.arrays.view import CPU
from tilewright.bench import memory
from tilewright.bench.case import BLOCK_FP8, FP8_ACTIVATIONS, Storage
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.ours import forced_options
from tilewright.bench.peers import on_tensors
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.workload import Fill, Workload, too_large
from tilewright.formats.format import NF4_LEVELS, Format
from tilewright.planning.options import Options
from tilewright.products.matmul import matmul
from tilewright.products.weights.quantized import Quantized, prepack

_CHECKED_ELEMENTS = 1 << 25  # of the weight or the result, at a time
_TENSOR_SCALE = 0.37
# In units of the last place of a result as large as the norm of its terms. A kernel may round a decoded weight to the
# activations' type three times (a level, a scale and their product), and this is seven deviations of that.
_SLACK = 2.5


class WeightWorkload(Workload):
    """In each set `b` is a prepacked weight's transpose. Peers bring weights of their own, as many and as large."""

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        case, rig, storage = self.case, self.rig, self.case.storage
        count = count or rig.set_count(case.traffic)
        if (needed := memory.HEADROOM * count * (case.traffic + 4 * case.n * case.k)) > (free := rig.free_bytes()):
            raise too_large(case.traffic, needed, free)
        qparams = {name: self._qparam(name, each) for name, each in storage.items() if "." in name}
        self._parts = {name: self._random(storage[name]) for name in ("a", "b")} | qparams
        return [self._operands(is_first=index == 0) for index in range(count)]

    def _random(self, stored: Storage) -> Any:
        is_raw = stored.dtype.kind == "uint"
        flat = self.rig.random(stored.elements, i8 if is_raw else stored.dtype)
        return stored.carve(memory.as_bytes(flat) if is_raw else flat)

    def _qparam(self, name: str, stored: Storage) -> Any:
        """Neighbours differ, which shows a scale or a zero point that meets the wrong block."""
        palette = {"b.zero": np.arange(16), "b.tensor_scale": np.array([_TENSOR_SCALE])}.get(name)
        typed = (np.linspace(1 / 32, 1 / 8, 61) if palette is None else palette).astype(stored.dtype.numpy)
        picks = np.random.default_rng(0).integers(len(typed), size=stored.elements, dtype=np.uint8)
        flat = self.rig.random(stored.elements * stored.dtype.size, i8)
        memory.write(flat, typed[picks])
        return stored.carve(memory.typed(flat, stored.dtype))

    def _operands(self, is_first: bool) -> OperandSet:
        parts = self._parts if is_first else {name: memory.copied(each) for name, each in self._parts.items()}
        format, a, stored = self._format, parts["a"], self.case.storage["out"]
        qparams: dict[str, Any] = {"zero": parts.get("b.zero"), "tensor_scale": parts.get("b.tensor_scale")}
        weight = Quantized(parts["b"], parts["b.scale"], format.block, dtype=format.dtype.name, **qparams)
        if self.case.op == BLOCK_FP8:
            a = Quantized(a, parts["a.scale"], FP8_ACTIVATIONS.block)
        flat = memory.typed(self.rig.random(stored.elements * stored.dtype.size, i8), stored.dtype)
        return OperandSet(a, prepack(weight).T, stored.carve(flat), memory={**parts, "out": flat})

    @property
    def _format(self) -> Format:
        assert self.case.weight_format
        return self.case.weight_format

    def judge(self, x: OperandSet) -> None:
        case, parts, library = self.case, self._parts, memory.library(x.out)
        a = memory.as_f64(parts["a"])
        if case.op == BLOCK_FP8:
            a *= _spread(parts["a.scale"], FP8_ACTIVATIONS, 0, a.shape)
        # The second term is for sums in f32, of which tensor cores drop the last bits.
        ulp, of_sums = 2.0**-case.result.fraction_bits, 2.0**-23 * case.k**0.5
        step, wrong = max(_CHECKED_ELEMENTS // max(case.m, case.k), 1), 0
        for first in range(0, case.n, step):
            weight = self._decoded(first, step).T
            expected, norm = a @ weight, library.sqrt((a * a) @ (weight * weight))
            error = abs(memory.as_f64(x.out[:, first : first + step]) - expected)
            wrong += int((~(error <= ulp * abs(expected) + (_SLACK * ulp + 4 * of_sums) * norm)).sum())
        if wrong:
            raise UnmeasuredError("wrong", f"{wrong:,} elements are further from the f64 result than rounding explains")

    def _decoded(self, first: int, rows: int) -> Any:
        """Some of the weight's rows in f64, from its parts as they were before it was prepacked."""
        parts, format = self._parts, self._format
        codes, library = parts["b"][first : first + rows], memory.library(parts["b"])
        if format.dtype.is_packed:
            nibbles = np.arange(16, dtype=np.uint8)
            tables = {i4: (nibbles ^ 8) - 8.0, nf4: np.array(NF4_LEVELS), e2m1x2: nibbles.view(e2m1.numpy)}
            table = tables.get(format.dtype, nibbles).astype(np.float64)
            pairs = library.asarray(np.stack([np.tile(table, 16), table.repeat(16)], 1), device=codes.device)
            values = pairs[library.asarray(codes, dtype=library.int32)].reshape(len(codes), -1)
        else:
            values = memory.as_f64(codes)
        if "b.zero" in parts:
            values -= _spread(parts["b.zero"], format, first, values.shape)
        values *= _spread(parts["b.scale"], format, first, values.shape)
        return values * float(np.float32(_TENSOR_SCALE)) if "b.tensor_scale" in parts else values

    def offered_peers(self) -> dict[str, Contender]:
        if self.rig.target.device != CPU:
            from tilewright.bench import weight_peers

            if self.case.element is not e4m3:
                return self.rig.vendor_peers(self._plain(weight_peers.mm))
            # Not every AMD chip has blockwise fp8, so there the job in bf16 is a peer too.
            plain = self.rig.target.device.kind == "hip" and self.rig.vendor_peers(
                self._plain(weight_peers.mm), " bf16"
            )
            return {"_scaled_mm": weight_peers.blockwise_fp8, **(plain or {})}
        forced = forced_options(self.rig, Options())
        found = {f"ours {self._plain_type}": self._plain(lambda x: partial(matmul, x.a, x.b, out=x.out, **forced))}
        if self.rig.has_torch:
            from tilewright.bench import weight_peers

            found["torch"] = self._plain(on_tensors(weight_peers.mm))
        return found

    @property
    def _plain_type(self) -> DType:
        return bf16 if self.case.element is e4m3 else self.case.element

    def _plain(self, peer: Contender) -> Contender:
        """The same job with a weight that was never quantised."""

        def contender(x: OperandSet) -> Call:
            a, weight = self._plain_factors
            a, weight = (a, weight) if x is self.sets[0] else (memory.copied(a), memory.copied(weight))
            return peer(OperandSet(a, weight.T, x.out))

        return contender

    @cached_property
    def _plain_factors(self) -> list[Any]:
        case = self.case
        return [self._random(Storage(self._plain_type, (rows,), case.k, case.k)) for rows in (case.m, case.n)]

    def bystanders(self) -> dict[str, Contender]:
        if not self.rig.has_torch or self.case.op == BLOCK_FP8:
            return {}
        from tilewright.bench import weight_peers

        found, on_gpu = dict[str, Contender](), self.rig.target.device != CPU
        if self.case.op in ("int4", "uint4") and (self.case.element is bf16 or not on_gpu):
            found["torch int4"] = weight_peers.int4_mm
        if on_gpu and self.case.op in weight_peers.HUMMING and find_spec("humming"):
            found["Humming"] = partial(weight_peers.humming, self.case.op)
        return found


def _spread(qparam: Any, format: Format, first: int, shape: tuple[int, ...]) -> Any:
    """In f64, over the elements of so many rows from the `first`."""
    library, (rows, columns) = memory.library(qparam), format.scale_block
    down = library.arange(first, first + shape[0], device=qparam.device) // rows
    across = library.arange(shape[1] if qparam.shape[1] > 1 else 1, device=qparam.device) // columns
    return memory.as_f64(qparam)[down][:, across]

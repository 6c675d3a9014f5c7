"""The layer of a mixture of experts, checked against a loop in f64 and raced against torch's way. It imports torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import tilewright.torch
from tilewright.bench import memory
from tilewright.bench.case import EXPERT_SCHEMES, TRAINING
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.results import UnmeasuredError
from tilewright.bench.routing import routed
from tilewright.bench.workload import Fill, Workload, too_large
from tilewright.planning.options import Options
from tilewright.products.quantize import quantize
from tilewright.products.weights.quantized import prepack

_RESULTS = ("the output", "the gradient of x", "that of the routing weights", "that of gate_up", "that of down")
_SLACK = 1.25  # in units of the last place, of a row's norm. Rounding after every step, as torch does, takes up to 0.8.


def sorted_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sort, two grouped products, and combine. Nothing waits for the device, so that a graph can hold it."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    gate, up = torch._grouped_mm(x.index_select(0, order // ids.shape[1]), gate_up.mT, offs=ends).chunk(2, 1)
    rows = torch._grouped_mm(silu(gate) * up, down.mT, offs=ends).index_select(0, places)
    return (rows.unflatten(0, ids.shape) * weights[..., None]).sum(1)


class ExpertsWorkload(Workload):
    """In each set `a` is x, `up` is gate_up and `b` is down. `memory` has the plain values of those two."""

    def allocate(self, count: int | None, fill: Fill) -> list[OperandSet]:
        case, rig, scheme = self.case, self.rig, EXPERT_SCHEMES.get(self.case.op)
        count, held = count or rig.set_count(case.traffic), 3 * case.batch * case.n * case.k * case.element.size
        activations = 8 * case.m * case.top * (case.n + case.k) * case.element.size
        if (needed := (count + 2 * memory.HEADROOM) * held + activations) > (free := rig.free_bytes()):
            raise too_large(held, needed, free)

        def random(*shape: int) -> Any:
            flat = rig.random(torch.Size(shape).numel(), case.element)
            return (flat if isinstance(flat, Tensor) else memory.as_tensor(flat)).view(shape)

        x, self._gradient = random(case.m, case.k), random(case.m, case.k)
        ids, weights = routed(case.m, case.batch, case.top, case.hot)
        self._ids, self._weights = torch.tensor(ids, device=x.device), torch.tensor(weights).to(x)
        shapes = {"up": (2 * case.n, case.k), "b": (case.k, case.n)}
        plain = {name: random(case.batch, *shape).mul_(shape[1] ** -0.5) for name, shape in shapes.items()}

        def operands(is_first: bool) -> OperandSet:
            own = {name: each if is_first else each.clone() for name, each in plain.items()}
            return OperandSet(x if is_first else x.clone(), out=None, **own, memory=own)

        if not scheme:
            return [operands(index == 0) for index in range(count)]
        format = scheme.format(case.element)
        coding = partial(quantize, dtype=scheme.dtype, block=format.block, scale_dtype=format.scale_dtype, search=False)
        coded = {name: coding(each) for name, each in plain.items()}
        plain = {name: each.dequantize(case.dtype) for name, each in coded.items()}
        packed = ({name: prepack(each) for name, each in coded.items()} for _ in range(count))  # a GPU's are copies
        return [replace(operands(index == 0), up=each["up"], b=each["b"]) for index, each in enumerate(packed)]

    def ours(self, options: Options) -> Contender:
        if self.rig.target_option or options != Options(batch_invariant=options.batch_invariant):
            raise UnmeasuredError("skipped", "the experts layer takes no math mode, split, instance or instruction set")
        layer = partial(tilewright.torch.experts, batch_invariant=options.batch_invariant)
        return lambda x: self._call(layer, x.a, x.up, x.b)

    def offered_peers(self) -> dict[str, Contender]:
        return {"torch": lambda x: self._call(sorted_layer, x.a, x.memory["up"], x.memory["b"])}

    def _call(self, layer: Callable[..., Tensor], x: Tensor, gate_up: Any, down: Any) -> Call:
        def step() -> list[Tensor]:
            # Leaves are made anew, since autograd ties each to the stream on which it was first used.
            leaves = [each.detach().requires_grad_() for each in (x, self._weights, gate_up, down)]
            y = layer(leaves[0], *leaves[2:], self._ids, leaves[1])
            return [y.detach(), *torch.autograd.grad(y, leaves, self._gradient)]

        return step if self.case.op == TRAINING else lambda: [layer(x, gate_up, down, self._ids, self._weights)]

    def compute(self, contender: Contender) -> OperandSet:
        return replace(self.sets[0], out=contender(self.sets[0])())

    def judge(self, x: OperandSet) -> None:
        case = self.case
        allowed = _SLACK * 2.0**-case.element.fraction_bits + 2.0**-23 * (case.n + case.k) ** 0.5
        for number, got, expected in self._beside_references(x):
            if not ((got - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all():
                raise UnmeasuredError("wrong", f"{_RESULTS[number]} is further from f64's than rounding explains")

    def _beside_references(self, x: OperandSet) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Rows of the results, and what they should be. A row is a token's, or all of an expert's gradient."""
        trains, results = self.case.op == TRAINING, x.out
        y, of_x, of_weights = (torch.zeros_like(each, dtype=torch.float64) for each in (x.a, x.a, self._weights))
        for expert in range(self.case.batch) if trains else self._ids.unique().tolist():
            tokens, slots = (self._ids == expert).nonzero(as_tuple=True)
            given = x.a[tokens], self._weights[tokens, slots], x.memory["up"][expert], x.memory["b"][expert]
            rows, weights, gate_up, down = leaves = [each.double().requires_grad_(trains) for each in given]
            gate, up = (rows @ gate_up.T).chunk(2, 1)
            part = (silu(gate) * up) @ down.T * weights[:, None]
            y[tokens] += part.detach()
            if trains:
                gradients = torch.autograd.grad(part, leaves, self._gradient[tokens].double())
                of_x[tokens] += gradients[0]
                of_weights[tokens, slots] = gradients[1]
                yield from (
                    (each + 1, results[each + 1][expert].flatten(), gradients[each].flatten()) for each in (2, 3)
                )
        yield 0, results[0], y
        if trains:
            yield from ((1, results[1], of_x), (2, results[2].flatten(), of_weights.flatten()))

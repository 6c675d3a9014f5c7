"""Each cut of a trace as a kernel and its launches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from tilewright.fusion.cutting import Cut
from tilewright.fusion.pairing import factors_of
from tilewright.fusion.trace import NO_BUFFER, Stored, Trace
from tilewright.graph.expression import Also, Expression, Input, Position, Product, Scalar, substitute
from tilewright.kernels.elementwise import Elementwise, Tiles
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.problem import Gemm
from tilewright.runtime.plan import Plan
from tilewright.targets.launch import Address, Argument, Schedule, Slot, TensorMap
from tilewright.targets.target import Target

MAX_ARRAYS = 48  # of one kernel, whose arguments must fit 4 KiB


@dataclass(frozen=True)
class Tiling:
    """How the element-wise kernels of a fused function take the last two axes of their results.

    Args:
        macro: The rows and columns that a workgroup takes.
        thread: The rows and columns that a work-item takes, which must divide `macro`.
        shared: The arguments, by name, that are staged through shared memory. Others go straight to registers.
    """

    macro: tuple[int, int]
    thread: tuple[int, int]
    shared: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, most in (("macro", 1 << 16), ("thread", 64)):
            sides = getattr(self, name)
            if not (isinstance(sides, Sequence) and [isinstance(side, Integral) for side in sides] == [True] * 2):
                raise TypeError(f"{name} must be rows and columns, such as (16, 8), not {sides!r}")
            if not all(0 < side <= most for side in sides):
                raise ValueError(f"the sides of {name} are from 1 to {most}, not {sides!r}")
            vars(self)[name] = tuple(map(int, sides))
        if any(whole % part for whole, part in zip(self.macro, self.thread, strict=True)):
            raise ValueError(f"the thread tile {self.thread} does not divide the macro tile {self.macro}")
        if not isinstance(self.shared, Iterable):
            raise TypeError(f"shared must be the names of arguments, not {self.shared!r}")
        vars(self)["shared"] = (self.shared,) if isinstance(self.shared, str) else tuple(self.shared)


class FusedStep:
    """One kernel. `factors` are the arrays of its products, by slot."""

    _own: Schedule  # on its own slots
    _title: str

    def __init__(self, cut: Cut, trace: Trace, factors: dict[str, Stored]) -> None:
        sums: dict[Expression, Expression] = {
            node: Product(cut.products.index(node.name), node.dtype, trace.scales[node.name])
            for goal in cut.goals
            for node in goal.expression.walk()
            if isinstance(node, Input) and node.name in cut.products
        }
        self._outputs = {f"y{number}": goal.target for number, goal in enumerate(cut.goals)}
        self._values = {slot: substitute(x.expression, sums) for slot, x in zip(self._outputs, cut.goals, strict=True)}
        self._names, nodes = trace.names, [node for value in self._values.values() for node in value.walk()]
        self._inputs = {node.name: trace.arrays[node.name] for node in nodes if isinstance(node, Input | Position)}
        self._tensors = self._outputs | self._inputs
        if len(self._tensors) > MAX_ARRAYS:
            raise ValueError(f"a kernel would take {len(self._tensors)} arrays, and the limit is {MAX_ARRAYS}")
        # What each slot holds: the value of a buffer, and so many bytes more.
        self._places = {slot: (each.buffer, each.offset) for slot, each in (self._tensors | factors).items()}
        self._places |= {node.name: (trace.scalars[node.name], 0) for node in nodes if isinstance(node, Scalar)}

    @property
    def schedule(self) -> Schedule:
        """On the program's slots, which are the numbers of its buffers."""
        moved = ({name: self._moved(each) for name, each in x.arguments.items()} for x in self._own.launches)
        launches = (replace(x, arguments=arguments) for x, arguments in zip(self._own.launches, moved, strict=True))
        return replace(self._own, launches=tuple(launches))

    def _moved(self, argument: Argument) -> Argument:
        match argument:
            case TensorMap(address):
                return replace(argument, address=self._moved(address))  # type: ignore[arg-type]
            case Address(slot, offset) if slot in self._places:
                buffer, shift = self._places[slot]
                # Positions are counted from any address.
                buffer = self._outputs["y0"].buffer if buffer == NO_BUFFER else buffer
                return replace(argument, slot=str(buffer), offset=offset + shift)
            case Slot(name):
                return replace(argument, name=str(self._places[name][0]))
        return argument

    def _storing(self, outputs: Sequence[str]) -> Expression:
        """The first result's value, which stores these results on the way."""
        value = self._values["y0"]
        for slot in outputs:
            value = Also(slot, self._values[slot], value)
        return value

    def explain(self) -> str:
        read = dict.fromkeys(self._names[x.buffer] for x in self._inputs.values() if x.buffer != NO_BUFFER)
        written = (f"{self._names[x.buffer]} ({x.view.dtype}, {x.view.shape})" for x in self._outputs.values())
        return self._title + f"; reads {', '.join(read)}" * bool(read) + f"; stores {', '.join(written)}"


class ElementwiseStep(FusedStep):
    def __init__(self, cut: Cut, trace: Trace, target: Target, tiling: Tiling | None) -> None:
        super().__init__(cut, trace, {})
        shape, tiles = cut.goals[0].target.view.shape, None
        tensors = [Matrix.of(slot, x.view).broadcast(shape) for slot, x in self._tensors.items()]
        if tiling is not None:
            shared = [buffer for buffer, name in enumerate(trace.names) if name in tiling.shared]
            staged = tuple(slot for slot, x in self._inputs.items() if x.buffer in shared)
            tiles = Tiles(tiling.macro, tiling.thread, staged)
        kernel = Elementwise(self._storing(list(self._outputs)), tensors, target.chip, tiles)
        self._own, tiles = Schedule((kernel.launch(),)), kernel.tiles
        macro, thread = ("x".join(map(str, each)) for each in (tiles.macro, tiles.thread))
        notes = (f", {trace.names[self._inputs[slot].buffer]} through shared memory" for slot in tiles.staged)
        self._title = f"element-wise, macro tile {macro}, thread tile {thread}{''.join(notes)}"


class ProductStep(FusedStep):
    """A product, or two that share a factor, with all else as the epilogue."""

    def __init__(self, cut: Cut, trace: Trace, target: Target, options: Options) -> None:
        products = [trace.products[name] for name in cut.products]
        a, b, arrays = factors_of(*products)
        super().__init__(cut, trace, arrays)
        out, *inputs = (products[0].request.like_result(slot, x.view) for slot, x in self._tensors.items())
        problem = Gemm(a, b, out, self._storing(list(self._outputs)[1:]), tuple(inputs))
        plan, names = Plan(problem, options, target), trace.names
        self._own, choice = plan.schedule, plan.choice
        assert choice is not None
        what = " and ".join(f"{names[x.a.data.buffer]} @ {names[x.b.data.buffer]}" for x in products)
        self._title = f"{what} on {choice.name}" + f" in {choice.split_k} slices" * (choice.split_k > 1)

"""The arguments of one call, and what can be called on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tilewright.formats.format import Block
from tilewright.products.weights.quantized import Quantized

_ARRAYS = ("a", "b", "out", "bias", "c", "a_scale", "b_scale", "up")


@dataclass(frozen=True)
class Terms:
    """All that a product is told apart from its arrays."""

    alpha: complex = 1
    beta: complex = 0
    activation: str | None = None
    blocks: tuple[Block | None, Block | None] = (None, None)  # that share a scale, in a factor that has scales
    conjugated: tuple[bool, bool] = (False, False)
    in_place: bool = False  # whether beta scales `out` itself
    pointer_arrays: bool = False

    @property
    def needs_blas(self) -> bool:
        """`matmul` takes no pointer arrays, and NumPy has no lazy conjugate to give it."""
        return self.pointer_arrays or any(self.conjugated)


@dataclass(frozen=True)
class OperandSet:
    a: Any
    b: Any
    out: Any
    bias: Any = None
    c: Any = None  # in place, it only keeps what `out` starts from
    a_scale: Any = None
    b_scale: Any = None
    up: Any = None  # SwiGLU's second weight
    terms: Terms = Terms()
    memory: Mapping[str, Any] = field(default_factory=dict)  # the flat array that each was cut from
    groups: Sequence["OperandSet"] = ()  # the products that a grouped one is made of

    def map(self, convert: Callable[[Any], Any]) -> "OperandSet":
        return replace(self, **{name: convert(each) for name in _ARRAYS if (each := getattr(self, name)) is not None})

    @property
    def addend(self) -> Any:
        """What a call passes for beta to scale."""
        return self.out if self.terms.in_place else self.c

    @property
    def scales(self) -> tuple[Any, Any]:
        return self.a_scale, self.b_scale

    @property
    def is_uniform(self) -> bool:
        """Whether the matrices are of one type, and have no scales."""
        types = {each.dtype for each in (self.a, self.b, self.c, self.out) if each is not None}
        return len(types) == 1 and not any(self.terms.blocks)

    def factors(self) -> tuple[Any, Any]:
        """As `matmul` and `verify` take them. For NumPy a conjugate is a copy."""
        parts = zip((self.a, self.b), self.scales, self.terms.blocks, self.terms.conjugated, strict=True)
        a, b = (
            Quantized(data, scale, block) if block else data.conj() if conjugated else data
            for data, scale, block, conjugated in parts
        )
        return a, b

    def epilogue(self, c: Any) -> dict[str, Any]:
        """Only those of `matmul`'s options that a user would have to pass."""
        terms = self.terms
        options = {"alpha": None if terms.alpha == 1 else terms.alpha, "bias": self.bias}
        options |= {"activation": terms.activation} | ({"beta": terms.beta, "c": c} if terms.beta else {})
        return {name: value for name, value in options.items() if value is not None}


Call: TypeAlias = Callable[[], object]
Contender: TypeAlias = Callable[[OperandSet], Call]  # what it does before it returns the call is not timed

"""Which two products are one dual GEMM, and its factors."""

from dataclasses import replace

from tilewright.fusion.trace import Contraction, Factor, Stored
from tilewright.graph.expression import Product
from tilewright.matrix import Matrix
from tilewright.planning.options import Options
from tilewright.runtime.plan import Plan
from tilewright.targets.target import Target


def are_dual(first: Contraction, second: Contraction, target: Target, options: Options) -> bool:
    """They must share one factor, and their others must lie alike. Only a decoded one may have scales along K."""

    def layout(factor: Factor) -> object:
        views = {slot: replace(x.view, alignment=0, writable=True) for slot, x in factor.by_slot("").items()}
        return views, factor.format, dict(factor.parts).get("order")

    shares_a = first.a == second.a and layout(first.b) == layout(second.b)
    if not (shares_a or (first.b == second.b and layout(first.a) == layout(second.a))):
        return False
    problem = first.request.problem
    if problem.form.accumulator.is_complex or (problem.a if shares_a else problem.b).access.is_encoded:
        return False
    if problem.form.decodes_to[shares_a] is None:
        return not problem.is_encoded
    return _pays(first, second, target, options)


def _pays(first: Contraction, second: Contraction, target: Target, options: Options) -> bool:
    """For decoded weights, not every family takes a pair. A choice that follows M could change a row's bits."""
    if options.batch_invariant:
        return False
    single, (a, b, _) = first.request.problem, factors_of(first, second)
    scales = next((node.scales for node in single.epilogue.walk() if isinstance(node, Product)), ())
    dual = replace(single, a=a, b=b, epilogue=Product(0, None, scales) * Product(1, None, scales))
    sums, plan = single.batch * single.m * single.n * single.form.epilogue_type.size, Plan(single, options, target)
    return Plan(dual, options, target).seconds < 2 * plan.seconds + plan.seconds_to_pass(sums)


def factors_of(product: Contraction, second: Contraction | None = None) -> tuple[Matrix, Matrix, dict[str, Stored]]:
    """a and b, and the arrays behind their slots."""
    a, b, _ = product.request.factors
    if second is None:
        return a, b, product.arrays
    shares_a = second.a == product.a
    duals = (second.b if shares_a else second.a).by_slot("dual")

    def paired(matrix: Matrix) -> Matrix:
        dual = "dual" + matrix.slot[1:]
        return replace(matrix, dual=dual, alignment=min(matrix.alignment, duals[dual].view.alignment)).with_qparams(
            paired
        )

    return (a, paired(b), product.arrays | duals) if shares_a else (paired(a), b, product.arrays | duals)

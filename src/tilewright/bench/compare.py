"""Anyone's product on their own arrays, beside its peers and ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.bench.arena import arena_for
from tilewright.bench.contest import OURS, Contest, PeerCall
from tilewright.bench.standings import Comparison
from tilewright.bench.timing import ROUNDS
from tilewright.formats.array import QuantizedArray
from tilewright.products.matmul import matmul


def compare(
    fn: PeerCall,
    a: Any,
    b: Any,
    *,
    peers: Mapping[str, PeerCall] | None = None,
    accumulate: Any = None,
    rounds: int = ROUNDS,
    graphs: bool = False,
    **options: Any,
) -> Comparison:
    """Check anyone's kernel, and if it is right, time it beside its peers and ours.

    It is checked on the given data, twice; on random data; exactly on small integers; and once more after timing.
    It is always handed copies with the strides and alignment of `a` and `b`, and an `out` full of NaN.

    Args:
        fn: Called as `fn(a, b, out)`. It must write `matmul(a, b, **options)` into `out`.
        a, b: NumPy, torch or CuPy arrays, or `Quantized` ones.
        peers: More functions like `fn`, by name, to be checked and timed in place of cuBLAS, NumPy and torch.
        accumulate: As for `tw.check.verify`.
        rounds: Of timing, to take the median of.
        graphs: Replay CUDA graphs, which leaves out the host's time. Every function must launch on torch's
            current stream, and never wait for the GPU.
        options: Those of `matmul`, to say what `fn` computes. `out` only lends its layout.

    Returns:
        A `Comparison`, which is truthy when `fn` is right. If it is not, nothing has a speed.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a, b and out, not {type(fn).__name__}")
    if peers is not None and not (isinstance(peers, Mapping) and all(map(callable, peers.values()))):
        raise TypeError("peers must map names to functions of a, b and out")
    if OURS in (peers or {}):
        raise ValueError(f"the name '{OURS}' is taken: give that peer another")
    if not isinstance(rounds, int) or rounds < 1:
        raise ValueError(f"rounds is {rounds!r}, but a speed takes at least one round of timing")
    with arena_for(a.data if isinstance(a, QuantizedArray) else a, graphs=graphs) as arena:
        out = options.pop("out", None)
        if out is not None and out is options.get("c"):
            raise ValueError("out cannot be c, since it is filled with NaN: let fn read c from an array of its own")
        product = matmul(a, b, **options)  # which refuses bad arguments before anyone else's code runs
        product = np.asarray(product) if isinstance(product, np.generic) else product
        if 0 in (*product.shape, *a.shape):
            raise ValueError("the product is empty, so there is nothing to time")
        contest = Contest(arena, a, b, product if out is None else out, accumulate, options)
        return contest.hold(getattr(fn, "__name__", "fn").replace("<lambda>", "fn"), fn, peers, rounds)

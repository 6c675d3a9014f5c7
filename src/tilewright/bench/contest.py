"""Someone's kernel, its peers and ours, on one product: through the trials, and then to the races."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from numbers import Complex
from statistics import median
from typing import Any, TypeAlias

from tilewright.arrays.dtypes import as_dtype, promote
from tilewright.bench import memory
from tilewright.bench.arena import Arena
from tilewright.bench.case import Case
from tilewright.bench.operands import Contender, Terms
from tilewright.bench.peers import refusal
from tilewright.bench.standings import Comparison, Standing
from tilewright.bench.timing import race
from tilewright.bench.trials import Stand, converted, replica_bytes
from tilewright.formats.array import QuantizedArray
from tilewright.products.matmul import matmul

PeerCall: TypeAlias = Callable[[Any, Any, Any], object]  # of a, b and out
OURS = "Tilewright"


class Contest:
    def __init__(self, arena: Arena, a: Any, b: Any, out: Any, accumulate: Any, options: dict[str, Any]) -> None:
        self._arena = arena
        self._arrays = arrays = converted(a, arena.adopt), converted(b, arena.adopt), converted(out, arena.adopt)
        size = sum(map(replica_bytes, arrays))
        self._set_count = arena.rig.set_count(size)
        if (needed := (self._set_count + memory.HEADROOM) * size) > (free := arena.rig.free_bytes()):
            raise MemoryError(f"copies of the arrays need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
        self._adopted = {name: arena.adopt(each) if _is_array(each) else each for name, each in options.items()}
        self._new_stand = partial(Stand, arena.rig, *arrays, self._adopted | {"accumulate": accumulate})
        self._stand = self._new_stand()
        self._ours = self._enter(lambda a, b, out: matmul(a, b, out=out, **options))
        self._ours(self._stand.operands)()  # refuses an out that does not suit

    def hold(self, name: str, kernel: PeerCall, peers: Mapping[str, PeerCall] | None, rounds: int) -> Comparison:
        own, arena, stand = self._enter(kernel), self._arena, self._stand
        fault = self._fault_of(own)
        record = partial(Comparison, name=name, verdict=stand.verdict, flops=self._flops())
        if fault:
            return record(own=Standing(note=fault))

        rivals = {OURS: self._ours} | {peer: self._enter(each) for peer, each in (peers or {}).items()}
        excuses = {peer: found for peer, each in rivals.items() if (found := self._fault_of(each))}
        if peers is None:
            rivals |= (usual := self._usual_peers())
            excuses |= {peer: f"it {text}" for peer, each in usual.items() if (text := refusal(each, stand.operands))}
        runners = [peer for peer in rivals if peer not in excuses]
        sets = [stand.operands, *(self._new_stand().operands for _ in range(self._set_count - 1))]
        timer, *others = arena.rig.timers([own, *(rivals[peer] for peer in runners)], sets)
        seconds = timer.settled_block()  # which also brings the device to its working temperature
        races = {peer: race(timer, other, rounds) for peer, other in zip(runners, others, strict=True)}
        if fault := stand.fault_in(partial(timer.run, 1), "the given data", " once it had been timed"):
            return record(own=Standing(note=fault), verdict=stand.verdict)

        standings = {
            peer: Standing(each.rival_seconds, each.speed_up, each.rival_conditions) for peer, each in races.items()
        }
        times = [each.seconds for each in races.values()] or [seconds]
        conditions = next((each.conditions for each in races.values()), None)
        return record(
            own=Standing(median(times), conditions=conditions),
            peers=standings | {peer: Standing(note=text) for peer, text in excuses.items()},
            caveat=arena.rig.caveat() or "",
        )

    def _enter(self, kernel: PeerCall) -> Contender:
        return lambda x: partial(kernel, *(converted(each, self._arena.present) for each in (x.a, x.b, x.out)))

    def _fault_of(self, contender: Contender) -> str | None:
        if (fault := self._stand.fault_of(contender)) or not self._arena.rig.graphs:
            return fault
        # A launch on another stream than torch's current one is not captured, and an empty graph is very fast.
        (timer,) = self._arena.rig.timers([contender], [self._stand.operands])
        occasion = " when replayed from a graph, which holds only what went to torch's current stream"
        return self._stand.fault_in(partial(timer.run, 1), "the given data", occasion)

    def _usual_peers(self) -> dict[str, Contender]:
        """They take plain factors, numbers as scales and arrays as addends."""
        (a, b, _), get = self._arrays, self._adopted.get
        c, bias, alpha = get("c"), get("bias"), get("alpha", 1)
        beta: Any = int(c is not None) if get("beta") is None else get("beta")
        is_plain = not any(isinstance(each, QuantizedArray) for each in (a, b))
        if not is_plain or _is_array(alpha) or _is_array(beta) or isinstance(c, Complex) or isinstance(bias, Complex):
            return {}

        def with_epilogue(peer: Contender) -> Contender:
            return lambda x: peer(replace(x, c=c, bias=bias, terms=Terms(alpha, beta, get("activation"))))

        element = promote(*(as_dtype(x.dtype, "a factor") for x in (a, b)))
        found = self._arena.rig.peers(Case(1, 1, 1, dtype=element.name), get("math", "default"))
        return {name: with_epilogue(peer) for name, peer in found.items()}

    def _flops(self) -> int:
        a, b, out = self._arrays
        is_complex = any(as_dtype(x.dtype, "a factor").is_complex for x in (a, b) if not isinstance(x, QuantizedArray))
        return int((8 if is_complex else 2) * prod(out.shape) * a.shape[-1])


def _is_array(option: Any) -> bool:
    return hasattr(option, "__dlpack__") and not isinstance(option, Complex | type)

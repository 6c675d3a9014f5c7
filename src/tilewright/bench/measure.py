"""Our product on one problem, beside its peers."""

from tilewright.bench.case import Case
from tilewright.bench.results import Result, UnmeasuredError, attempt
from tilewright.bench.rig import Rig
from tilewright.bench.timing import ROUNDS, race
from tilewright.bench.workload import Workload, plan_for
from tilewright.planning.options import Options

_OUTCLASSED = 1.5  # a peer that takes this many times another's time is not worth a race


def measure(case: Case, rig: Rig, options: Options | None = None, rounds: int = ROUNDS) -> Result:
    """Check `matmul` on a problem, and race it against each peer that could be the fastest."""
    options = options or Options()

    def choose() -> Result:
        try:
            return Result(case, plan_for(case, rig, options).choice)
        except ValueError as refusal:
            raise UnmeasuredError("skipped", str(refusal)) from refusal

    def run() -> Result:
        workload = Workload(case, rig, options.math)
        peers, refusals = workload.peers()
        ours, *others = workload.timers(workload.ours(options), beside=tuple(peers.values()))
        rivals = dict(zip(peers, others, strict=True))
        ours.settled_block()  # this first block of each also brings the device to its working temperature
        times = {name: rival.settled_block() for name, rival in rivals.items()}
        close = [name for name in rivals if times[name] <= _OUTCLASSED * min(times.values())]
        races = {name: race(ours, rivals[name], rounds) for name in close}
        times |= {name: each.rival_seconds for name, each in races.items()}
        peer, hardest = min(races.items(), key=lambda pair: pair[1].speed_up)
        return Result(case, chosen.kernel, "ok", "; ".join(refusals), hardest.seconds, peer, hardest, times)

    chosen = attempt(choose, case)
    return attempt(run, case, chosen.kernel) if chosen.status == "ok" else chosen

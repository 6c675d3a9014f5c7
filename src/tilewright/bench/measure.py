"""Our kernel on one problem, beside its peers."""

from importlib.util import find_spec

from tilewright.bench.case import EXPERT_OPS, GROUPED_OPS, Case
from tilewright.bench.grouped import GroupedWorkload, ListWorkload
from tilewright.bench.interaction import InteractionWorkload
from tilewright.bench.logs.call import LoggedCase
from tilewright.bench.operands import Contender
from tilewright.bench.results import Result, UnmeasuredError
from tilewright.bench.rig import Rig
from tilewright.bench.timing import ROUNDS, Timer, race
from tilewright.bench.triangular import TriangularWorkload
from tilewright.bench.weights import WeightWorkload
from tilewright.bench.workload import Workload
from tilewright.planning.options import Options

_OUTCLASSED = 1.5  # a peer that takes this many times another's time is not worth a race


def workload_type(case: Case) -> type[Workload]:
    if case.op in EXPERT_OPS:
        if not find_spec("torch"):
            raise UnmeasuredError("skipped", "the experts layer needs torch")
        from tilewright.bench.experts import ExpertsWorkload

        return ExpertsWorkload
    if case.op in GROUPED_OPS:
        return GroupedWorkload
    if isinstance(case, LoggedCase) and (case.groups or case.call.uplo):
        return ListWorkload if case.groups else TriangularWorkload
    return InteractionWorkload if case.is_interaction else WeightWorkload if case.weight_format else Workload


def measure(case: Case, rig: Rig, options: Options | None = None, rounds: int = ROUNDS) -> Result:
    """Check our call on a problem, and race it against each peer that could be the fastest."""
    options = options or Options()
    with Result(case).attempt() as result:
        kind = workload_type(case)
        try:  # a layer of experts is several kernels
            result.kernel = None if case.op in EXPERT_OPS else kind.plan(case, rig, options).choice
        except ValueError as refusal:
            raise UnmeasuredError("skipped", str(refusal)) from refusal
        workload = kind(case, rig, options.math)
        peers, refusals = workload.peers()
        try:
            ours, *others = workload.timers(workload.ours(options), beside=tuple(peers.values()))
        finally:
            result.error = workload.error
        rivals = dict(zip(peers, others, strict=True))
        ours.settled_block()  # this first block of each also brings the device to its working temperature
        times = {name: rival.settled_block() for name, rival in rivals.items()}
        close = [name for name in rivals if times[name] <= _OUTCLASSED * min(times.values())]
        races = {name: race(ours, rivals[name], rounds) for name in close}
        result.peer_seconds = times | {name: each.rival_seconds for name, each in races.items()}
        result.peer, result.race = min(races.items(), key=lambda pair: pair[1].speed_up)
        remarks = [_time_beside(result, ours, workload, *each) for each in workload.bystanders().items()]
        result.seconds, result.note = result.race.seconds, "; ".join(refusals + remarks)
    return result


def _time_beside(result: Result, ours: Timer, workload: Workload, name: str, bystander: Contender) -> str:
    """One round of a race, and what came of it."""
    try:
        outcome = race(ours, workload.timers(beside=(bystander,))[0], rounds=1)
    except Exception as error:  # it is another library's code, which may fail in any way
        return f"{name} is absent ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    result.peer_seconds[name] = outcome.rival_seconds
    return f"the speed-up over {name} is {outcome.speed_up:.2f}"

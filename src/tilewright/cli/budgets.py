"""`tilewright bench --budgets`."""

from dataclasses import asdict
from typing import NoReturn

from tilewright.bench import budgets
from tilewright.bench.rig import Rig
from tilewright.cli import records, tables
from tilewright.cli.terminal import finish, work_through


def run(rig: Rig, rounds: int, json: bool) -> NoReturn:
    """A budget that is missed is a finding, like a low speed-up. Only a measurement that fails is a fault."""
    measures = budgets.measures(rig, rounds)
    taken = work_through(list(measures), lambda name: budgets.take(name, measures[name]))
    readings, interrupted = [each for part in taken for each in part], len(taken) < len(measures)
    if json:
        rows = [asdict(each) | {"holds": each.holds} for each in readings]
        records.emit("bench --budgets", machine=records.machine(rig), budgets=rows, interrupted=interrupted)
    else:
        tables.header(records.machine(rig))
        tables.budgets(readings)
    finish(faulty=any(each.measured is None for each in readings), interrupted=interrupted)

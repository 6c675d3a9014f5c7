"""`tilewright bench --budgets`, on few and small problems."""

import sys

from tilewright.bench import budgets
from tilewright.bench.budgets import calls, planned, starting
from tilewright.bench.budgets.reading import Reading
from tilewright.bench.case import Case

from commands import run, run_json


def test_every_cost_is_measured(monkeypatch):
    def printed_by(script, argument=None, **environment):
        """One process of each kind, with the bytecode that there is: compiling NumPy's takes seconds."""
        if script not in printed:
            order = argument and (sys.pycache_prefix, *argument[1:])
            printed[script] = really_printed_by(script, order)
        return printed[script]

    printed, really_printed_by = {}, starting._printed_by
    monkeypatch.setattr(starting, "_printed_by", printed_by)
    monkeypatch.setattr(starting, "_OPENER", small := Case(1, 40, 96, layout="NT"))
    monkeypatch.setattr(starting, "_ON_CPU", [Case(1, 40, 97, layout="NT")])
    monkeypatch.setattr(calls.suites, "load", lambda *which: [small])
    monkeypatch.setattr(planned, "_SWEEP", (1, 4096))
    monkeypatch.setattr(calls, "_TOKENS", 4)
    monkeypatch.setattr(planned, "_SIDES", (8,))
    rows = run_json("bench --budgets --target cpu --rounds 1")["budgets"]
    assert {row["budget"] for row in rows} >= {5e-6, 100e-6, 0.3, 1, 0.05, 16, 64 << 20, 1.2}
    assert all(row["holds"] == (row["budget"] and row["measured"] <= row["budget"]) for row in rows)


def test_a_missed_budget_is_shown_and_only_a_failed_measurement_is_a_fault(monkeypatch):
    measures = {"import": lambda: [Reading("import", "tilewright", 0.4, 0.3, "seconds")]}
    monkeypatch.setattr(budgets, "measures", lambda rig, rounds: measures)
    assert "400 ms 300 ms OVER" in " ".join(run("bench --budgets --target cpu").stdout.split())
    measures = {"memory": lambda: 1 / 0, **measures}
    printed = run("bench --budgets --target cpu", status=1).stdout
    assert "FAILED ZeroDivisionError" in printed
    assert "OVER" in printed


def test_budgets_take_no_problem():
    assert "--budgets has its own problems" in run("bench --budgets -m 4", status=2).stderr

"""A run as an HTML page or an SVG chart. Each is one file that needs no script, font or picture."""

from importlib.resources import files
from typing import Any

from tilewright.cli import charts, figures, tables
from tilewright.cli.saved import ALL_INSTANCES, SavedRun

_MAX_ROWS = 2000


def html(run: SavedRun) -> str:
    if run.command == ALL_INSTANCES:
        pick = next((row.seconds for row in run.results if row.picked), None)
        ratios = [(row.kernel, pick / row.seconds, row) for row in run.results if pick and row.seconds]
    else:
        ratios = [(row.problem, row.speed_up, row) for row in run.results if row.speed_up]
    return _render(
        "page.html",
        run,
        of_instances=run.command == ALL_INSTANCES,
        speed_ups=charts.bars(ratios, 380, 900),
        roofline=charts.roofline(run.results, (70, 770), (420, 20)),
        rows=run.results[:_MAX_ROWS],
    )


def svg(run: SavedRun) -> str:
    return _render("chart.svg", run, strips=charts.strips(run.groups, 130, 625))


def _render(template: str, run: SavedRun, **marks: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        each.__name__: each
        for each in (figures.figure, figures.duration, figures.standing, figures.counted, tables.sums)
    }
    source = (files(__package__) / template).read_text("utf-8")
    return environment.from_string(source).render(run=run, machine=tables.describe(run.machine), **marks)

"""A run as an HTML page or an SVG chart. Each is one file that needs no script, font or picture."""

from importlib.resources import files
from typing import Any

from tilewright.cli import figures, tables
from tilewright.cli.charts import Axis, roofline
from tilewright.cli.saved import ALL_INSTANCES, SavedRun

_MAX_BARS = 60
_MAX_ROWS = 2000  # in the page's table, and in its roofline


def html(run: SavedRun) -> str:
    """Its bars run from 1 to each speed-up, so that twice as fast and twice as slow look alike."""
    if of_instances := run.command == ALL_INSTANCES:
        pick = next((row.seconds for row in run.results if row.picked), None)
        ratios = [(row.kernel, pick / row.seconds, row) for row in run.results if pick and row.seconds]
    else:
        ratios = [(row.problem, row.speed_up, row) for row in run.results if row.speed_up]
    weights = [(row.count or 1) * max(row.seconds or 0, row.rival_seconds or 0) for _, _, row in ratios]
    heaviest = sorted(range(len(ratios)), key=lambda index: -weights[index])[:_MAX_BARS]
    bars, rows = [ratios[index] for index in sorted(heaviest)], run.results[:_MAX_ROWS]
    axis = Axis.around([0.9, 1.1, *(ratio for _, ratio, _ in bars)], 2, 380, 900)
    marks = {"bars": bars, "axis": axis, "left_out": len(ratios) - len(bars), "roofline": roofline(rows)}
    return _render("page.html", run, of_instances=of_instances, rows=rows, **marks)


def svg(run: SavedRun) -> str:
    """A lane for each group, with a dot for each of its speed-ups."""
    lanes = [(group, [row.speed_up for row in group.rows if row.speed_up]) for group in run.groups if group.mean]
    ratios = [ratio for _, each in lanes for ratio in each]
    axis = Axis.around([0.499, 2.001, *ratios], 2**0.25, 130, 625)
    return _render("chart.svg", run, axis=axis, lanes=lanes, untimed=len(run.results) - len(ratios))


def _render(template: str, run: SavedRun, **marks: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    filters = figures.figure, figures.duration, figures.standing, figures.counted, tables.sums
    environment.filters |= {each.__name__: each for each in filters}
    source = (files(__package__) / template).read_text("utf-8")
    return environment.from_string(source).render(run=run, machine=tables.describe(run.machine), **marks)

"""Errors, progress and exit status. Results go to standard output, and all else to standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilewright.bench.logs.flags import printable_lines
from tilewright.targets.driver import DriverError

FAULT, WRONG_CALL, INTERRUPTED = 1, 2, 130
_PIPE_COLUMNS = 100

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def console() -> Console:
    screen = Console(markup=False, highlight=False, emoji=False)
    if not screen.is_terminal:
        screen.width = _PIPE_COLUMNS
    return screen


def remark(text: str) -> None:
    """To standard error, with nothing that a terminal would obey, since it may quote a file or its name."""
    typer.echo(printable_lines(text), err=True)


def fail(message: object, status: int) -> NoReturn:
    remark(f"Error: {message}")
    raise typer.Exit(status)


@contextmanager
def reading_the_call() -> Iterator[None]:
    """What the library refuses in here is the user's mistake, and gets one line."""
    try:
        yield
    except (ValueError, TypeError, DriverError) as error:
        fail(error, WRONG_CALL)


def work_through(items: Sequence[Item], work: Callable[[Item], Outcome]) -> list[Outcome]:
    """The outcome for each item, behind a progress bar; after Ctrl-C, for those that were finished."""
    errors, outcomes = Console(stderr=True), list[Outcome]()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It is drawn only between items: a thread that refreshed it would disturb the timing.
    bar = Progress(*columns, console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal)
    with suppress(KeyboardInterrupt), bar:
        task = bar.add_task("", total=len(items))
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=str(item), refresh=True)
            if bar.disable:
                typer.echo(f"[{done + 1}/{len(items)}] {item}", err=True)
            outcomes.append(work(item))
    return outcomes


def finish(*, faulty: bool, interrupted: bool) -> NoReturn:
    if interrupted:
        typer.echo("Interrupted: these are the results so far.", err=True)
    raise typer.Exit(FAULT if faulty else INTERRUPTED if interrupted else 0)

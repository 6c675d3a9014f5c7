"""`tilewright export`."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option, echo

from tilewright.bench.logs.flags import printable
from tilewright.cli.terminal import FAULT, fail, reading_the_call

_TARGET = "Where a handle's calls run: cpu, cuda or hip. cpu:avx2 picks an instruction set, and sim:CHIP the simulator."


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="It gets lib/ and include/.", show_default=False)],
    target: Annotated[str, Option(help=_TARGET)] = "cpu",
) -> None:
    """Build the library for C and Fortran programs."""
    from tilewright.export import library  # which loads LLVM

    errors = Console(stderr=True)
    try:
        with reading_the_call(), Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
            task = bar.add_task("Compiling kernels")
            library.export(folder, target, lambda done, count: bar.update(task, completed=done, total=count))
    except (library.BuildError, OSError) as error:
        fail(error, FAULT)
    echo(
        f"Wrote {printable(str(folder / 'lib' / 'libtilewright.so'))}, with its header and Fortran module in include/."
    )

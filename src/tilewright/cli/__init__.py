"""The `tilewright` command."""

import os
import sys

import typer

from tilewright.bench.cpu import HANDICAPS, OPENBLAS_KERNELS
from tilewright.cli import asm, bench, cache, check, diagnose, export, info, replay, report, tune, vendor

app = typer.Typer(
    help="Matrix multiplication that generates its own kernels.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (info.info, bench.bench, check.check, replay.replay, report.report, tune.tune, asm.asm, cache.cache):
    app.command()(command)
app.command()(export.export)
app.command()(diagnose.diagnose)
for name in vendor.TOOLS:
    summary = f"Take {name}'s GEMM options, and print its columns."
    app.command(name, help=summary, context_settings=vendor.RAW_WORDS)(vendor.stand_in)


def main() -> None:
    """OpenBLAS chose its kernels when NumPy was imported, so only a new process can give it others."""
    environment = {name: value for name, value in os.environ.items() if name not in HANDICAPS}
    for word in sys.argv:
        if kernels := OPENBLAS_KERNELS.get(word.lower().removeprefix("--target=")):
            environment["OPENBLAS_CORETYPE"] = kernels
    if sys.argv[1:2] in (["bench"], ["replay"]) and environment != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    app(prog_name="tilewright")

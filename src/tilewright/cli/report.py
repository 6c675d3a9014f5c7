"""`tilewright report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tilewright.cli import flags, saved
from tilewright.cli.saving import check_destinations, deliver
from tilewright.cli.terminal import FAULT, WRONG_CALL, fail, reading_the_call


def report(
    file: Annotated[Path, Argument(metavar="FILE", help="JSON from bench or replay.")],
    json: flags.Json = False,
    save: flags.Save = None,
) -> None:
    """Open saved results again, to print them or to save them in another form."""
    with reading_the_call():
        check_destinations(save, [file])
    try:
        saved.SavedRun.of(document := saved.load(file))
    except OSError as error:
        fail(f"cannot read {file} ({error.strerror})", WRONG_CALL)
    except ValueError as error:
        fail(f"cannot open {file}: {error}", FAULT)
    deliver(document, save, json)

"""`tilewright cache`."""

from typing import Annotated

from typer import Option, echo

from tilewright.bench.logs.flags import printable
from tilewright.cli import flags, records
from tilewright.cli.terminal import FAULT, fail, reading_the_call
from tilewright.targets import cache as kernels


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the kernels. Other files, and tuning, stay.")] = False,
    json: flags.Json = False,
) -> None:
    """Show the disk cache of compiled kernels, or clear it."""
    with reading_the_call():
        folder, limit = kernels.directory(), kernels.limit_bytes()
    try:
        deleted = kernels.clear() if clear else []
        held = kernels.entries()
    except OSError as error:
        fail(f"cannot {'clear' if clear else 'read'} {folder} ({error})", FAULT)
    size = sum(entry.size for entry in held)
    if json:
        records.emit("cache", cache=str(folder), kernels=len(held), bytes=size, limit_bytes=limit, deleted=len(deleted))
        return
    echo(f"Folder   {printable(str(folder))}")
    echo(f"Kernels  {len(held)}" + f", after deleting {len(deleted)}" * clear)
    echo(f"Size     {size / 2**20:.1f} of at most {limit >> 20} MiB, which TILEWRIGHT_CACHE_MIB sets")

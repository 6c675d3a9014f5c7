"""Exported libraries: building them once for all workers, and calling them from Python and from programs."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

from tilewright import blas
from tilewright.blas.enums import member_of
from tilewright.export import library, signatures
from tilewright.targets.host.target import runnable_chips

from blas.calls import Call

PROGRAMS = Path(__file__).with_name("programs")
ENTRIES = {entry.name.removeprefix("tilewright_"): entry for entry in signatures.entries()}
CHIP = next((each for each in runnable_chips() if each.vector_bytes == 32), runnable_chips()[-1])  # quick to compile
_ENUMERATIONS = {"operation": blas.Operation, "fill": blas.Fill, "datatype": blas.DataType}


def needs(*tools):
    if missing := [each for each in tools if not shutil.which(each)]:
        pytest.skip(f"there is no {missing[0]}")


def exported(target):
    needs("cc")
    folder = Path(os.environ["TILEWRIGHT_CACHE_DIR"]).with_name(f"export_{target.partition(':')[0]}")
    with FileLock(folder.with_name("export.lock")), mock.patch.object(library, "runnable_chips", return_value=[CHIP]):
        if not folder.exists():
            library.export(folder, target)
    return folder


def run(*command, given=None, folder=None, **environment):
    """What it prints."""
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run(
        command, input=given, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built(source, prefix, folder, *flags):
    program, libraries = folder / source.stem, (f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-ltilewright")
    run("cc", "-Wall", "-Werror", *flags, f"-I{prefix}/include", source, "-o", program, *libraries, "-lm", "-ldl")
    return program


class Library:
    def __init__(self, prefix):
        self.native = ctypes.CDLL(str(prefix / "lib" / "libtilewright.so"))
        self.native.tilewright_last_error.restype = ctypes.c_char_p

    def check(self, status):
        if status:
            raise blas.BlasError(blas.Status(status), self.native.tilewright_last_error().decode())

    def handle(self, pointer_mode=0):
        self.check(self.native.tilewright_create_handle(ctypes.byref(handle := ctypes.c_void_p())))
        self.check(self.native.tilewright_set_pointer_mode(handle, pointer_mode))
        return handle

    def call(self, function, handle, *arguments):
        """Takes arrays for pointers, and names for enumerations."""

        def converted(argument, given):
            if "*" in argument.type:
                return ctypes.c_void_p(given if given is None else given.ctypes.data)
            kind = _ENUMERATIONS.get(argument.type.removeprefix("tilewright_"))
            number = (member_of(kind, given) or 0) if kind else given
            return (ctypes.c_int64 if "64" in argument.in_fortran else ctypes.c_int)(number)

        entry = ENTRIES[function]
        values = [converted(*pair) for pair in zip(entry.arguments[1:], arguments, strict=True)]
        self.check(getattr(self.native, entry.name)(handle, *values))


class CallFromC(Call):
    """It goes through an exported library."""

    def __init__(self, library, backend, function, *sizes, suffix="", **options):
        super().__init__(backend, function, *sizes, tables="addresses", **options)
        self.library, self.suffix, self.arguments["handle"] = library, suffix, library.handle(self.handle.pointer_mode)

    def scalar(self, value):
        return np.array([value], self.compute)

    def run(self, **changes):
        self._apply(lambda *given: self.library.call(self.function + self.suffix, *given), changes)
        return self

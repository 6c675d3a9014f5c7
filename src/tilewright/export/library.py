"""Generating the library's sources, compiling them, and laying the result out as a prefix."""

import multiprocessing
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jinja2

from tilewright import __version__
from tilewright.arrays.view import GPU_KINDS
from tilewright.blas import enums, rules
from tilewright.export import kernels, server, signatures
from tilewright.kernels.cpu.packed import SHALLOW_BYTES
from tilewright.targets import GPUS
from tilewright.targets.chips import Cpu
from tilewright.targets.host import jobs, pool
from tilewright.targets.host.chips import CPUS, HOST_TRIPLE
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.host.threads import allowed_cores
from tilewright.targets.llvm import Backend

_SOURCES = Path(__file__).with_name("sources")
_ENUMERATIONS = {  # rocBLAS's name of each, and what the names of its members start with
    "status": (enums.Status, "status_"),
    "operation": (enums.Operation, "operation_"),
    "fill": (enums.Fill, "fill_"),
    "datatype": (enums.DataType, "datatype_"),
    "pointer_mode": (enums.PointerMode, "pointer_mode_"),
    "atomics_mode": (enums.AtomicsMode, "atomics_"),
    "gemm_algo": (enums.GemmAlgo, "gemm_algo_"),
    "gemm_flags": (enums.GemmFlags, "gemm_flags_"),
}
_INSTALLED = {
    "tilewright.h": "include",
    "tilewright.f90": "include",
    "tilewright.pc": "lib/pkgconfig",
    "tilewright-config.cmake": "lib/cmake/tilewright",
    "libtilewright_python.so": "lib",
    "libtilewright.so": "lib",
}
_FLAGS = ("-O2", "-std=gnu11", "-Wall", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-Wl,-z,noexecstack")


class BuildError(RuntimeError):
    """The C compiler failed."""


def export(folder: Path, target: str = "cpu", progress: Callable[[int, int], None] = lambda done, count: None) -> None:
    """Nothing is written to the folder until all has been built. A program that has the old library open keeps it."""
    chip, device = _parts_of(target)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    _check_tools(compiler, needs_python=bool(device))
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"cannot write to {folder}: {nearest} is not a folder that you may write to")

    compiled, variants = list[kernels.Kernels](), kernels.variants()
    with ProcessPoolExecutor(len(allowed_cores()), multiprocessing.get_context("spawn")) as workers:
        for each in workers.map(partial(kernels.compile_variant, chip_name=chip.name), variants):
            compiled.append(each)
            progress(len(compiled), len(variants))
    with tempfile.TemporaryDirectory() as name:
        _write_sources(work := Path(name), chip, device, compiled)
        sources = sorted(each.name for each in (*work.glob("*.c"), *work.glob("*.o")) if each.name != "python.c")
        linking = "-Wl,-soname,libtilewright.so,-z,nodelete,-Bsymbolic-functions,--version-script=exported.map", "-ldl"
        _run(*compiler, *_FLAGS, "-o", "libtilewright.so", *sources, *linking, folder=work)
        if device:
            headers = f"-I{sysconfig.get_path('include')}"
            _run(*compiler, *_FLAGS, headers, "-o", "libtilewright_python.so", "python.c", folder=work)
        for file, place in _INSTALLED.items():
            if (work / file).exists():
                (folder / place).mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(work / file, folder / place / f".{file}")).replace(folder / place / file)


def _parts_of(target: str) -> tuple[Cpu, str]:
    """The instruction set of the standard symbols, and where a handle's calls run if that is not on the CPU."""
    kind, _, detail = (target := target.strip().lower()).partition(":")
    ours = [name for name, chip in CPUS.items() if chip.triple == HOST_TRIPLE and not chip.extends]
    if kind == "cpu" and detail in ours:
        return CPUS[detail], ""
    if target in ("cpu", *GPU_KINDS) or (kind == "sim" and detail in GPUS):
        best = runnable_chips()[0]  # but for a matrix unit, which each process would have to ask the system for
        return CPUS[best.extends or best.name], "" if target == "cpu" else target
    raise ValueError(f"unknown target '{target}': use cpu, cuda, hip, sim:CHIP, or cpu: with one of {', '.join(ours)}")


def _libpython() -> Path:
    return Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME") or "")


def _check_tools(compiler: list[str], *, needs_python: bool) -> None:
    if sys.platform != "linux":
        raise ValueError("the C library can only be exported on Linux")
    if not shutil.which(compiler[0]):
        raise ValueError(f"exporting needs a C compiler, and there is no '{compiler[0]}': install one, or set CC")
    has_library = ".so" in _libpython().name and _libpython().exists()
    if needs_python and not (has_library and Path(sysconfig.get_path("include"), "Python.h").exists()):
        mend = "install its development package (conda's is libpython), or use one built with --enable-shared"
        raise ValueError(f"a library for a GPU starts Python, and so needs libpython and Python.h: {mend}")


def _write_sources(work: Path, chip: Cpu, device: str, compiled: list[kernels.Kernels]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_SOURCES), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"c_string": _c_string, "c_condition": _c_condition, "c_message": _c_message}
    environment.globals |= {
        "signatures": signatures,
        "rules": rules,
        "server": server,
        "kernels": kernels,
        "enums": enums,
        "version": __version__,
        "chip": chip,
        "device": device,
        "compiled": compiled,
        "pool": pool,
        "enumerations": _enumerations(),
        "mixes": [[kernels.number_of(x.name) for x in mix] for mix in rules.MIXES],
        "shallow_bytes": SHALLOW_BYTES,
        "job_bytes": jobs.JOB_BYTES,
        "scratch_bytes": SCRATCH_BYTES,
        "libpython": _libpython(),
        "python": sys.executable,
        "path": [*map(os.path.abspath, filter(None, sys.path))],
    }
    for source in _SOURCES.iterdir():
        text = environment.get_template(source.name).render() + "\n" if source.suffix == ".j2" else source.read_text()
        (work / source.name.removesuffix(".j2")).write_text(text)
    (work / "jobs.o").write_bytes(Backend(HOST_TRIPLE, "").object_code(jobs.source(HOST_TRIPLE)))
    for kernel in (kernel for each in compiled for kernel in (each.by_role | each.small).values()):
        (work / f"{kernel.symbol}.o").write_bytes(kernel.code)


def _enumerations() -> dict[str, dict[str, int]]:
    found = {
        name: {f"{prefix}{each.name.rstrip('_')}": each.value for each in dict.fromkeys(kind.__members__.values())}
        for name, (kind, prefix) in _ENUMERATIONS.items()
    }
    return found | {"math_mode": {"default_math": 0, "xf32_xdl_math_op": 1}, "cut": {"cut_n": 1, "cut_k": 2}}


def _c_string(text: object) -> str:
    """Whatever it holds stays text."""
    return (
        '"'
        + "".join(
            chr(x) if re.match(r"[\w ./:,%'-]", chr(x), re.ASCII) else f"\\{x:03o}" for x in os.fsencode(str(text))
        )
        + '"'
    )


def _c_condition(condition: str) -> str:
    return re.sub(r"\b(and|or|not )", lambda word: {"and": "&&", "or": "||", "not ": "!"}[word[0]], condition)


def _c_message(cause: str) -> str:
    """The arguments of printf."""
    pieces = [(text, name) for text, name, _, _ in string.Formatter().parse(cause.replace("None or holds ", ""))]
    template = "".join(text + "%lld" * bool(name) for text, name in pieces)
    return ", ".join([_c_string(template), *(f"(long long){name}" for _, name in pieces if name)])


def _run(*command: str, folder: Path) -> None:
    outcome = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if outcome.returncode:
        raise BuildError(f"{command[0]} could not build the library:\n{outcome.stderr.strip()}")

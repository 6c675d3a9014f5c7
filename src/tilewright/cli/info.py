"""`tilewright info`."""

from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

from rich.text import Text
from typer import Option

from tilewright.bench.logs.flags import printable
from tilewright.cli import flags, records
from tilewright.cli.self_test import self_test, show
from tilewright.cli.terminal import console, finish, reading_the_call
from tilewright.planning.tuning import path_for
from tilewright.products.matmul import get_num_threads
from tilewright.targets import GPUS, cache, running_target
from tilewright.targets.amd import driver as hip
from tilewright.targets.amd.linker import find_linker
from tilewright.targets.driver import DriverError
from tilewright.targets.host.target import runnable_chips
from tilewright.targets.nvidia import driver as cuda
from tilewright.targets.target import Target

_SELF_TEST = "Also check every kernel family: on the first GPU, or else on the CPU."
_TARGET = "Where the self-test runs: cpu, cuda:N, hip:N or sim:CHIP."


def info(
    tests: Annotated[bool, Option("--self-test", help=_SELF_TEST)] = False,
    target: Annotated[str | None, Option(help=_TARGET)] = None,
    json: flags.Json = False,
) -> None:
    """Show the versions, the devices, and where files are kept."""
    versions = records.versions()
    if tests:
        with suppress(ImportError, OSError):  # ahead of the drivers, since it may bring a HIP runtime of its own
            versions["torch"] = str(import_module("torch").__version__)
    with reading_the_call():
        if target and not tests:
            raise ValueError("--target says where the self-test runs: add --self-test")
        instruction_sets = [chip.name for chip in runnable_chips()]
        cpu = _device(running_target("cpu")) | {"instruction_sets": instruction_sets, "threads": get_num_threads()}
        (gpus, obstacles), simulators = _gpus(), [f"sim:{name}" for name in GPUS]
        tested = running_target((target or [*gpus, cpu][0]["target"]).lower()) if tests else None
    versions |= _rocm() if hip.device_count() else {}
    rows = [
        *versions.items(),
        ("CPU", f"{cpu['name']}, threads: {cpu['threads']}"),
        ("Instruction sets", ", ".join(instruction_sets)),
        *(("GPU", f"{gpu['target']}: {gpu['name']} ({gpu['chip']})") for gpu in gpus),
        *(("GPU", obstacle if gpus else f"none: {obstacle}") for obstacle in obstacles),
        ("Simulators", ", ".join(simulators)),
        ("Kernel cache", str(cache.directory())),
        *(("Tuning file", each["tuning_file"] + " (none yet)" * (not each["tuned"])) for each in (cpu, *gpus)),
    ]
    if not json:  # ahead of the self-test, since a kernel's fault can end the process
        for label, value in rows:
            console().print(Text.assemble((f"{label:18}", "bold"), printable(value)), soft_wrap=True)
    report, interrupted = self_test(tested) if tested else ({}, False)
    if json:
        devices = {"cpu": cpu, "gpus": gpus, "gpu_notes": obstacles, "simulators": simulators}
        extra = {"self_test": report} if report else {}
        records.emit("info", versions=versions, **devices, cache=str(cache.directory()), **extra)
    elif report:
        show(report)
    finish(faulty=bool(report.get("failures")), interrupted=interrupted)


def _rocm() -> dict[str, str]:
    return {"HIP": f"{hip.version()}, {', '.join(hip.runtimes_in_process())}", "ld.lld": find_linker() or "not found"}


def _device(target: Target) -> dict[str, Any]:
    path = path_for(target)
    return {
        "target": target.name,
        "name": target.title,
        "chip": target.chip.name,
        "tuning_file": str(path),
        "tuned": path.is_file(),
    }


def _gpus() -> tuple[list[dict[str, Any]], list[str]]:
    """Those that can be used, and why any others cannot."""
    names = [
        f"{kind}:{index}" for kind, driver in (("cuda", cuda), ("hip", hip)) for index in range(driver.device_count())
    ]
    gpus, obstacles = [], []
    for name in names or ["cuda:0", "hip:0"]:  # where there is none, asking for the first says why
        try:
            gpus.append(_device(running_target(name)))
        except (DriverError, ValueError) as error:
            obstacles.append(str(error))
    return gpus, obstacles

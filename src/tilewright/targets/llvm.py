"""The one door to LLVM's optimiser and code generators."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

from llvmlite import binding, ir

from tilewright.float_mode import ieee_mode
from tilewright.process import after_exit_handlers, delaying_forks, uninterrupted

_lock = threading.RLock()
after_exit_handlers(_lock.acquire)  # LLVM's globals are destroyed at exit, so no daemon thread may be inside it


@contextmanager
def in_use() -> Iterator[None]:
    """Around every call of LLVM, disposals included. A fork or Ctrl-C in one would leave llvmlite's lock shut."""
    with uninterrupted(), delaying_forks(), _lock, ieee_mode():
        _initialise()
        yield


@cache
def _initialise() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


def annotate(holder: ir.Function | ir.Argument, *attributes: str) -> None:
    """Attach attributes that llvmlite has no name for, spelt as in LLVM's own text."""
    set.update(holder.attributes, attributes)


@dataclass(frozen=True)
class Backend:
    triple: str
    processor: str
    features: str = ""

    def assembly(self, source: ir.Module | str, *, commented: bool = False) -> str:
        with self._optimised(str(source)) as (machine, module):
            machine.set_asm_verbosity(commented)
            return str(machine.emit_assembly(module))

    def object_code(self, source: ir.Module | str) -> bytes:
        with self._optimised(str(source)) as (machine, module):
            return bytes(machine.emit_object(module))

    @contextmanager
    def _optimised(self, source: str) -> Iterator[tuple[binding.TargetMachine, binding.ModuleRef]]:
        with in_use(), ExitStack() as owned:
            own, target = owned.enter_context, binding.Target.from_triple(self.triple)
            machine = own(
                target.create_target_machine(self.processor, self.features, opt=2, reloc="pic", codemodel="small")
            )
            # A context keeps every type and constant that it has seen, so each module has its own.
            module = own(binding.parse_assembly(source, own(binding.create_context())))
            # Before it has a triple: amdgcn wants variables in an address space of their own, but none outlives SROA.
            module.verify()
            module.triple, module.data_layout = self.triple, str(own(machine.target_data))
            _optimise(machine, module)
            yield machine, module


def _optimise(machine: binding.TargetMachine, module: binding.ModuleRef) -> None:
    with binding.create_pipeline_tuning_options(speed_level=2) as options:
        # Kernels arrive unrolled and vectorised as their authors meant them.
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        with binding.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # Its `close` frees nothing, since the wrong base class comes first.
            binding.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
            passes.detach()

"""An AMD GPU as a rig. ROCm's torch has the same tensors, events and graphs, under the name "cuda"."""

from functools import partial
from typing import Any

from tilewright.bench.cuda import CudaRig
from tilewright.bench.operands import Call, Contender, OperandSet
from tilewright.bench.sensors import Sensor, amd_sensor

ROTATION_BYTES = 800_000_000  # several times the Infinity Cache, of up to 256 MB
_LIBRARIES = {"hipBLASLt": "cublaslt", "rocBLAS": "cublas"}  # as torch names them
_PREFERRED = "rocBLAS and hipBLASLt are torch with that library preferred. For some types torch overrules that."


class HipRig(CudaRig):
    build, torch_index = "ROCm", "https://download.pytorch.org/whl/rocmX.Y"

    @staticmethod
    def version_in(torch: Any) -> str | None:
        return torch.version.hip or None

    def open_sensor(self) -> Sensor | None:
        card = self._torch.cuda.get_device_properties(self._device)
        if not hasattr(card, "pci_domain_id"):  # in an older torch
            return None
        return amd_sensor(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")

    def describe(self) -> dict[str, str]:
        return super().describe() | {"chip": self.target.chip.name}

    def caveat(self) -> str | None:
        return " ".join(filter(None, (super().caveat(), _PREFERRED)))

    def rotation_bytes(self) -> int:
        """The cards without chiplets have less than half of that cache, and less memory."""
        return ROTATION_BYTES if getattr(self.target.chip, "chiplets", 1) > 1 else ROTATION_BYTES * 3 // 8

    def vendor_peers(self, peer: Contender, suffix: str = "") -> dict[str, Contender]:
        if suffix == "Lt":  # a call that only hipBLASLt has
            return {"hipBLASLt": partial(self._preferring, _LIBRARIES["hipBLASLt"], peer)}
        return {name + suffix: partial(self._preferring, backend, peer) for name, backend in _LIBRARIES.items()}

    def _preferring(self, backend: str, peer: Contender, x: OperandSet) -> Call:
        prefer, call = self._torch.backends.cuda.preferred_blas_library, peer(x)

        def preferred() -> None:
            usual = prefer()
            try:
                if prefer(backend).name.lower() != backend:  # or torch would quietly time the other library twice
                    raise ValueError("torch does not use it on this chip")
                call()
            finally:
                prefer(usual)

        return preferred

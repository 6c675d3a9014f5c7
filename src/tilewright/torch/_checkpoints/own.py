"""Our own format, for what no published one holds. Its tensors are those of the model's state dict."""

from tilewright.torch._checkpoints.packing import Config, Tensors, Weights, Written, named
from tilewright.torch._quantized.layers import PREFIX
from tilewright.torch._quantized.portable import NAMES, VERSION, PortableWeight

METHOD, PARAMETER, SUFFIXES = "tilewright", "", tuple(f".{name}" for name in NAMES)


def check(config: Config) -> None:
    if config.get("version") != VERSION:
        raise ValueError(f"its format has the version {config.get('version')}, not {VERSION}: upgrade Tilewright")


def read(name: str, tensors: Tensors, config: Config) -> PortableWeight:
    return PortableWeight.from_tensors({suffix[1:]: each for suffix, each in tensors.items()})


def write(weights: Weights, plain: list[str]) -> Written:
    layers = {
        f".{PREFIX}".join(name.rsplit(".", 1)): {f".{part}": x for part, x in each.tensors().items()}
        for name, each in weights.items()
    }
    return named(layers), {"version": VERSION}

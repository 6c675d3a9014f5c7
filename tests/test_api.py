"""The public surface is that of api.txt, to which lines may be added. Run as a script, this prints today's."""

import enum
import inspect
from pathlib import Path

import numpy as np

import tilewright as tw

from support import run_python

MADE_BY_USERS = ("tw.Quantized", "tw.Tiling", "tw.blas.Handle", "tw.torch.DotInteraction", "tw.torch.Linear")
INTERNAL = ("tw.Quantized.format", "tw.Quantized.unchecked", "tw.instances(...)[0].origin")  # and undocumented


def signature(function):
    """Without its annotations, which may be sharpened."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = ... if type(each.default) is object else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def members(kind):
    """Those that it has from our own classes."""
    found = {}
    for each in reversed(kind.__mro__):
        if each.__module__.startswith("tilewright"):
            found |= dict.fromkeys(inspect.get_annotations(each)) | vars(each)
    return {name: found[name] for name in sorted(found) if name[0] != "_" or name in ("__init__", "__call__")}


def surface(name, thing):
    if inspect.ismodule(thing):
        for each in sorted(thing.__all__):
            yield from surface(f"{name}.{each}", getattr(thing, each))
    elif isinstance(thing, enum.EnumType):
        yield f"{name}: {' '.join(f'{each}={member.value}' for each, member in thing.__members__.items())}"
    elif isinstance(thing, type):
        bases = [each.__name__ for each in thing.__mro__[1:-1] if not each.__module__.startswith("tilewright")]
        yield name + "".join(f" is a {base}" for base in bases[:1])
        for each, member in members(thing).items():
            if f"{name}.{each}" not in INTERNAL and (each != "__init__" or name in MADE_BY_USERS):
                yield from surface(f"{name}.{each}", getattr(member, "__func__", member))
    else:
        yield name + (signature(thing) if callable(thing) else "")


def todays():
    x = np.ones((1, 1))
    returned = {"tw.fuse(...)": type(tw.fuse(abs)), "tw.instances(...)[0]": type(tw.instances(x, x)[0])}
    return [
        line
        for name, thing in {"tw": tw, "tw.jax": tw.jax, "tw.torch": tw.torch, **returned}.items()
        for line in surface(name, thing)
    ]


def test_the_names_and_signatures_are_those_that_were_released():
    assert todays() == Path(__file__).with_name("api.txt").read_text("utf-8").splitlines()


def test_a_face_is_loaded_when_it_is_named_and_a_star_leaves_torch_alone():
    script = """
import sys, tilewright as tw
print(any(f"tilewright.{name}" in sys.modules for name in ("bench", "blas", "fusion", "ir")), tw.ir.f16)
from tilewright import *
print("torch" in sys.modules)
"""
    assert run_python(script).split() == ["False", "f16", "False"]


if __name__ == "__main__":
    print("\n".join(todays()))

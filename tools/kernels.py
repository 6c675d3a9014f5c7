"""Write the assembly of a fixed sample of kernels into a folder, to show that a refactor changes none. Needs no GPU.

python tools/kernels.py /tmp/before     # on one commit; name targets after the folder to take only those
python tools/kernels.py /tmp/after      # on the other
diff -r /tmp/before /tmp/after
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.targets import assembling_target
from tilewright.targets.launch import Schedule

TARGETS = ("sm_90", "sm_80", "gfx942", "gfx1100", "avx512", "avx2")
f16, bf16, f32, f64, e4m3 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e4m3fn
Calls = Iterator[tuple[str, Callable[[], object]]]


def zeros(dtype: Any, *shape: int) -> np.ndarray:
    return np.zeros(shape, dtype)


def products(target: str) -> Calls:
    """The first of each family that supports a product, and then the model's choice for other types and epilogues."""
    matmul, families = partial(tw.matmul, target=target), set()
    for a, b in (
        (zeros(bf16, 512, 256), zeros(bf16, 512, 256).T),
        (zeros(f32, 4, 256), zeros(f32, 256, 512)),
        (zeros(f32, 4, 256), zeros(f32, 512, 256).T),
        (zeros(f32, 4096, 4, 4), zeros(f32, 4096, 4, 4)),
    ):
        for name in sorted(each.name for each in tw.instances(a, b, target=target)):
            if (family := re.sub(r"_(w?\d[^_]*|pair.|swapped)", "", name)) not in families:
                families.add(family)
                yield f"matmul_{name}", partial(matmul, a, b, instance=name)
    a, c, bias = zeros(f16, 256, 256), zeros(f16, 256, 256), zeros(f16, 256)
    yield "matmul_epilogue", partial(matmul, a.T, a, alpha=2, c=c, beta=0.5, bias=bias, activation="gelu")
    yield "matmul_odd_split_k", partial(matmul, zeros(f32, 33, 4099), zeros(f32, 4099, 35), split_k=4)
    for dtype in (f64, np.complex64, np.int8):
        yield f"matmul_{np.dtype(dtype).name}", partial(matmul, zeros(dtype, 128, 256), zeros(dtype, 128, 256).T)
    scaled = tw.Quantized(zeros(e4m3, 256, 256), zeros(f32, 2, 2), (128, 128))
    yield "matmul_block_scaled", partial(matmul, scaled, scaled.T)


def hopper(target: str) -> Calls:
    """Each mainloop, tile scheduler and way to store."""
    scaled = tw.Quantized(zeros(e4m3, 512, 256), zeros(f32, 512, 2), (1, 128))
    for name, dtype, layout in (
        ("hopper_128x256_pairm", bf16, "NT"),
        ("hopper_128x64", f16, "NT"),
        ("hopper_192x192_swapped", bf16, "TN"),
        ("hopper_128x128_pingpong_pairn", np.int8, "NT"),
        ("hopper_128x128", f32, "NT"),
        ("hopper_128x256", e4m3, "NT"),
        ("hopper_128x128", f64, "TN"),
        ("hopper_128x128", np.complex128, "NT"),
        ("hopper_sliced_64x128", f32, "NN"),
        ("hopper_sliced_64x16", bf16, "NT"),
    ) * (target == "sm_90"):
        a, b = (zeros(dtype, 512, 512) if letter == "N" else zeros(dtype, 512, 512).T for letter in layout)
        yield f"{name}_{np.dtype(dtype).name}", partial(tw.matmul, a, b, instance=name, target=target)
    for name in ("hopper_128x64", "hopper_sliced_64x64") * (target == "sm_90"):
        yield f"{name}_scaled", partial(tw.matmul, scaled, scaled.T, instance=name, target=target)


def graphs(target: str) -> Calls:
    def chain(x: Any, row: Any, scale: Any) -> Any:
        return tw.ops.tanh(x * scale + row), (x / 3).astype("e4m3", seed=7)

    def swiglu(x: Any, gate: Any, up: Any) -> Any:
        return tw.ops.silu(x @ gate) * (x @ up)

    def two_results(x: Any, w: Any, row: Any) -> Any:
        return (y := x @ w + row), tw.ops.where(y > 0, y, x)

    fuse, x, row = partial(tw.fuse, target=target), zeros(bf16, 64, 64), zeros(bf16, 64)
    yield "fuse_chain", partial(fuse(chain), x, row, 0.5)
    yield "fuse_turned", partial(fuse(lambda a, b: (a.T + b) >> 1), zeros(np.int32, 64, 64), zeros(np.int8, 64, 64))
    yield "fuse_tiled", partial(fuse(lambda a, b: a + b, tiling=tw.Tiling((16, 8), (4, 4), ["a"])), x, x)
    yield "fuse_swiglu", partial(fuse(swiglu), x, x, x)
    yield "fuse_two_results", partial(fuse(two_results), x, x, row)


def others(target: str) -> Calls:
    x, features = zeros(bf16, 256, 256), zeros(f16, 64, 27, 128)
    yield "quantize_rows", partial(tw.quantize, x, "e4m3", block=(1, -1), target=target)
    yield "quantize_mx", partial(tw.quantize, x, "e2m1", block=(1, 32), scale_dtype="e8m0", target=target)
    yield (
        "dequantize",
        partial(tw.Quantized(zeros(np.int8, 256, 256), zeros(f32, 1, 1), None).dequantize, target=target),
    )
    yield "interaction", partial(tw.dot_interaction, features, target=target)
    yield "interaction_backward", partial(tw.dot_interaction_backward, features, zeros(f16, 64, 479), target=target)


def write(folder: Path, name: str) -> None:
    """The calls run on a target that records its launches and starts none."""
    target, texts = assembling_target(name), list[str]()

    def prepare(schedule: Schedule, *_: object) -> Callable[..., None]:
        for launch in schedule.launches:
            texts.append(f"// {launch.groups} groups of {launch.kernel.threads}, in clusters of {launch.cluster}")
            texts.append(target.assembly(launch.kernel))
        return lambda values, stream: None

    target.prepare = prepare
    (folder / name).mkdir(parents=True, exist_ok=True)
    with mock.patch("tilewright.targets.running_target", return_value=target):
        for calls in (products, hopper, graphs, others):
            for title, call in calls(name):
                texts.clear()
                call()
                assert texts, f"{title} compiled nothing on {name}"
                (folder / name / f"{title}.s").write_text("\n".join(texts))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_TUNING_DIR"]:  # so that the model alone chooses
        for each in sys.argv[2:] or TARGETS:
            write(Path(sys.argv[1]), each)

"""tw.save and tw.load."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from weights import SCHEMES, assert_same_bits, assert_values, prepacked, weight

import tilewright as tw
from tilewright.products.weights import files

from quantized import to_host
from support import CUPY_GPU, TORCH_GPU, bf16, f32, normal, on

FORMAT_1 = Path(__file__).with_name("weights_format_1.safetensors")


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_every_scheme_and_plain_arrays_come_back_bit_for_bit(library, tmp_path):
    pytest.importorskip(library)
    weights = {name: weight(name, (6, 128))[0].T for name in SCHEMES}
    plain = {"bias": normal((5, 3), bf16).T, "step": np.array(7, np.int32), "none": np.ones((0, 2), f32)}
    tw.save(tmp_path / "first", weights | plain)
    tw.save(tmp_path / "second", tw.load(tmp_path / "first", library, "cpu"))
    loaded = tw.load(tmp_path / "second")
    assert loaded.keys() == (weights | plain).keys()
    for name, q in weights.items():
        assert_same_bits(loaded[name], q)
    for name, array in plain.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


@on("sim:sm_80", TORCH_GPU, CUPY_GPU)
def test_a_prepacked_weight_is_saved_unpacked_with_its_order(backend, tmp_path):
    (q, values), path = weight("nvfp4", (6, 48)), tmp_path / "w.safetensors"
    tw.save(path, {"w": prepacked(backend, q, order=range(47, -1, -1)).T})
    with safe_open(path, "pt") as file:
        np.testing.assert_array_equal(file.get_tensor("w.data"), q.data)
        np.testing.assert_array_equal(to_host(file.get_tensor("w.scale"), np.uint8), q.scale.view(np.uint8))
    loaded = tw.load(path, *([backend.name, "cuda:0"] if backend.is_gpu else []))["w"]
    assert loaded.is_prepacked
    assert_values(loaded.T, values[:, ::-1])


def test_a_file_of_format_1_still_opens():
    loaded = tw.load(FORMAT_1)
    np.testing.assert_array_equal(loaded["gptq"].dequantize(), [[1.5, 1, 0.5, 0], [12, 10, 8, 6]])
    np.testing.assert_array_equal(loaded["nvfp4"].dequantize(), np.tile([3, -0.25], (1, 8)))
    np.testing.assert_array_equal(loaded["bias"], np.array([1, 2], bf16), strict=True)


def rewritten(path, change):
    with safe_open(FORMAT_1, "pt") as file:
        content = json.loads(file.metadata()["tilewright"])
        tensors = {name: file.get_tensor(name).numpy() for name in file.offset_keys() if name.startswith("gptq")}
    del content["quantized"]["nvfp4"]
    change(content, tensors)
    save_file(tensors, path, {"tilewright": json.dumps(content)})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-1]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: torch.save({}, path), "no safetensors file"),
        (lambda path: save_file({"w": np.ones(2)}, path), "tw.save did not write it"),
        (lambda path: save_file({}, path, {"tilewright": "[1"}), "its metadata is damaged"),
        (lambda path: rewritten(path, lambda content, _: content.update(format=2)), "has format 2.*upgrade"),
        (lambda path: rewritten(path, lambda _, tensors: tensors.pop("gptq.zero")), "it lacks 'gptq.zero'"),
        (lambda path: rewritten(path, lambda _, tensors: tensors["gptq.order"].fill(9)), "'gptq' .* order must hold"),
    ],
)
def test_a_bad_file_is_named(write, message, tmp_path):
    write(path := tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match=f"cannot load .*{message}") as raised:
        tw.load(path)
    assert str(path) in str(raised.value)


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(_tensors, draft, _metadata):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    tw.save(path := tmp_path / "w", {"x": np.ones(2)})
    path.chmod(0o640)
    tw.save(path, {"x": np.ones(3)})
    with pytest.raises(ValueError, match=r"the name 'w\.scale' is taken"):
        tw.save(path, {"w": weight("int8", (2, 2))[0], "w.scale": np.ones(2)})
    monkeypatch.setattr(files, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tw.save(path, {"x": np.ones(4)})
    assert ([*tmp_path.iterdir()], tw.load(path)["x"].size, path.stat().st_mode & 0o777) == ([path], 3, 0o640)

"""`tilewright check`, and the files that it reads."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tilewright.check import files

from commands import run, run_json
from support import bf16, e4m3, f32, factors, normal


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = factors(20, 30, 40, f32)
    for name, array in (("a", a), ("b", np.asfortranarray(b)), ("result", a @ b), ("short", a[:, :32] @ b[:32])):
        np.save(name, array)
    np.savez_compressed("all", a=a, b=b, result=a @ b, nan=a @ b * np.nan)
    save_file({"a": torch.from_numpy(a), "b": torch.from_numpy(b)}, "two.safetensors", {"note": "text"})
    return a, b


@pytest.mark.parametrize("names", ["a.npy b.npy result.npy", "all.npz", "two.safetensors all.npz:b result.npy"])
def test_a_right_result_exits_0(names):
    assert run(f"check {names}").stdout.startswith("right: all 600 elements")


def test_a_wrong_result_exits_1_and_is_drawn():
    assert "dropped k" in run("check a.npy b.npy short.npy --heat-map map.svg", 1).stdout
    assert "<svg" in Path("map.svg").read_text()
    content = run_json("check all.npz all.npz all.npz:nan", 1)
    assert (content["right"], content["wrong"], content["worst"]["got"]) == (False, 600, "nan")
    assert list(content["patterns"]) == ["never written"]


def test_the_epilogue_and_the_layout_are_flags(saved):
    (a, b), c, bias = saved, normal((20, 30), f32), normal((30,), f32)
    np.savez("layer", a=a, b=b.T, c=c, bias=bias, result=np.maximum(2 * a @ b - c + bias, 0))
    flags = "layer.npz --layout nt --alpha 2 --c layer.npz --bias layer.npz --activation relu"
    assert run_json(f"check {flags} --beta -1")["right"]
    assert not run_json(f"check {flags}", 1)["right"]


def test_narrow_types_are_read_from_safetensors_and_named_for_npy():
    a, b = factors(20, 30, 40, e4m3)
    result = (a.astype(f32) @ b.astype(f32)).astype(bf16)
    tensors = {"a": a, "b": b, "result": result}
    save_file(
        {name: torch.from_numpy(x.astype(f32)).to(getattr(torch, x.dtype.name)) for name, x in tensors.items()},
        "narrow.safetensors",
    )
    np.savez("narrow", **tensors)
    assert run_json("check narrow.safetensors")["right"]
    assert run_json("check narrow.npz --dtype e4m3 --out-dtype bf16")["right"]
    assert "--out-dtype" in run("check narrow.npz --dtype e4m3", 2).stderr


def test_each_type_is_found_among_the_other_tensors_of_a_safetensors_file():
    names = "float64 float32 float16 bfloat16 complex64 int8 int32"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    values = {name: (normal((3, 5), f32) * 9).astype(name) for name in names.split()}
    tensors = {name: torch.from_numpy(x.view(np.uint8)).view(getattr(torch, name)) for name, x in values.items()}
    others = {"mask": torch.ones(7, dtype=torch.bool), "ids": torch.arange(3), "empty": torch.ones(0, 2)}
    others["packed"] = torch.ones(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(tensors | others, "mixed.safetensors")
    for name, x in values.items():
        np.testing.assert_array_equal(files.load("mixed.safetensors", name), x, strict=True)
    assert files.load("mixed.safetensors:empty", "").shape == (0, 2)
    with pytest.raises(ValueError, match=r"cannot read mixed\.safetensors: the tensor .*bool"):
        files.load("mixed.safetensors:mask", "")


def test_e5m2_is_read_although_numpy_cannot_load_what_it_saved():
    a, b = factors(20, 30, 40, ml_dtypes.float8_e5m2)
    np.save("a", a)
    np.savez_compressed("rest", b=b, result=a.astype(f32) @ b.astype(f32))
    assert run_json("check a.npy rest.npz rest.npz --dtype e5m2")["right"]


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled():
    np.save("objects", np.array([Tripwire()]))
    np.savez("objects", np.array([Tripwire()]))
    Path("plain.pkl").write_bytes(pickle.dumps(Tripwire()))
    torch.save(Tripwire(), "model.pt")
    for name in ("objects.npy", "objects.npz", "plain.pkl", "model.pt"):
        assert f"cannot read {name}" in run(f"check {name} b.npy result.npy", 2).stderr
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.npy b.npy", "got 2 files"),
        ("a.npy b.npy gone.npy", "gone.npy: No such file"),
        pytest.param(f"a.npy b.npy {'x' * 300}", "name too long", id="long name"),
        ("a.npy b.npy .", "not a regular file"),
        ("a.npy", "holds one array"),
        ("two.safetensors", "no array 'result': name one of its own (a, b)"),
        ("a.npy:x b.npy result.npy", "without a name"),
        ("b.npy b.npy result.npy", "do not match"),
        ("all.npz --alpha two", "--alpha is 'two'"),
        ("all.npz --layout XY", "unknown layout"),
        ("all.npz --heat-map map.doc", "cannot draw"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(line, message):
    assert message in run(f"check {line}", 2).stderr


@pytest.mark.filterwarnings("ignore")  # NumPy's, about old spellings that a damaged header comes to have
@pytest.mark.parametrize("name", ["a.npy", "all.npz", "two.safetensors"])
def test_a_damaged_file_is_read_or_refused_by_name(name):
    whole, rng, refusals = Path(name).read_bytes(), np.random.default_rng(0), []
    for attempt in range(150):
        content = bytearray(whole if attempt % 5 else whole[: rng.integers(len(whole))])
        for at in rng.integers(-200, 130, 2) if attempt % 5 else ():
            content[at] = rng.integers(256) if attempt % 2 else rng.choice(list(b"09-[]{}(),'\" "))
        Path("damaged").write_bytes(content)
        try:
            assert isinstance(files.load("damaged", "a"), np.ndarray)
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(each.startswith("cannot read damaged") for each in refusals)

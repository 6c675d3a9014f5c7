"""Wrong calls get an error that names the argument, and leave `out` as it was."""

import numpy as np
import pytest

import tilewright as tw

from support import f32, f64, poisoned

A, B = np.ones((4, 5), f32), np.ones((5, 6), f32)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": B.T}, ValueError, "a's 5 columns do not match b's 6 rows: transpose"),
        ({"a": np.ones((2, 4, 5), f32), "b": np.ones((3, 5, 6), f32)}, ValueError, "batch dimensions .* broadcast"),
        ({"a": np.array(1, f32)}, ValueError, "a is a scalar"),
        ({"a": A.tolist()}, TypeError, "a must be a NumPy, torch, CuPy, JAX or DLPack array, not list"),
        ({"b": None}, TypeError, "b must be a NumPy"),
        ({"b": B.astype(np.int64)}, TypeError, "b has the unsupported type int64: use f16"),
        ({"b": B.astype(object)}, TypeError, "b has the unsupported type object"),
        ({"b": np.ma.masked_array(B)}, TypeError, "b is a masked array"),
        ({"out": poisoned((6, 4), f32)}, ValueError, r"out has shape \(6, 4\), but the result's is \(4, 6\)"),
        ({"out": read_only(poisoned((4, 6), f32))}, ValueError, "out is read-only"),
        ({"out": np.lib.stride_tricks.as_strided(poisoned(9, f32), (4, 6), (4, 4))}, ValueError, "share memory"),
        ({"out_dtype": f64}, TypeError, "out holds f32 but out_dtype is f64"),
        ({"out_dtype": "int16"}, TypeError, "out_dtype has the unsupported type int16"),
        ({"beta": 2}, ValueError, "beta scales c, which is missing"),
        ({"c": np.ones(4, f32)}, ValueError, r"c has shape \(4,\), which does not broadcast"),
        ({"bias": np.ones((2, 4, 6), f32)}, ValueError, "bias has shape"),
        ({"alpha": np.ones(2, f32)}, ValueError, "alpha must be a single number"),
        ({"alpha": None}, TypeError, "alpha must be a number"),
        ({"alpha": "2"}, TypeError, "alpha must be"),
        ({"alpha": 1j}, TypeError, "alpha is complex but the result is f32"),
        ({"b": B.astype(np.complex64)}, TypeError, "b is complex but the result is f32"),
        ({"c": np.ones(6, np.complex64)}, TypeError, "c is complex but the result is f32"),
        ({"b": B.astype(np.uint8)}, TypeError, "b has the unsupported type uint8"),
        ({"a": A.astype(np.int32)}, TypeError, "a has the unsupported type int32"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh': use one of relu, gelu"),
        ({"activation": ["relu"]}, ValueError, "unknown activation"),
        ({"math": "exact"}, ValueError, "unknown math mode 'exact'"),
        ({"split_k": 0}, ValueError, "split_k must be at least 1"),
        ({"split_k": 2.5}, TypeError, "split_k must be a whole number"),
        ({"split_k": A}, TypeError, "split_k must be a whole number"),
        ({"batch_invariant": "no"}, TypeError, "batch_invariant must be True or False"),
        ({"activation": A}, ValueError, "unknown activation"),
        ({"instance": 3}, TypeError, "instance must be one of tw.instances"),
        ({"target": "tpu"}, ValueError, "unknown target 'tpu': use 'cpu'"),
        ({"target": "sim:gfx000"}, ValueError, "'sim:' with one of sm_80"),
        ({"target": "cuda:0"}, ValueError, "these are on cpu: move them"),
        ({"stream": 0}, ValueError, "stream is for arrays on a GPU"),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else "",
)
def test_a_wrong_argument_is_named(arguments, error, message):
    call = {"a": A, "b": B, "out": poisoned((4, 6), f32), **arguments}
    with pytest.raises(error, match=message):
        tw.matmul(call.pop("a"), call.pop("b"), **call)
    assert np.isnan(call["out"]).all()
    assert (tw.matmul(A, B) == 5).all()

"""The native handlers: their structs against XLA's header, and the GPU's handler under a stand-in for XLA."""

import ctypes
import json
import shutil
import subprocess
from ctypes import addressof, c_int64
from pathlib import Path

import jax
import numpy as np
import pytest

import tilewright as tw
from tilewright.arrays.view import CPU
from tilewright.jax import _abi as abi
from tilewright.jax import _calls
from tilewright.targets.host.functions import address_of

from support import assert_product, f32, factors, poisoned

pytestmark = pytest.mark.usefixtures("small_tiles")
RENAMED = {"_Extension_Base": "_InternalExtension", "_GetMessage": "_GetDetails", "ExecutionContext": "InvokeContext"}


def test_every_member_lies_where_jaxlibs_header_has_it():
    if not (compiler := shutil.which("cc")):
        pytest.skip("there is no C compiler")
    facts = [
        f"XLA_FFI_API_MAJOR == {abi.MAJOR_VERSION} && XLA_FFI_API_MINOR >= {abi.MINOR_VERSION}",
        f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_INTERNAL == {abi.INTERNAL_ERROR}",
    ]
    for name, struct in abi.STRUCTS.items():
        for member, kind in struct._fields_:
            facts.append(f"offsetof(XLA_FFI_{name}, {member}) == {getattr(struct, member).offset}")
            facts.append(f"sizeof(((XLA_FFI_{name} *)0)->{member}) == {ctypes.sizeof(kind)}")
        if name.endswith(("_Args", "_Version")):
            facts.append(f"XLA_FFI_{name}_STRUCT_SIZE == {abi.size_of(struct)}")
    if "InvokeContext" in Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text():  # it has renamed these
        for old, new in RENAMED.items():
            facts = [each.replace(old, new) for each in facts]
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'static_assert({each}, "{each}");\n' for each in facts)
    command = [compiler, "-x", "c", "-include", "assert.h", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-"]
    run = subprocess.run(command, input=source, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr


class Xla:
    """Calls the GPU's handler as XLA does for device 3, on arrays in host memory."""

    def __init__(self):
        self.errors, function = [], ctypes.CFUNCTYPE(c_int64, c_int64)
        self._functions = {
            "Error_Create": function(self._note_error),
            "Stream_Get": function(lambda at: setattr(abi.GET_STREAM.from_address(at), "stream", 77) or 0),
            "DeviceOrdinal_Get": function(
                lambda at: setattr(abi.GET_ORDINAL.from_address(at), "device_ordinal", 3) or 0
            ),
        }
        self._api = abi.API(**{f"XLA_FFI_{name}": address_of(each) for name, each in self._functions.items()})

    def _note_error(self, at):
        self.errors.append(ctypes.string_at(abi.CREATE_ERROR.from_address(at).message).decode())
        return 1

    def call(self, call, *arrays):
        buffers = [abi.BUFFER(data=each.ctypes.data) for each in arrays]
        pointers = (c_int64 * len(arrays))(*map(addressof, buffers))
        text, key = ctypes.create_string_buffer(call.encode()), c_int64(_calls._key(call))
        span, scalar = abi.BYTE_SPAN(addressof(text), len(call)), abi.SCALAR(value=addressof(key))
        attributes, frame = (c_int64 * 2)(addressof(span), addressof(scalar)), abi.CALL_FRAME(api=addressof(self._api))
        frame.args.size, frame.args.args = len(arrays) - 1, addressof(pointers)
        frame.rets.size, frame.rets.rets = 1, addressof(pointers) + 8 * (len(arrays) - 1)
        frame.attrs.size, frame.attrs.attrs = 2, addressof(attributes)
        return ctypes.CFUNCTYPE(c_int64, c_int64)(_calls.PLANS.on_gpu)(addressof(frame))


def described(a, b, format=_calls.FORMAT):
    arrays = {"a": ("float32", a.shape, False), "b": ("float32", b.shape, False)}
    return json.dumps({"format": format, "op": "matmul", "arrays": arrays, "options": [None]})


@pytest.mark.parametrize("k", [5, 40_000], ids=["at once", "through Python, for its workspace"])
def test_the_gpus_handler_plans_for_its_device_once_and_launches(monkeypatch, k):
    xla, ordinals, (a, b) = Xla(), [], factors(16, 24, k, f32)
    monkeypatch.setattr(_calls, "_device", lambda ordinal: ordinals.append(ordinal) or CPU)
    for _ in range(2):
        out = poisoned((16, 24), f32)
        assert xla.call(described(a, b), a, b, out) == 0, xla.errors
        assert_product(out, a, b)
    assert ordinals == [3]


def test_a_failure_reaches_xla_as_a_message_and_nothing_is_written(monkeypatch):
    xla, (a, b), out = Xla(), factors(3, 4, 5, f32), poisoned((3, 4), f32)
    monkeypatch.setattr(_calls, "_device", lambda ordinal: CPU)
    assert xla.call(described(a, b, format=2), a, b, out) == 1
    assert xla.call(described(a, b), a, out) == xla.call(described(a, b), a, b.ravel()[1:], out) == 1
    assert "has format 2" in xla.errors[0]
    assert all("buffers that it did not plan for" in each for each in xla.errors[1:])
    assert np.isnan(out).all()


def test_an_executable_that_another_process_traced_is_planned_when_it_runs(monkeypatch):
    a, b = factors(7, 4, 5, f32)
    with monkeypatch.context() as patch:
        patch.setattr(_calls.PLANS, "plan", lambda *_: None)
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("tilewright")]
        exported = jax.export.export(jax.jit(tw.jax.matmul), disabled_checks=unchecked)(a, b)
    assert_product(np.asarray(exported.call(a, b)), a, b)

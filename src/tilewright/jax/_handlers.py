"""The native functions that XLA calls. They come to Python only to plan a call, or for a GPU's first workspace.

A custom call has two attributes: `call`, which describes it, and `key`, a digest of that. Neither means anything to one
process alone, so executables can be cached and exported. On the CPU, workgroups are shared with XLA's own threads.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from tilewright.arrays.dtypes import i32, i64
from tilewright.arrays.view import ALIGNMENT
from tilewright.builder import Pointer, Value
from tilewright.jax import _abi as abi
from tilewright.targets.host.functions import WORD, Function
from tilewright.targets.host.jobs import JOB_BYTES
from tilewright.targets.host.machine import SCRATCH_BYTES
from tilewright.targets.launcher.table import FREE, VALUE_WORDS, Header, fields_of

BUCKETS, ON_CPU = 1024, -1  # the second stands for a GPU's ordinal
_LINE, _HUGE_PAGE = 128, 2 << 20
# A launch on XLA's threads. Each counter has a cache line, and the last thread to let go of it frees it.
_LAUNCH, _CLAIMED, _FINISHED, _HOLDERS = ("kernel", "arguments", "groups"), _LINE, 2 * _LINE, 3 * _LINE


class Environment(ctypes.Structure):
    """What the handlers call, and the plans that they find. Python's two functions return a message, or null."""

    _LIBC = "aligned_alloc", "free", "pthread_getspecific", "pthread_setspecific", "sched_yield"
    _WORDS = *_LIBC, "scratch_key", "run", "launch", "enqueue", "share", "assist", "drain", "plan", "recover"
    _fields_ = (*((name, ctypes.c_int64) for name in (*_WORDS, "malformed", "exhausted", "buckets")),)


class Planned(ctypes.Structure):
    """A link of a bucket's chain."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("key", "ordinal", "next", "table", "helpers"))


def attach(k: Function, environment: Value) -> Value:
    holder = ir.GlobalVariable(k.module, environment.ir.type, "environment")
    holder.linkage, holder.initializer = "internal", k.index(0).ir
    k.ir.store(environment.ir, holder)
    return environment


def _environment(k: Function) -> SimpleNamespace:
    return k.row(Value(k, k.ir.load(k.module.globals["environment"]), i64), fields_of(Environment))


def _member(k: Function, address: Value, struct: Any, path: str) -> Pointer:
    for name in path.split("."):
        address, struct = address + getattr(struct, name).offset, dict(struct._fields_)[name]
    return k.at(address, i32 if struct is ctypes.c_int32 else i64)


def _get(k: Function, address: Value, struct: Any, path: str) -> Value:
    return _member(k, address, struct, path).load().to(i64)


def _ask(k: Function, frame: Value, function: str, struct: Any, *members: Value | int) -> tuple[Value, Value]:
    """Call XLA. It gives an error or null, and the arguments, which hold any answer."""
    arguments = k.on_stack(abi.size_of(struct), 0, *members)
    address = _get(k, _get(k, frame, abi.CALL_FRAME, "api"), abi.API, f"XLA_FFI_{function}")
    return k.invoke(address, arguments, result=i64), arguments


def error(k: Function, frame: Value, message: Value) -> Value:
    return _ask(k, frame, "Error_Create", abi.CREATE_ERROR, message, abi.INTERNAL_ERROR)[0]


def _fail_if(k: Function, condition: Value, frame: Value, message: Value) -> None:
    with k.when(condition):
        k.return_if(condition, k.invoke("error", frame, message))


def _answer_for_metadata(k: Function, frame: Value) -> None:
    """XLA asks at registration. We claim no traits, so it keeps our calls out of its CUDA graphs."""
    with k.when((extension := _get(k, frame, abi.CALL_FRAME, "extension_start")) != 0):  # noqa: SIM117
        with k.when(is_asked := _get(k, extension, abi.EXTENSION, "type") == abi.METADATA_EXTENSION):
            theirs = _get(k, _get(k, frame, abi.CALL_FRAME, "api"), abi.API, "api_version.minor_version")
            answers: dict[str, Value | int] = {
                "api_version.struct_size": abi.size_of(abi.VERSION),
                "api_version.extension_start": 0,
                "api_version.major_version": abi.MAJOR_VERSION,
                "api_version.minor_version": k.minimum(theirs, abi.MINOR_VERSION).to(i32),
                "traits": 0,
            }
            for path, answer in answers.items():
                _member(k, _get(k, extension, abi.WITH_METADATA, "metadata"), abi.METADATA, path).store(answer)
            k.return_if(is_asked, 0)


def find(k: Function, key: Value, ordinal: Value) -> Value:
    link = k.variable((k.at(_environment(k).buckets) + (key & BUCKETS - 1)).load())
    with k.loop_while(lambda: link.value != 0):
        planned = k.row(link.value, fields_of(Planned))
        k.return_if((planned.key == key) & (planned.ordinal == ordinal), link.value)
        link.value = planned.next
    return k.index(0)


def _planned(k: Function, frame: Value, ordinal: Value) -> Value:
    environment, attributes = _environment(k), k.at(_get(k, frame, abi.CALL_FRAME, "attrs.attrs"))
    _fail_if(k, _get(k, frame, abi.CALL_FRAME, "attrs.size") != 2, frame, environment.malformed)
    call, key = attributes.load(), k.at(_get(k, (attributes + 1).load(), abi.SCALAR, "value")).load()  # by their names
    with k.when(k.invoke("find", key, ordinal) == 0):
        text = (_get(k, call, abi.BYTE_SPAN, name) for name in ("ptr", "len"))
        message = k.invoke(environment.plan, *text, ordinal, result=i64)
        _fail_if(k, message != 0, frame, message)
    _fail_if(k, (found := k.invoke("find", key, ordinal)) == 0, frame, environment.malformed)
    return found


def _values(k: Function, frame: Value, header: SimpleNamespace, alignment: int) -> Value:
    """The addresses of the arguments and then of the results, as the launcher takes them."""
    counts = [_get(k, frame, abi.CALL_FRAME, f"{name}.size") for name in ("args", "rets")]
    _fail_if(k, counts[0] + counts[1] != header.slots, frame, _environment(k).malformed)
    values = k.stack((header.slots + 2) * (VALUE_WORDS * WORD))
    for word in k.range(0, (header.slots + 2) * VALUE_WORDS):
        (k.at(values) + word).store(0)
    for name, first, count in (("args", k.index(0), counts[0]), ("rets", counts[0], counts[1])):
        for number in k.range(0, count):
            buffer = (k.at(_get(k, frame, abi.CALL_FRAME, f"{name}.{name}")) + number).load()
            (k.at(values) + (first + number) * VALUE_WORDS).store(data := _get(k, buffer, abi.BUFFER, "data"))
            _fail_if(k, data & alignment - 1 != 0, frame, _environment(k).malformed)
    return values


def on_gpu(k: Function, frame: Value) -> Value:
    _answer_for_metadata(k, frame)
    environment, context, answers = _environment(k), _get(k, frame, abi.CALL_FRAME, "ctx"), []
    for function, struct in (("DeviceOrdinal_Get", abi.GET_ORDINAL), ("Stream_Get", abi.GET_STREAM)):
        failure, arguments = _ask(k, frame, function, struct, context, 0)
        k.return_if(failure != 0, failure)
        answers.append(_get(k, arguments, struct, fields_of(struct)[-1]))
    ordinal, stream = answers
    table = k.row(planned := _planned(k, frame, ordinal), fields_of(Planned)).table
    values = _values(k, frame, k.row(table, Header._fields), ALIGNMENT)
    with k.when((status := k.invoke(environment.launch, table, values, stream, result=i64)) != 0):
        message = k.invoke(environment.recover, planned, status, values, stream, result=i64)
        _fail_if(k, message != 0, frame, message)
    return k.index(0)


def own_scratch(k: Function, key: Value) -> Value:
    """This thread's, or null."""
    environment = _environment(k)
    scratch = k.invoke(environment.pthread_getspecific, key, result=i64)
    k.return_if(scratch != 0, scratch)
    scratch = k.invoke(environment.aligned_alloc, _HUGE_PAGE, SCRATCH_BYTES, result=i64)
    k.invoke(environment.pthread_setspecific, key, scratch)
    return scratch


def on_cpu(k: Function, frame: Value) -> Value:
    _answer_for_metadata(k, frame)
    environment, planned = _environment(k), k.row(_planned(k, frame, k.index(ON_CPU)), fields_of(Planned))
    values = _values(k, frame, header := k.row(planned.table, Header._fields), 1)
    _fail_if(k, (scratch := k.invoke("own_scratch", _environment(k).scratch_key)) == 0, frame, environment.exhausted)
    size, counted = (k.ceil_div(each, _LINE) * _LINE for each in (header.workspace_bytes, header.counter_bytes))
    memory = k.invoke(environment.aligned_alloc, _LINE, size + counted + _LINE, result=i64)
    _fail_if(k, memory == 0, frame, environment.exhausted)
    for offset in k.range(size, size + counted, WORD):
        k.at(memory + offset).store(0)
    for slot, address in enumerate((memory, memory + size)):
        (k.at(values) + (header.slots + slot) * VALUE_WORDS).store(address)
    host_stream = k.on_stack(FREE, k.on_stack(frame, planned.helpers), scratch, environment.share)
    k.invoke(environment.enqueue, planned.table, values, host_stream)
    k.invoke(environment.free, memory)
    return k.index(0)


def share(k: Function, job: Value, scratch: Value, kernel: Value, arguments: Value, groups: Value) -> Value:
    """Takes the place of `jobs.runtime().run`. It waits for no helper that has not claimed a group."""
    environment, call, size = _environment(k), k.row(job, ("frame", "helpers")), _HOLDERS + _LINE
    heap = k.invoke(environment.aligned_alloc, _LINE, size, result=i64)
    launch, helpers = k.select(heap != 0, heap, k.stack(size)), k.maximum(k.minimum(call.helpers, groups - 1), 0)
    helpers = k.select(heap != 0, helpers, 0)
    for place, word in enumerate((kernel, arguments, groups)):
        k.at(launch + place * WORD).store(word)
    for offset, word in ((_CLAIMED, k.index(0)), (_FINISHED, k.index(0)), (_HOLDERS, helpers + 1)):
        k.at(launch + offset).store(word)
    for _ in k.range(0, helpers):
        task = _get(k, call.frame, abi.CALL_FRAME, "ctx"), environment.assist, launch
        with k.when((failure := _ask(k, call.frame, "ThreadPool_Schedule", abi.SCHEDULE, *task)[0]) != 0):
            _ask(k, call.frame, "Error_Destroy", abi.DESTROY_ERROR, failure)  # it has no threads to lend
            _let_go(k, launch)
    _take_part(k, launch, scratch)
    with k.loop_while(lambda: k.at(launch + _FINISHED).atomic_add(0) < groups):
        k.invoke(environment.sched_yield)
    with k.when(heap != 0):
        _let_go(k, launch)
    return k.index(0)


def assist(k: Function, launch: Value) -> Value:
    with k.when((scratch := k.invoke("own_scratch", _environment(k).scratch_key)) != 0):
        _take_part(k, launch, scratch)
    _let_go(k, launch)
    return k.index(0)


def _take_part(k: Function, launch: Value, scratch: Value) -> None:
    """XLA's threads flush subnormals. `drain` runs as the one group of a job of its own, which sets the mode."""
    job, environment = k.on_stack(*[0] * (JOB_BYTES // WORD)), _environment(k)
    k.invoke(environment.run, job, scratch, environment.drain, launch, 1)


def _let_go(k: Function, launch: Value) -> None:
    with k.when(k.at(launch + _HOLDERS).atomic_add(-1) == 1):
        k.invoke(_environment(k).free, launch)


def drain(k: Function, of_launch: Value, scratch: Value, _group: Value, _groups: Value, cancelled: Value) -> Value:
    launch, claimed = k.row(of_launch, _LAUNCH), k.at(of_launch + _CLAIMED)
    group = k.variable(claimed.atomic_add(1))
    with k.loop_while(lambda: group.value < launch.groups):
        k.invoke(launch.kernel, launch.arguments, scratch, group.value, launch.groups, cancelled)
        k.at(of_launch + _FINISHED).atomic_add(1)
        group.value = claimed.atomic_add(1)
    return k.index(0)


FUNCTIONS = (attach, error, find, own_scratch, on_cpu, on_gpu, share, assist, drain)

"""The launcher's functions. They need no Python while they run, and any thread may call them."""

import struct
from types import SimpleNamespace

from tilewright.arrays.dtypes import i32, i64
from tilewright.builder import Value
from tilewright.targets.host.functions import WORD, Function
from tilewright.targets.launch import Hazard
from tilewright.targets.launcher.table import (
    FREE,
    LENT,
    MAP_ARRAYS,
    MAP_RANK,
    STREAMS,
    VALUE_WORDS,
    WITHDRAWN,
    Api,
    Command,
    Header,
    HostStream,
    Map,
    Patch,
    Refusal,
    Station,
    Workspace,
    fields_of,
)

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_ATTRIBUTE_BYTES = 72
_L2_PROMOTION_128B = 2
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*


def launch(k: Function, table: Value, values: Value, stream: Value) -> Value:
    """Make all of a plan's launches, or return a `Refusal` and make none. It may write the last two of the values."""
    header = k.row(table, Header._fields)
    station = k.row(header.station, fields_of(Station))
    for hazard in k.rows(header.end, header.hazards, Hazard._fields):
        distance = _word(k, values, hazard.read) - _word(k, values, hazard.written)
        k.return_if((hazard.low < distance) & (distance < hazard.high) & (distance != hazard.harmless), Refusal.OVERLAP)
    is_cpu, answer = station.api == Api.CPU, k.on_stack(0)

    def ask(function: Value, *arguments: Value) -> Value:
        k.at(answer).store(0)  # the answer may be narrower than a word
        k.return_if(function == 0, Refusal.UNREADY)
        k.return_if(k.invoke(function, *arguments, answer) != 0, Refusal.UNREADY)
        return k.at(answer).load()

    with k.when(is_cpu):
        k.return_if(header.is_brief == 0, Refusal.UNREADY)
        k.return_if(is_cpu, k.invoke("enqueue", table, values, station.host_stream))
    k.return_if(ask(station.current) != station.ours, Refusal.UNREADY)
    with k.when((header.workspace_bytes | header.counter_bytes) != 0):
        k.return_if(ask(station.is_capturing, stream) != 0, Refusal.UNREADY)  # a graph gets a workspace of its own
        stream_id, lease = ask(station.stream_id, stream), header.station + Station.lease.offset
        k.return_if(k.exchange(lease, FREE, LENT) != FREE, Refusal.UNREADY)
        status = _with_workspace(k, header, stream_id, table, values, stream)
        k.exchange(lease, LENT, FREE)
        k.return_if(~is_cpu, status)
    return k.invoke("enqueue", table, values, stream)


def _with_workspace(k: Function, header: SimpleNamespace, stream_id: Value, table: Value, *call: Value) -> Value:
    status, borrowed = k.variable(k.index(Refusal.UNREADY)), call[0] + header.slots * (VALUE_WORDS * WORD)
    address = _word(k, header.station + Station.workspaces.offset, stream_id & (STREAMS - 1))
    with k.when(address != 0):
        space = k.row(address, fields_of(Workspace))
        holds = (space.memory_bytes >= header.workspace_bytes) & (space.counter_bytes >= header.counter_bytes)
        with k.when(holds & (space.stream_id == stream_id)):
            k.at(borrowed).store(space.memory)
            k.at(borrowed + VALUE_WORDS * WORD).store(space.counters)
            status.value = k.invoke("enqueue", table, *call)
            # A launch may have set a counter for one that now never comes to clear it.
            k.at(address + Workspace.counter_bytes.offset).store(0, where=status.value != 0)
    return status.value


def enqueue(k: Function, table: Value, values: Value, stream: Value) -> Value:
    """Make the launches and check nothing. The last two values are the workspace. A CPU has a `HostStream`."""
    header, status = k.row(table, Header._fields), k.variable(k.index(0))
    station = k.row(header.station, fields_of(Station))
    is_cpu, place = station.api == Api.CPU, k.variable(header.end + header.hazards * (WORD * len(Hazard._fields)))
    with k.when(is_cpu):
        k.return_if(k.exchange(stream, FREE, LENT) != FREE, Refusal.UNREADY)
    for _ in k.range(0, header.commands):
        with k.when(status.value == 0):
            status.value = k.invoke("start", header.station, place.value, values, stream)
            command = k.row(place.value, Command._fields)
            place.value = _maps_of(k, command) + command.maps * (WORD * len(Map._fields) + struct.calcsize(MAP_ARRAYS))
    with k.when(is_cpu):
        k.exchange(stream, LENT, FREE)
    return status.value


def start(k: Function, of_station: Value, of_command: Value, values: Value, stream: Value) -> Value:
    """Fill one launch's block of arguments, and hand it to the device."""
    station, command = k.row(of_station, fields_of(Station)), k.row(of_command, Command._fields)
    block = k.stack(command.block_bytes + WORD)
    for offset in k.range(0, command.block_bytes, WORD):
        k.at(block + offset).store(k.at(command.end + offset).load())
    for patch in k.rows(_patches_of(k, command), command.patches, Patch._fields):
        value, wide, narrow = _word(k, values, patch.word), k.at(block + patch.offset), k.at(block + patch.offset, i32)
        with k.when(patch.size == WORD):
            wide.store(wide.load() + value)
        narrow.store(value.to(i32), where=patch.size != WORD)
    place = k.variable(_maps_of(k, command))
    for _ in k.range(0, command.maps):
        tensor = k.row(place.value, Map._fields)
        arrays = [tensor.end + MAP_RANK * before for before in (0, 8, 16, 20)]
        address, options = _word(k, values, tensor.word) + tensor.shift, (0, tensor.swizzle, _L2_PROMOTION_128B, 0)
        status = k.invoke(
            station.encode, block + tensor.offset, tensor.element, tensor.rank, address, *arrays, *options
        )
        k.return_if(status != 0, status)
        place.value = tensor.end + struct.calcsize(MAP_ARRAYS)
    for api, way in ((Api.CUDA, _on_cuda), (Api.HIP, _on_hip)):
        with k.when(is_it := station.api == api):
            k.return_if(is_it, way(k, station.start, command, block, stream))
    host_stream = k.row(stream, fields_of(HostStream))
    run = k.select(host_stream.start != 0, host_stream.start, station.start)
    k.invoke(run, host_stream.job, host_stream.scratch, command.function, block, command.groups)
    return k.index(0)


def _on_cuda(k: Function, launch_ex: Value, command: SimpleNamespace, block: Value, stream: Value) -> Value:
    attributes, count = k.stack(2 * _ATTRIBUTE_BYTES), k.variable(k.index(0))
    for is_wanted, name, members in (
        (command.cluster > 1, _CLUSTER_DIMENSION, (command.cluster, 1, 1)),
        (command.starts_early != 0, _PROGRAMMATIC_STREAM_SERIALIZATION, (1,)),
    ):
        with k.when(is_wanted):
            for place, member in enumerate((name, 0, *members)):
                (k.at(attributes + count.value * _ATTRIBUTE_BYTES, i32) + place).store(k.index(member).to(i32))
            count.value += 1
    shape = (k.index(each).to(i32) for each in (command.groups, 1, 1, command.threads, 1, 1, command.shared_bytes, 0))
    return k.invoke(
        launch_ex, k.on_stack(*shape, stream, attributes, count.value), command.function, k.on_stack(block), 0
    )


def _on_hip(k: Function, module_launch: Value, command: SimpleNamespace, block: Value, stream: Value) -> Value:
    """The code object says how much LDS it takes."""
    extra = k.on_stack(_BUFFER_POINTER, block, _BUFFER_SIZE, k.on_stack(command.block_bytes), _END)
    return k.invoke(module_launch, command.function, command.groups, 1, 1, command.threads, 1, 1, 0, stream, 0, extra)


def withdraw(k: Function, lease: Value) -> Value:
    """Keep `launch` from what a lease guards, until the lease is freed. False while a launch holds it."""
    return (k.exchange(lease, FREE, WITHDRAWN) != LENT).to(i64)


def _word(k: Function, words: Value, number: Value) -> Value:
    return (k.at(words) + number).load()


def _patches_of(k: Function, command: SimpleNamespace) -> Value:
    address: Value = command.end + k.ceil_div(command.block_bytes, WORD) * WORD
    return address


def _maps_of(k: Function, command: SimpleNamespace) -> Value:
    address: Value = _patches_of(k, command) + command.patches * (WORD * len(Patch._fields))
    return address

"""Launches that keep following each other with the same arguments, as graphs. One costs the host a launch's time."""

import ctypes
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilewright.targets.arguments import Values
from tilewright.targets.cache import Binary
from tilewright.targets.launch import Launch
from tilewright.targets.nvidia.driver import api, check, outside_capture

_REPEATS = 16  # by which a graph would have paid for its making
_MOST_GRAPHS, _MOST_COUNTS = 256, 4096


class Node(NamedTuple):
    launch: Launch
    function: Any
    binary: Binary
    pack: Callable[[Values], bytes]


class Graphs:
    """Those of one device. Callers take turns."""

    def __init__(self, context: Any) -> None:
        self._context, self._counts = context, Counter[Hashable]()
        self.made: dict[Hashable, Any] = {}

    def count(self, key: Hashable, nodes: Sequence[Node], values: Values) -> None:
        """Note a run that had no graph, and make one if it is due."""
        if len(self._counts) >= _MOST_COUNTS:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] < _REPEATS:
            return
        del self._counts[key]
        with outside_capture(self._context), suppress(MemoryError):  # the launches serve as well without
            if len(self.made) >= _MOST_GRAPHS:  # the driver keeps one that is in flight until it ends
                check(api().cuGraphExecDestroy(self.made.pop(next(iter(self.made)))))
            self.made[key] = _instantiate(nodes, values)


def _instantiate(nodes: Sequence[Node], values: Values) -> Any:
    """Node by node: while a stream is captured, it is an error for any other thread to wait for the device."""
    cu = api()
    connect = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # as it is named before CUDA 13
    graph = check(cu.cuGraphCreate(0))
    try:
        handles = [_add(graph, node, values) for node in nodes]
        for earlier, later, node in zip(handles, handles[1:], nodes[1:], strict=False):
            edge = cu.CUgraphEdgeData()
            if node.binary.starts_early:
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            check(connect(graph, [earlier], [later], [edge], 1))
        return check(cu.cuGraphInstantiate(graph, 0))
    finally:
        cu.cuGraphDestroy(graph)


def _add(graph: Any, node: Node, values: Values) -> Any:
    cu, launch, block = api(), node.launch, (ctypes.c_char_p * 1)(node.pack(values))
    kernel = cu.CUDA_KERNEL_NODE_PARAMS()
    kernel.func, kernel.sharedMemBytes = node.function, node.binary.shared_bytes
    kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ = launch.groups, 1, 1
    kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ = launch.kernel.threads, 1, 1
    kernel.kernelParams = ctypes.addressof(block)
    handle = check(cu.cuGraphAddKernelNode(graph, None, 0, kernel))
    if launch.cluster > 1:
        value = cu.CUkernelNodeAttrValue()
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = launch.cluster, 1, 1
        check(
            cu.cuGraphKernelNodeSetAttribute(handle, cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value)
        )
    return handle

"""The native code that runs a launch's workgroups, on as many threads as care to help.

Groups are claimed from an atomic counter. Nobody waits for a thread that has not claimed one, so a late one only costs
speed. Each entry point runs kernels in IEEE mode, rounding to nearest, and gives its caller's mode back.
"""

import ctypes
from collections.abc import Callable
from functools import cache as once
from typing import NamedTuple

from tilewright.targets import cache
from tilewright.targets.host import loader
from tilewright.targets.host.chips import HOST_TRIPLE
from tilewright.targets.launcher.table import FREE, WITHDRAWN
from tilewright.targets.llvm import Backend

JOB_BYTES = 192
_SPINS = 20_000  # about half a millisecond

_X86 = """
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @swap_mode(i64 %wanted) nounwind {
  %mxcsr = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %mxcsr)
  %old = load i32, ptr %mxcsr
  %new = trunc i64 %wanted to i32
  store i32 %new, ptr %mxcsr
  call void @llvm.x86.sse.ldmxcsr(ptr %mxcsr)
  %mode = zext i32 %old to i64
  ret i64 %mode
}

@ieee = internal constant i64 u0x1F80  ; every exception masked, and neither FTZ nor DAZ
"""

_ARM = """
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

define internal i64 @swap_mode(i64 %wanted) nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %wanted)
  ret i64 %mode
}

@ieee = internal constant i64 0
"""

# A job is {unclaimed, padding, unfinished, padding, kernel, arguments, groups, cancelled}: each counter has its own
# cache line. A claim is made before the launch is read, so it always belongs to the one that is running.
_JOBS = f"""
%Job = type {{ i64, [7 x i64], i64, [7 x i64], ptr, ptr, i64, i32 }}

define internal i1 @help(ptr %job, ptr %scratch) nounwind {{
  %left = load atomic i64, ptr %job monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %idle
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %job, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %won, label %work, label %busy
work:
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  %kernel.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %groups.at = getelementptr %Job, ptr %job, i32 0, i32 6
  %cancelled = getelementptr %Job, ptr %job, i32 0, i32 7
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %groups = load i64, ptr %groups.at
  %group = sub i64 %groups, %left
  call void %kernel(ptr %arguments, ptr %scratch, i64 %group, i64 %groups, ptr %cancelled)
  %before = atomicrmw sub ptr %unfinished, i64 1 release
  br label %busy
busy:
  ret i1 true
idle:
  call void @relax()
  ret i1 false
}}

define internal void @post(ptr %job, ptr %kernel, ptr %arguments, i64 %groups) nounwind {{
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  %kernel.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arguments.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %groups.at = getelementptr %Job, ptr %job, i32 0, i32 6
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %groups, ptr %groups.at
  store atomic i64 %groups, ptr %unfinished monotonic, align 8
  store atomic i64 %groups, ptr %job release, align 8
  ret void
}}

define internal void @finish(ptr %job, ptr %scratch) nounwind {{
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  %ieee = load i64, ptr @ieee
  %mode = call i64 @swap_mode(i64 %ieee)
  br label %turn
turn:
  %busy = call i1 @help(ptr %job, ptr %scratch)
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %done = icmp eq i64 %left, 0
  br i1 %done, label %end, label %turn
end:
  call i64 @swap_mode(i64 %mode)
  ret void
}}

define void @run(ptr %job, ptr %scratch, ptr %kernel, ptr %arguments, i64 %groups) nounwind {{
  call void @post(ptr %job, ptr %kernel, ptr %arguments, i64 %groups)
  call void @finish(ptr %job, ptr %scratch)
  ret void
}}

define void @cancel(ptr %job, ptr %lease) nounwind {{
  %unfinished = getelementptr %Job, ptr %job, i32 0, i32 2
  %cancelled = getelementptr %Job, ptr %job, i32 0, i32 7
  store atomic i32 1, ptr %cancelled monotonic, align 4
  br label %turn
turn:
  %dropped = atomicrmw xchg ptr %job, i64 0 acquire
  %before = atomicrmw sub ptr %unfinished, i64 %dropped monotonic
  call void @relax()
  %swap = cmpxchg ptr %lease, i64 {FREE}, i64 {WITHDRAWN} acquire monotonic
  %done = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %done, label %end, label %turn
end:
  store atomic i32 0, ptr %cancelled monotonic, align 4
  ret void
}}

define void @serve(ptr %job, ptr %scratch) nounwind {{
start:
  %ieee = load i64, ptr @ieee
  %mode = call i64 @swap_mode(i64 %ieee)
  br label %turn
turn:
  %idle = phi i32 [ 0, %start ], [ %next, %turn ]
  %busy = call i1 @help(ptr %job, ptr %scratch)
  %longer = add i32 %idle, 1
  %next = select i1 %busy, i32 0, i32 %longer
  %bored = icmp eq i32 %next, {_SPINS}
  br i1 %bored, label %end, label %turn
end:
  call i64 @swap_mode(i64 %mode)
  ret void
}}
"""


def source(triple: str) -> str:
    return (_X86 if triple.startswith("x86") else _ARM) + _JOBS


class Runtime(NamedTuple):
    run: int  # the address of what offers a launch's groups to all who watch the job, and runs them until all are done
    cancel: Callable[[int, int], None]  # drop groups until a stream's launches have ended, and withdraw that stream
    serve: Callable[[int, int], None]  # run groups until none has come for a while


@once
def runtime() -> Runtime:
    backend, address = Backend(HOST_TRIPLE, ""), ctypes.c_void_p
    binary = cache.cached(f"jobs {backend}", lambda: cache.Binary(backend.object_code(source(HOST_TRIPLE))))
    run, *others = loader.load(binary.code, *Runtime._fields)
    return Runtime(run, *map(ctypes.CFUNCTYPE(None, address, address), others))

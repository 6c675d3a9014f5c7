"""The scenario of test_threads.py: one process for all of it, since importing torch is slow."""

import atexit
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

# Four cores, whatever the machine has.
os.sched_getaffinity, os.sched_setaffinity = lambda _: {0, 1, 2, 3}, lambda *_: None
os.environ.pop("TILEWRIGHT_NUM_THREADS", None)
A, B = (torch.randint(-4, 5, (300, 300), generator=torch.Generator().manual_seed(seed)).float() for seed in (0, 1))
EXACT = A.numpy().astype("i8") @ B.numpy().astype("i8")
POISON = torch.full((300, 300), torch.nan).numpy()


def multiply(scale=1.0):
    """torch runs no operator here, since in a fork its own would hang."""
    import tilewright as tw

    a = torch.from_numpy(A.numpy() * scale)
    return (tw.matmul(a, B, out=torch.from_numpy(POISON.copy()), instance="packed_8x1v").numpy() == EXACT * scale).all()


def workers():
    return sum(thread.name == "tilewright" for thread in threading.enumerate())


def in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if work() else 1)
    return os.waitpid(child, 0)[1] == 0


def seats_used():
    """How many threads have written to their scratch."""
    from tilewright.targets.host import pool

    scratch, size = pool._caller.team.scratch, pool.SCRATCH_BYTES
    start = scratch.address - scratch._memory.ctypes.data
    return sum(scratch._memory[start + seat * size :][:size].any() for seat in range(pool._caller.team.seats))


def scenario():
    torch.set_num_threads(3)
    torch.ones(1 << 20).sum()  # which starts its threads
    assert in_a_fork(lambda: multiply() and workers() == 2), "a fork before the import"
    import tilewright as tw
    from tilewright.targets.host import pool

    tasks = len(os.listdir("/proc/self/task"))
    while multiply() and seats_used() < 2:
        pass
    assert multiply()
    assert (pool._caller.team.seats, workers(), len(os.listdir("/proc/self/task"))) == (3, 0, tasks)
    assert in_a_fork(lambda: multiply() and workers() == 2)

    torch.set_num_threads(4)
    assert multiply()
    assert pool._caller.team.seats == 4
    tw.set_num_threads(2)
    assert multiply()
    assert (pool._caller.team.seats, workers()) == (2, 0)
    tw.set_num_threads(None)
    torch.set_num_threads(1)
    pool._caller.team = None
    assert multiply()
    assert (pool._caller.team, workers()) == (None, 0)
    tw.set_num_threads(2)
    assert multiply()
    assert (pool._caller.team, workers()) == (None, 1)
    tw.set_num_threads(None)
    torch.set_num_threads(2)

    def flushing():
        """A new thread's team starts in its mode."""
        tiny, out = torch.from_numpy(A.numpy() * 2.0**-140), torch.from_numpy(POISON.copy())
        torch.set_flush_denormal(True)
        tw.matmul(tiny, B, out=out, instance="packed_8x1v")
        assert not torch.tensor(1e-30) * 1e-10
        return out

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(multiply, [1.0, 2.0, 4.0] * 3))
        assert (threads.submit(flushing).result().numpy() == EXACT * 2.0**-140).all()

    endless = torch.ones(()).expand(2000, 1 << 24)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        tw.matmul(endless, endless.T, instance="packed_8x1v")
    assert multiply()

    def keep_multiplying(bound):
        while True:
            bound()  # it calls none of torch's operators, which abort a daemon thread at exit

    atexit.register(lambda: multiply() and print("exited"))
    bound = tw.plan(A, B, instance="packed_8x1v").bind(A, B)
    threading.Thread(target=keep_multiplying, args=(bound,), daemon=True).start()
    time.sleep(0.05)
    print("passed")

"""Threads, forks and exits, all at once. CI runs each ending once. For many runs in a row:

    python tests/stress.py --runs 200 --jobs 4

A run is a fresh interpreter in which daemon threads multiply from the first import on, while the main thread forks.
It then ends with those threads still at work. It passes if every result is right, and it exits in silence with 0.
"""

import argparse
import atexit
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

ENDINGS = ("multiplying", "compiling", "interrupted")
SPIN_LIMIT = 120  # seconds after which a run has hung


def multiply(m, n, k, **options):
    """Whole numbers, so the result is exact."""
    import numpy as np

    import tilewright as tw

    rows, columns = np.arange(m, dtype="f4")[:, None] % 7, np.arange(n, dtype="f4") % 5
    result = tw.matmul(np.tile(rows, (1, k)), np.tile(columns, (k, 1)), out=np.full((m, n), np.nan, "f4"), **options)
    assert (result == rows * columns * k).all()


def scenario(ending, seed):
    atexit.register(multiply, 300, 300, 300, activation="relu")  # it runs after any handler of the library's
    import numpy as np

    import tilewright as tw

    def keep_multiplying(*sizes, **options):
        while True:
            multiply(*sizes, **options)

    def keep_compiling():
        from tilewright.targets import running_target

        source = "".join(f"define i64 @f{n}(i64 %x) {{ %y = udiv i64 %x, {n + 3}  ret i64 %y }}" for n in range(200))
        while True:
            running_target("cpu").backend.object_code(source)

    def start(work, *arguments, **options):
        threading.Thread(target=work, args=arguments, kwargs=options, daemon=True).start()

    chance = random.Random(seed)
    start(keep_multiplying, 300, 300, 300)
    start(keep_multiplying, 900, 900, 2000)
    start(keep_multiplying, 200, 200, 4000, split_k=3)
    for _ in range(2):
        time.sleep(chance.uniform(0, 0.1))
        if not (child := os.fork()):
            start(keep_multiplying, 300, 300, 300)
            multiply(300, 300, 300)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    multiply(300, 300, 300)
    if ending == "compiling":
        start(keep_compiling)
    if ending == "interrupted":
        endless = np.broadcast_to(np.float32(1), (2000, 1 << 24))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            threading.Timer(chance.uniform(0, 0.2), os.kill, (os.getpid(), signal.SIGINT)).start()
            tw.matmul(endless, endless.T)
    time.sleep(chance.uniform(0, 0.1))


def run(ending, seed):
    """What went wrong, if anything did."""
    script = f"import stress; stress.scenario({ending!r}, {seed})"
    command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", script]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True) as child:
        try:
            errors = child.communicate(timeout=SPIN_LIMIT)[1]
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGABRT)  # which prints each thread's stack
            return f"{ending}, seed {seed}: it hangs\n{child.communicate()[1]}"
    return f"{ending}, seed {seed}: status {child.returncode}\n{errors}" if child.returncode or errors else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    given = parser.parse_args()
    with ThreadPoolExecutor(given.jobs) as threads:
        failures = list(filter(None, threads.map(run, itertools.cycle(ENDINGS), range(given.runs))))
    print(*failures, f"{given.runs - len(failures)} of {given.runs} runs passed", sep="\n")
    sys.exit(bool(failures))

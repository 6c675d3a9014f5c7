"""Time an exported library against OpenBLAS, in a C program that is run with and without it preloaded.

python tools/c_speed.py DIR    # it needs Debian's liblapack3 and libopenblas0-pthread, and obeys OMP_NUM_THREADS

LAPACK is the reference one, and all of the BLAS that the library lacks is OpenBLAS's. Runs go A B B A, and each size
keeps its least time.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
JOBS = [
    ("dgemm_NN", [4]),
    *((f"dgemm_{layout}", range(8, 129, 4)) for layout in ("NN", "NT", "TN", "TT")),
    *((routine, [size]) for routine in ("dgetrf", "dpotrf_L", "dpotrf_U") for size in (200, 3000)),
]


def main(prefix: Path) -> None:
    theirs = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    theirs["LD_LIBRARY_PATH"] = f"{LIBRARIES}/lapack:{LIBRARIES}/openblas-pthread"
    environments = theirs, theirs | {"LD_PRELOAD": str(prefix.absolute() / "lib" / "libtilewright.so")}
    with tempfile.TemporaryDirectory() as folder:
        program, linked = Path(folder, "c_speed"), ("lapack/liblapack.so.3", "openblas-pthread/libblas.so.3")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", source, "-o", program, *(LIBRARIES / each for each in linked)], check=True)
        for routine, sizes in JOBS:
            least = np.full((2, len(sizes)), np.inf)
            for side in (0, 1, 1, 0) * (1 if sizes[0] > 1000 else 3):
                printed = subprocess.check_output([program, routine, *map(str, sizes)], env=environments[side])
                least[side] = np.minimum(least[side], np.array(printed.split(), float))
            gains, span = least[0] / least[1], "-".join(map(str, sorted({sizes[0], sizes[-1]})))
            detail = f"worst {gains.min():.2f}" if len(sizes) > 1 else f"{least[1, 0] * 1e6:.3f} µs"
            print(f"{routine:9} {span:6} {np.exp(np.log(gains).mean()):.2f}  {detail}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

import sys
from pathlib import Path

from small_tiles import small_tiles  # noqa: F401, a fixture

sys.path.append(str(Path(__file__).parent))  # for twins.py, which the ranks of test_sharding.py import too

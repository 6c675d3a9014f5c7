import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # for twins.py, which the ranks of test_sharding.py import too

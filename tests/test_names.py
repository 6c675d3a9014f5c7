"""One name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import tilewright

PACKAGE = Path(tilewright.__file__).parent
# Each class of `tw.ir` is the checked, public form of the builder's, and each `Tiny` is that family on one device.
ONE_INTERFACE = {"Builder", "Value", "Variable", "Tiny"}


def test_no_two_classes_share_a_name_unless_they_implement_one_interface():
    homes = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef) and node.name not in ONE_INTERFACE:
                homes[node.name].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

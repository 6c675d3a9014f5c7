"""DTensors on two ranks give the results and the gradients of one process."""

import json

import pytest
import torch

from support import run_python


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_each_sharding_is_right_and_stays_where_it_is(tmp_path):
    printed = run_python(f"import ranks; ranks.main({str(tmp_path / 'store')!r})")
    found = json.loads(printed[printed.index("{") :])  # some builds of Gloo print a greeting
    expected = {"whole": "whole", "batch": 0, "rows": 0, "rows of a batch": 1, "columns": 1}
    expected |= {"samples": 0, "samples, with the diagonal": 0, "features": 0}
    expected |= dict.fromkeys(["k", "k of b alone", "dim"], "partial")
    assert {name: found[name] for name in expected} == expected

"""For tests of what leads up to a product: on a CPU each family has one small tile, so that little is compiled."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import pytest

import tilewright as tw
from tilewright.planning import ranking
from tilewright.runtime import plan
from tilewright.targets.chips import Cpu


def _choose(problem, target, options):
    if isinstance(target.chip, Cpu) and options.instance is None:
        for name in ("streamed_3x2v", "dots_2x2", "packed_8x1v"):
            with suppress(ValueError):
                return ranking.choose(problem, target, replace(options, instance=name))
    return ranking.choose(problem, target, options)


@contextmanager
def on_small_tiles():
    try:
        with mock.patch.object(plan, "choose", _choose):
            yield
    finally:
        tw.set_num_threads(None)  # which forgets the choices


@pytest.fixture
def small_tiles():
    with on_small_tiles():
        yield

"""Judging the result of a matrix product, whoever computed it."""

from tilewright.check.judging import verify
from tilewright.check.norms import norm_check, norm_error, norm_tolerance
from tilewright.check.verdict import Verdict

__all__ = ["Verdict", "norm_check", "norm_error", "norm_tolerance", "verify"]

"""Proof that a module computes what TensorFlow computed."""

from torchport.migrate.verification.driver import recorded_arguments, verify
from torchport.migrate.verification.report import Comparison, VerifyReport

__all__ = ["Comparison", "VerifyReport", "recorded_arguments", "verify"]

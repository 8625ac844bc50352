"""Loading a TensorFlow checkpoint into a module, and checking the result."""

from torchport.migrate.loading import load_tf_checkpoint
from torchport.migrate.report import LoadReport, MappingError
from torchport.migrate.verification import VerifyReport, verify

__all__ = ["LoadReport", "MappingError", "VerifyReport", "load_tf_checkpoint", "verify"]

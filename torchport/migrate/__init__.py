"""Loading a TensorFlow checkpoint into a module, and checking the result."""

from torchport.migrate.loading import load_tf_checkpoint
from torchport.migrate.report import LoadReport, MappingError

__all__ = ["LoadReport", "MappingError", "load_tf_checkpoint"]

"""The one way in to SparseML, which otherwise calls its vendor as it is imported."""

import importlib
import os

os.environ.update(NM_VERSION_CHECK="false", NM_DISABLE_ANALYTICS="true")


def sparseml(module):
    """Import a module of SparseML's, such as "pytorch.optim"."""
    return importlib.import_module(f"sparseml.{module}")

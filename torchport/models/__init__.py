"""Two front ends to subclass: hierarchical_loc's `BaseModel`, and tensorlib's `Model`."""

from torchport.models.base_model import BaseModel, Mode
from torchport.models.epochs import History
from torchport.models.model import Model
from torchport.models.model_fn import EstimatorSpec
from torchport.models.restoring import RestoreReport

__all__ = ["BaseModel", "EstimatorSpec", "History", "Mode", "Model", "RestoreReport"]

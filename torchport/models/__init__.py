"""Two front ends to subclass: hierarchical_loc's `BaseModel`, and tensorlib's `Model`."""

from torchport.models.base_model.model import BaseModel, Mode
from torchport.models.keras.epochs import History
from torchport.models.keras.model import Model
from torchport.models.keras.model_fn import EstimatorSpec
from torchport.runtime.checkpointing.partial import RestoreReport

__all__ = ["BaseModel", "EstimatorSpec", "History", "Mode", "Model", "RestoreReport"]

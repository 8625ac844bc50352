"""Keras's optimizers, with its arguments, and the defaults and arithmetic of Keras 3.

Where an earlier Keras computed otherwise, an argument says so. Clipping is no part of them: see
`clip_by_global_norm`.
"""

# The classes' own names differ from torch's, or LightningCLI could not tell what "Adam" means.
from torchport.optim.keras.moments import KerasAdam as Adam
from torchport.optim.keras.moments import KerasAdamax as Adamax
from torchport.optim.keras.moments import KerasAdamW as AdamW
from torchport.optim.keras.moments import KerasNadam as Nadam
from torchport.optim.keras.scaling import KerasAdadelta as Adadelta
from torchport.optim.keras.scaling import KerasAdagrad as Adagrad
from torchport.optim.keras.scaling import KerasRMSprop as RMSprop
from torchport.optim.keras.scaling import KerasSGD as SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"]

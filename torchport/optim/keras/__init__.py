"""Keras's optimizers, with its arguments, and the defaults and arithmetic of Keras 3.

Where an earlier Keras computed otherwise, an argument says so. Clipping is no part of them: see
`clip_by_global_norm`.
"""

from torchport.optim.keras.moments import Adam, Adamax, AdamW, Nadam
from torchport.optim.keras.scaling import SGD, Adadelta, Adagrad, RMSprop

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop"]

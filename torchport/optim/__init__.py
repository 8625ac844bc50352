"""The optimizers and decay schedules of `tf.train`, with TensorFlow's arithmetic."""

from torchport.optim import keras
from torchport.optim.adaptive import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    RMSPropOptimizer,
)
from torchport.optim.base import TFOptimizer
from torchport.optim.clipping import LookupGradients, clip_by_global_norm
from torchport.optim.clock import Schedule
from torchport.optim.custom import CustomOptimizer
from torchport.optim.descent import GradientDescentOptimizer, MomentumOptimizer
from torchport.optim.factory import create, optimizer_class
from torchport.optim.proximal import (
    AdagradDAOptimizer,
    FtrlOptimizer,
    ProximalAdagradOptimizer,
    ProximalGradientDescentOptimizer,
)
from torchport.optim.schedules import (
    cosine_decay,
    cosine_decay_restarts,
    exponential_decay,
    inverse_time_decay,
    linear_cosine_decay,
    natural_exp_decay,
    noisy_linear_cosine_decay,
    piecewise_constant,
    piecewise_constant_decay,
    polynomial_decay,
)

__all__ = [
    "AdadeltaOptimizer",
    "AdagradDAOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "CustomOptimizer",
    "FtrlOptimizer",
    "GradientDescentOptimizer",
    "LookupGradients",
    "MomentumOptimizer",
    "ProximalAdagradOptimizer",
    "ProximalGradientDescentOptimizer",
    "RMSPropOptimizer",
    "Schedule",
    "TFOptimizer",
    "clip_by_global_norm",
    "cosine_decay",
    "cosine_decay_restarts",
    "create",
    "exponential_decay",
    "inverse_time_decay",
    "keras",
    "linear_cosine_decay",
    "natural_exp_decay",
    "noisy_linear_cosine_decay",
    "optimizer_class",
    "piecewise_constant",
    "piecewise_constant_decay",
    "polynomial_decay",
]

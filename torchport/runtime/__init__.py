"""The one engine behind every front end: steps, ranks, input, checkpoints and summaries."""

from torchport.data.arrays import array_input_fn
from torchport.data.npz import NpzData
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.callbacks.checkpointer import Checkpointer
from torchport.runtime.callbacks.summaries import Summaries
from torchport.runtime.config import RunConfig
from torchport.runtime.engine import Engine
from torchport.runtime.evaluation import evaluate_in_place
from torchport.runtime.fit_state import NanLossError
from torchport.runtime.module import StepModule
from torchport.runtime.xla.plugins import SPMDStrategy, XLAAccelerator

__all__ = [
    "Checkpointer",
    "Engine",
    "NanLossError",
    "NpzData",
    "RunConfig",
    "SPMDStrategy",
    "StepCallback",
    "StepModule",
    "Summaries",
    "XLAAccelerator",
    "array_input_fn",
    "evaluate_in_place",
]

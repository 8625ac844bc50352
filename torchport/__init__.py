"""Carry a TensorFlow 1 run on in PyTorch, along the same loss curve.

Names load on first use, because importing torch and Lightning takes seconds and reading a
checkpoint needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchport._tpu import keep_torch_xla_offline
from torchport._version import __version__ as __version__

if TYPE_CHECKING:
    from torchport import (
        adanet,
        data,
        estimator,
        feature_column,
        metrics,
        nn,
        ops,
        optim,
        quantization,
        recipes,
        trainers,
    )
    from torchport.estimator import ClassificationEstimatorModule, Estimator, EstimatorModule
    from torchport.export import export_onnx
    from torchport.migrate import load_tf_checkpoint, verify
    from torchport.models import BaseModel, EstimatorSpec, Mode, Model
    from torchport.recipes import RecipeCallback
    from torchport.runtime import RunConfig, array_input_fn
    from torchport.translating import load_tf_model, translate
    from torchport_compat import TorchportError

keep_torch_xla_offline()  # before anyone makes a Trainer

__all__ = [
    "BaseModel",
    "ClassificationEstimatorModule",
    "Estimator",
    "EstimatorModule",
    "EstimatorSpec",
    "Mode",
    "Model",
    "RecipeCallback",
    "RunConfig",
    "TorchportError",
    "adanet",
    "array_input_fn",
    "data",
    "estimator",
    "export_onnx",
    "feature_column",
    "load_tf_checkpoint",
    "load_tf_model",
    "metrics",
    "nn",
    "ops",
    "optim",
    "quantization",
    "recipes",
    "trainers",
    "translate",
    "verify",
]

_HOMES = {
    "BaseModel": "torchport.models",
    "ClassificationEstimatorModule": "torchport.estimator",
    "Estimator": "torchport.estimator",
    "EstimatorModule": "torchport.estimator",
    "EstimatorSpec": "torchport.models",
    "Mode": "torchport.models",
    "Model": "torchport.models",
    "RecipeCallback": "torchport.recipes",
    "RunConfig": "torchport.runtime",
    "TorchportError": "torchport_compat",
    "array_input_fn": "torchport.runtime",
    "export_onnx": "torchport.export",
    "load_tf_checkpoint": "torchport.migrate",
    "load_tf_model": "torchport.translating",
    "translate": "torchport.translating",
    "verify": "torchport.migrate",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"torchport.{name}")
    raise AttributeError(f"module 'torchport' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

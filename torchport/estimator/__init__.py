"""`tf.estimator` and SparseML's model functions, on Lightning."""

from torchport.estimator.canned import (
    DNNClassifier,
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
    DNNRegressor,
    LinearClassifier,
    LinearRegressor,
)
from torchport.estimator.classification import ClassificationEstimatorModule
from torchport.estimator.estimator import Estimator
from torchport.estimator.module import EstimatorModule

__all__ = [
    "ClassificationEstimatorModule",
    "DNNClassifier",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "Estimator",
    "EstimatorModule",
    "LinearClassifier",
    "LinearRegressor",
]

"""TensorFlow's canned estimators. Users take them from `torchport.estimator`."""

from torchport.estimator.canned.combined import (
    DNNLinearCombinedClassifier,
    DNNLinearCombinedRegressor,
)
from torchport.estimator.canned.dnn import DNNClassifier, DNNRegressor
from torchport.estimator.canned.linear import LinearClassifier, LinearRegressor

__all__ = [
    "DNNClassifier",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "LinearClassifier",
    "LinearRegressor",
]

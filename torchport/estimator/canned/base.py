"""What the six canned estimators share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from torchport.estimator.canned.module import CannedModule
from torchport.estimator.canned.optimizers import OptimizerFn, joint_optimizer
from torchport.estimator.estimator import Estimator
from torchport.feature_column.base import Column
from torchport.runtime import RunConfig
from torchport_compat.files import StrPath

Config = RunConfig | Mapping[str, Any] | StrPath | None


class CannedEstimator(Estimator):
    """An Estimator that makes its own module."""

    module: CannedModule

    @property
    def feature_columns(self) -> list[Column]:
        """All of its columns, for `make_parse_example_spec` and `encode_features`."""
        return self.module.model.columns

    def as_candidate(self) -> tuple[nn.Module, OptimizerFn, str]:
        """Its network, optimizer and loss reduction, for `adanet.AutoEnsembleEstimator`."""
        module = self.module
        sizes = {name: len(part) for name, part in module.model.parts().items()}
        optimizer = partial(joint_optimizer, module.optimizer_fns, sizes)
        return module.model, optimizer, module.task.reduction

"""The optimizer of each part of a canned network."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchport import optim
from torchport.feature_column.tables import Table
from torchport_compat.errors import ConfigError

OptimizerFn = Callable[[list[nn.Parameter]], Optimizer]

# Here these names have always meant TensorFlow's, though torch has classes of the same names.
_NAMES = {
    "Adagrad": "AdagradOptimizer",
    "Adam": "AdamOptimizer",
    "Ftrl": "FtrlOptimizer",
    "RMSProp": "RMSPropOptimizer",
    "SGD": "GradientDescentOptimizer",
}


def optimizer_fn(optimizer: str | OptimizerFn, default_rate: float) -> OptimizerFn:
    """The function that an `optimizer` argument stands for."""
    if isinstance(optimizer, str):
        name = _NAMES.get(optimizer, optimizer)
        optim.optimizer_class(name)  # refuses an unknown name now, not at the first step
        return partial(optim.create, name, learning_rate=default_rate)
    if not callable(optimizer):
        raise ConfigError(
            f"An optimizer must be one of {', '.join(_NAMES)}, or a function of the parameters, as "
            "in `lambda parameters: torchport.optim.FtrlOptimizer(parameters, 0.1)`."
        )
    return optimizer


def match_sparsity(network: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Give sparse gradients only to the tables whose optimizer takes them."""
    sparse = {
        parameter
        for optimizer in optimizers
        if isinstance(optimizer, optim.TFOptimizer | torch.optim.SparseAdam)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    tables = [table for table in network.modules() if isinstance(table, Table)]
    for table in tables:
        table.sparse = table.weight in sparse
    for optimizer in optimizers:
        if isinstance(optimizer, optim.TFOptimizer):
            optimizer.mark_tables(table.weight for table in tables)


class JointOptimizer(Optimizer):
    """Several optimizers as one, for an AdaNet subnetwork, which has only one."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts
        self._share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for part in self._parts:
            part.step()
        return loss

    def set_global_step(self, step: int) -> None:
        for part in self._parts:
            if hasattr(part, "set_global_step"):
                part.set_global_step(step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_parts": self._parts}

    def _share(self) -> None:
        groups = iter(self.param_groups)
        for part in self._parts:
            part.param_groups, part.state = list(islice(groups, len(part.param_groups))), self.state


def joint_optimizer(
    makers: Mapping[str, OptimizerFn], sizes: Mapping[str, int], parameters: list[nn.Parameter]
) -> Optimizer:
    """One optimizer for the trainable parameters of a network, of which each part has `sizes`."""
    remaining = iter(parameters)
    parts = [makers[name](list(islice(remaining, size))) for name, size in sizes.items()]
    return parts[0] if len(parts) == 1 else JointOptimizer(parts)

"""What an optimizer holds."""

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """The parameters of every group, in the order of the optimizers' state dictionaries."""
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]

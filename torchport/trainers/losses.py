"""Losses by key, each a tensor or a function that computes one."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchport.runtime.steps.gradients import graph_of, leaves_of
from torchport_compat.errors import ConfigError, suggest

T = TypeVar("T")

Loss = Tensor | Callable[[], Tensor]


class KeyedLoss(NamedTuple):
    """What one optimizer minimizes."""

    key: str  # chooses the parameters
    loss: Loss
    turn: int = 0  # the index in a ListTrainer's list


def resolve(value: T | Callable[[], T]) -> T:
    return value() if callable(value) else value


def distinct_values(keyed: Mapping[str, KeyedLoss]) -> dict[Loss, Tensor]:
    """The value of each loss, computed once however many keys share it."""
    values = {loss: resolve(loss) for loss in dict.fromkeys(each.loss for each in keyed.values())}
    for name, entry in keyed.items():
        if not isinstance(value := values[entry.loss], Tensor) or value.numel() != 1:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is not"
            raise ConfigError(f"A loss must be a tensor of one number, and {name!r} {found}.")
    return values


def check_losses(losses: Any, what: str) -> Mapping[str, Loss]:
    if not isinstance(losses, Mapping) or not all(isinstance(key, str) for key in losses):
        found = f"keys {list(losses)}" if isinstance(losses, Mapping) else type(losses).__name__
        raise ConfigError(
            f"{what} must be a dictionary from a submodule's name to its loss, not {found}. For a "
            "list of such dictionaries, subclass ListTrainer."
        )
    return losses


def check_known(keys: Any, known: Mapping[str, Any] | set[str], where: str) -> None:
    """Refuse keys that `make_losses` does not return."""
    if not isinstance(keys, list | tuple | set | frozenset):
        raise ConfigError(f"{where} must be a list of loss keys, not {keys!r}.")
    for key in keys:
        if not isinstance(key, str) or key not in known:
            raise ConfigError(
                f"{where} names {key!r}, but make_losses returns {sorted(known)}."
                f"{suggest(key, known)}"
            )


def check_reaches(name: str, loss: Tensor, parameters: list[Tensor]) -> None:
    """Refuse a loss that would train nothing, as TensorFlow's `minimize` did."""
    if not parameters:  # all are frozen
        return
    if not loss.requires_grad:
        raise ConfigError(
            f"The loss {name!r} has no gradient. Compute it from the model's outputs, outside "
            "torch.no_grad() and without detach(). To switch it off for a while, multiply it by 0."
        )
    if reached_parameters(loss).isdisjoint(parameters):
        raise ConfigError(
            f"The loss {name!r} does not depend on any of the parameters that its key names. Check "
            "that the keys are not swapped, and that nothing on the way is detached."
        )


def reached_parameters(loss: Tensor) -> set[Tensor]:
    return {loss} if loss.grad_fn is None else leaves_of(graph_of(loss))


@contextmanager
def differentiable(batch: T) -> Iterator[T]:
    """Allow gradients, which a gradient penalty needs even to be evaluated."""
    is_inferring = torch.is_inference_mode_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        yield copy.deepcopy(batch) if is_inferring else batch  # autograd refuses inference tensors

"""Keeping optimizers true to a module that is moved, cast or edited between runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.optim import TFOptimizer

# For each optimizer and each of its groups, the settings that are numbers.
Settings = list[list[dict[str, Any]]]


def numeric_settings(optimizers: Iterable[Optimizer]) -> Settings:
    return [
        [{k: v for k, v in group.items() if isinstance(v, int | float)} for group in o.param_groups]
        for o in optimizers
    ]


def could_have_saved(optimizer: Optimizer, state: dict[str, Any]) -> bool:
    """Whether `state` is of this kind of optimizer, going by its settings, slots and groups."""
    groups = state["param_groups"]
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in optimizer.param_groups]:
        return False
    if isinstance(optimizer, TFOptimizer) and not optimizer.slot_names:
        return not any(slots.keys() - {"step"} for slots in state["state"].values())
    return all(key in groups[0] for key in optimizer.defaults if key != "differentiable")


def keep_edits(states: list[dict[str, Any]], then: Settings, now: Settings) -> None:
    """As in TensorFlow, a rate that was edited in the code wins over the one in `states`.

    The others resume as saved, since a hook may have changed them during the run.
    """
    for state, *groups in zip(states, then, now, strict=False):
        for saved, old, new in zip(state["param_groups"], *groups, strict=False):
            saved.update({key: new[key] for key in new.keys() & old if new[key] != old[key]})


@contextmanager
def following(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Have the optimizers follow what the block does to the module's parameters.

    Moving to or from XLA makes new Parameter objects, and a cast leaves the slots behind.
    """
    before = dict(module.named_parameters(remove_duplicate=False))
    dtypes = {parameter: parameter.dtype for parameter in before.values()}
    yield
    after = dict(module.named_parameters(remove_duplicate=False))
    moved: dict[Tensor, nn.Parameter] = {}
    for name, old in before.items():
        if moved.setdefault(old, after[name]) is not after[name]:
            owner, _, attribute = name.rpartition(".")  # a tied weight has come apart
            setattr(module.get_submodule(owner), attribute, moved[old])
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(p, p) for p in group["params"]]
        for old, dtype in dtypes.items():
            new = moved[old]
            if old in optimizer.state and (new is not old or new.dtype != dtype):
                optimizer.state[new] = _cast(optimizer.state.pop(old), dtype, new)


def _cast(slots: dict[str, Any], dtype: object, parameter: Tensor) -> dict[str, Any]:
    for name, slot in slots.items():
        if name != "step" and isinstance(slot, Tensor) and slot.dtype == dtype:
            slots[name] = slot.to(parameter.dtype)
    return slots

"""Keeping optimizers true to a module that is moved, cast or edited between runs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.optim import TFOptimizer
from torchport_compat.errors import CheckpointError

# For each optimizer and each of its groups, the settings that are numbers.
NumericSettings = list[list[dict[str, Any]]]


class OtherOptimizersError(CheckpointError):
    """The weights fit, so the checkpoint can still be evaluated, but not trained on."""

    def __init__(self, source: object) -> None:
        super().__init__(
            f"{source} was saved with other optimizers, or over other parameters, than this "
            "module's. Use the same ones, or take only its weights as a warm start in a new "
            "model_dir."
        )


def numeric_settings(optimizers: Iterable[Optimizer]) -> NumericSettings:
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


def keep_edits(states: list[dict[str, Any]], then: NumericSettings, now: NumericSettings) -> None:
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
    dtypes = {name: parameter.dtype for name, parameter in before.items()}
    yield
    after, optimizers = dict(module.named_parameters(remove_duplicate=False)), list(optimizers)
    moved: dict[Tensor, nn.Parameter] = {}
    for name, old in before.items():
        if moved.setdefault(old, after[name]) is not after[name]:
            owner, _, attribute = name.rpartition(".")  # a tied weight has come apart
            setattr(module.get_submodule(owner), attribute, moved[old])
    follow_parameters(module, before, optimizers)
    for name, new in module.named_parameters():
        for optimizer in optimizers if new.dtype != dtypes[name] else ():
            for key, slot in _slots(optimizer, new).items():
                if slot.dtype == dtypes[name]:
                    optimizer.state[new][key] = slot.to(new.dtype)
    for optimizer in optimizers:
        _move_step_counts(optimizer)


def follow_parameters(
    module: nn.Module, before: Mapping[str, nn.Parameter], optimizers: Iterable[Optimizer]
) -> None:
    """Give the optimizers the parameters that have replaced `before`, and shard slots like them."""
    after = dict(module.named_parameters(remove_duplicate=False))
    present = set(after.values())
    moved = {old: after[n] for n, old in before.items() if n in after and old not in present}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(p, p) for p in group["params"]]
        for old in moved.keys() & optimizer.state:
            new = moved[old]
            optimizer.state[new] = optimizer.state.pop(old)
            if hasattr(new, "device_mesh"):
                _shard_like(new, optimizer)


def _move_step_counts(optimizer: Optimizer) -> None:
    """Lightning leaves `step` on the CPU, where torch's fused and capturable kernels refuse it."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            state = optimizer.state.get(parameter, {})
            if isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(parameter.device)


def _shard_like(parameter: Any, optimizer: Optimizer) -> None:
    from torch.distributed.tensor import distribute_tensor  # which is slow to import

    for key, slot in _slots(optimizer, parameter).items():
        if slot.shape == parameter.shape:
            sharded = distribute_tensor(slot, parameter.device_mesh, parameter.placements)
            optimizer.state[parameter][key] = sharded


def _slots(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter, {})
    return {key: slot for key, slot in state.items() if key != "step" and isinstance(slot, Tensor)}

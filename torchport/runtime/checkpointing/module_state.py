"""A module's whole state as a Lightning checkpoint, and back, with or without a Trainer."""

from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from torchport.nn import RNN
from torchport.quantization.layers import quantizer_keys
from torchport.runtime.checkpointing.files import Checkpoint
from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.optimizer_state import OtherOptimizersError, could_have_saved
from torchport_compat.errors import CheckpointError
from torchport_compat.printing import listed


def take_snapshot(module: StepLogic) -> Checkpoint:
    """The checkpoint of the module as it stands. While it trains, all ranks must call this."""
    progress = module.run_progress
    checkpoint: Checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": module.state_dict(),
        "callbacks": progress.callback_states,
        "optimizer_states": progress.optimizer_states
        or [optimizer.state_dict() for optimizer in module.named_optimizers.values()],
        "lr_schedulers": progress.scheduler_states,
    }
    if module.fit_state.is_running:
        schedulers = module.trainer.lr_scheduler_configs
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in schedulers]
        for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_save_checkpoint(module.trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    on_host: Checkpoint = (
        checkpoint if module.device.type == "cpu" else move_data_to_device(checkpoint, "cpu")
    )
    return on_host


def load_snapshot(
    module: StepLogic, checkpoint: Checkpoint, source: object, *, optimizers: bool = True
) -> None:
    """Load weights, progress and, if asked, optimizers. A misfit leaves the module untouched."""
    module.adapt_checkpoint(checkpoint)
    if module.dtype == torch.float64:  # or layers built since the cast would round their values
        module.double()
    weights, saved = module.state_dict(), checkpoint["state_dict"]
    rounding = {*quantizer_keys(weights), *quantizer_keys(saved)}  # loading adds and removes these
    weights, saved = (
        {k: v for k, v in each.items() if k not in rounding} for each in (weights, saved)
    )
    _check_weights_fit(weights_in(weights, module), weights_in(saved, module), source)
    states = (checkpoint.get("optimizer_states") or []) if optimizers else []
    is_deferred = overrides(module, "configure_optimizers")
    own = list(module.named_optimizers.values()) if states and not is_deferred else []
    if own and (len(own) != len(states) or not all(map(could_have_saved, own, states))):
        raise OtherOptimizersError(source)
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    for optimizer, state in zip(own, states, strict=False):
        optimizer.load_state_dict(state)
    if is_deferred:
        module.run_progress.optimizer_states = states
        module.run_progress.scheduler_states = checkpoint.get("lr_schedulers") or []


def weights_in(state_dict: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """All but the states of stateful RNNs, which are there only once a batch has run."""
    passing = tuple(
        f"{name}.state_"
        for name, layer in module.named_modules()
        if isinstance(layer, RNN) and layer.stateful
    )
    return {name: value for name, value in state_dict.items() if not name.startswith(passing)}


def _check_weights_fit(own: Mapping[str, Any], saved: Mapping[str, Any], source: object) -> None:
    faults = [f"{name} is not in the file" for name in own if name not in saved]
    faults += [f"{name} is not in the module" for name in saved if name not in own]
    faults += [
        f"{name} is {list(value.shape)} in the module and {list(saved[name].shape)} in the file"
        for name, value in own.items()
        if isinstance(value, Tensor)
        and isinstance(saved.get(name), Tensor)
        and not nn.parameter.is_lazy(value)
        and value.shape != saved[name].shape
    ]
    if faults:
        raise CheckpointError(
            f"{source} does not fit this module: {listed(faults, 5, '; ')}. Use the module "
            "that wrote it, or start in another model_dir."
        )

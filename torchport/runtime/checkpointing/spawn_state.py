"""Bringing a run back from the processes that `strategy="ddp_spawn"` starts.

Lightning returns only the module's `state_dict`, so the step, the masks and the optimizers' state
travel inside that.
"""

from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from torchport.runtime import lightning_internals
from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.progress import RunProgress
from torchport.sparsity.state import STATE_KEY

_KEY = "_torchport_run"


def hand_over_run(trainer: Trainer, module: StepLogic) -> None:
    """In a spawned process whose `fit` is over, add the run to the module's `state_dict`."""
    if not lightning_internals.is_spawned(trainer):
        return
    progress = module.run_progress
    run = {
        "torchport": progress.to_dict(),
        # Another callback's state might not load with `weights_only`.
        "callbacks": {k: v for k, v in progress.callback_states.items() if k == STATE_KEY},
        "optimizer_states": [o.state_dict() for o in module.named_optimizers.values()],
    }

    def add_run(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        state_dict[_KEY] = run

    module.register_state_dict_post_hook(add_run)  # type: ignore[no-untyped-call]


def take_over_run(module: StepLogic, state_dict: dict[str, Any]) -> None:
    """Load the run that `hand_over_run` added, if it did."""
    if (run := state_dict.pop(_KEY, None)) is None:
        return
    module.run_progress = RunProgress.from_checkpoint(run)
    if overrides(module, "configure_optimizers"):
        module.run_progress.optimizer_states = run["optimizer_states"]
        return
    optimizers = module.named_optimizers.values()
    for optimizer, state in zip(optimizers, run["optimizer_states"], strict=True):
        optimizer.load_state_dict(state)

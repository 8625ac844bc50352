"""Taking up a checkpoint that edflow wrote with TensorFlow."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from torchport.runtime.gradients import trainable
from torchport.trainers.losses import reached_parameters, separate_logs, trial_run
from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.migrate import LoadReport
    from torchport.trainers.base import BaseTrainer

_UNNAMED = re.compile(r"Variable(_\d+)?")


def import_run(
    module: "BaseTrainer", path: StrPath, batch: Any, restored: set[str], options: Mapping[str, Any]
) -> "LoadReport":
    """Load the weights, every optimizer's slots and the step."""
    from torchport.migrate import load_tf_checkpoint

    with open_checkpoint(path) as checkpoint:
        step = completed_steps(checkpoint, has_stage="stages" in module.config)
    defaults: dict[str, Any] = {"optimizer": list(module.named_optimizers.values())}
    network = module.model
    if batch is not None:
        batch = move_data_to_device(batch, module.device)
        if "example_inputs" not in options:
            network, defaults["example_inputs"] = _AllLosses(module), (batch,)
    with separate_logs(module), _without_unreached(module, batch):
        report = load_tf_checkpoint(network, path, **{**defaults, **options})
    module.global_step = step
    module.tf_import = {**report.carried(), "global_step": step}
    return report


def completed_steps(checkpoint: Checkpoint, has_stage: bool) -> int:
    """How many steps the checkpoint has behind it.

    edflow keeps the number of the last step in an unnamed variable. At an epoch's end it names the
    file after the next step, but for `ckpt_freq` after the last, which it repeats on resuming.
    """
    named = checkpoint.step or 0
    last_steps = [
        int(checkpoint[name])
        for name in checkpoint
        if _UNNAMED.fullmatch(name)
        and checkpoint.info(name).shape == ()
        and checkpoint.info(name).dtype == "int32"
        and not (has_stage and name == "Variable")
    ]
    return named + (named in last_steps and named - 1 not in last_steps)


class _AllLosses(nn.Module):
    """The model under its own names, run the way that training runs it.

    A model of several networks often has no `forward`, or one that leaves some of them out.
    """

    def __init__(self, module: "BaseTrainer") -> None:
        super().__init__()
        for store in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[store] = vars(module.model)[store]
        self._run = module._all_losses

    def forward(self, batch: Any) -> list[Tensor]:
        return list(self._run(batch).values())


@contextmanager
def _without_unreached(module: "BaseTrainer", batch: Any) -> Iterator[None]:
    """Hide a shared parameter from the optimizers whose loss does not depend on it.

    TensorFlow made no slots there, so its `/Adam` belongs to the first loss that does.
    """
    held = {name: trainable(optimizer) for name, optimizer in module.named_optimizers.items()}
    holders = Counter(p for parameters in held.values() for p in parameters)
    if batch is None or max(holders.values(), default=0) < 2:
        yield
        return
    with trial_run(module):
        losses = module._all_losses(batch)
    reached = {name: reached_parameters(losses[name]) & set(held[name]) for name in held}
    used = set().union(*reached.values())
    groups = {name: o.param_groups[0] for name, o in module.named_optimizers.items()}
    before = {name: group["params"] for name, group in groups.items()}
    try:
        for name, group in groups.items():
            group["params"] = [p for p in before[name] if p in reached[name] or p not in used]
        yield
    finally:
        for name, group in groups.items():
            group["params"] = before[name]

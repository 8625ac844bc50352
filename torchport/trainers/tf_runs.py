"""Taking up a checkpoint that edflow wrote with TensorFlow."""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from torchport.runtime.evaluation import evaluation_mode
from torchport.runtime.gradients import trainable
from torchport.trainers.losses import reached_parameters, separate_ops, trial_run
from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.errors import CheckpointError
from torchport_compat.files import StrPath
from torchport_compat.mapping.rules import NamePattern, Rules, read_rules
from torchport_compat.mapping.trace import module_tensors

if TYPE_CHECKING:
    from torchport.migrate import LoadReport
    from torchport.trainers.base import BaseTrainer

_UNNAMED = re.compile(r"Variable(_\d+)?")


def import_run(
    module: "BaseTrainer", path: StrPath, batch: Any, options: Mapping[str, Any]
) -> "LoadReport":
    """Load the weights, every optimizer's slots and the step."""
    with open_checkpoint(path) as checkpoint:
        step = completed_steps(checkpoint, has_stage="stages" in module.config)
    network = getattr(module.model, "_orig_mod", module.model)
    options = {"optimizer": list(module.named_optimizers.values()), **options}
    if batch is not None:
        batch = move_data_to_device(batch, module.device)
        if "example_inputs" not in options:
            network, options["example_inputs"] = _running_all_losses(network, module), (batch,)

    def left_out(purpose: str) -> set[str]:
        names = module.model.state_dict().keys() - module._chosen(purpose)
        return {name.removeprefix("_orig_mod.") for name in names}

    kept = left_out("restore")
    never_saved = kept & left_out("checkpoint")
    if absent := never_saved & module_tensors(network).keys():
        options["name_map"] = _also_keeping(options.get("name_map"), absent)
    with separate_ops(module), _without_unreached(module, batch), evaluation_mode(module.model):
        report = _load_all_but(kept - never_saved, network, path, options)
    module.global_step = step
    module.tf_import = {**report.carried(), "global_step": step}
    return report


def completed_steps(checkpoint: Checkpoint, has_stage: bool) -> int:
    """How many steps the checkpoint has behind it.

    edflow keeps the number of the last step in an unnamed variable. At an epoch's end it names the
    file after the next step, but for `ckpt_freq` after the last, which it repeats on resuming.
    """
    named = checkpoint.step or 0
    counters = {
        name: int(checkpoint[name])
        for name in filter(_UNNAMED.fullmatch, checkpoint)
        if checkpoint.info(name).shape == () and checkpoint.info(name).dtype == "int32"
    }
    if has_stage and len(counters) > 1:
        counters.pop("Variable", None)  # which is the stage
    last_steps = counters.values()
    return named + (named in last_steps and named - 1 not in last_steps)


def _load_all_but(
    kept: set[str], network: nn.Module, path: StrPath, options: dict[str, Any]
) -> "LoadReport":
    from torchport.migrate import load_tf_checkpoint

    if not kept:
        return load_tf_checkpoint(network, path, **options)
    # The kept parts take part in the matching, so that their variables cannot go to other layers.
    weights = copy.deepcopy(network.state_dict())
    states = {optimizer: dict(optimizer.state) for optimizer in options["optimizer"] or ()}
    report = load_tf_checkpoint(network, path, **{**options, "strict": False})
    unfilled = {*report.missing, *(mismatch.parameter for mismatch in report.mismatched)} - kept
    is_refused = bool(unfilled) and options.get("strict", True)

    undone = weights.keys() if is_refused else kept
    network.load_state_dict({name: weights[name] for name in undone}, strict=False)
    for name, parameter in network.named_parameters():
        for optimizer, before in states.items() if name in undone else ():
            optimizer.state.pop(parameter, None)
            if parameter in before:
                optimizer.state[parameter] = before[parameter]
    if is_refused:
        raise CheckpointError(
            f"{path} has no variable that fits {', '.join(sorted(unfilled)[:5])}. Leave them out "
            "of get_restore_variables, or give a name_map."
        )
    for name in kept:
        report.masks.pop(name, None)
        report.unmasked.pop(name, None)
    report.matches = [match for match in report.matches if match.parameter not in kept]
    report.kept = sorted({*report.kept, *kept})
    return report


def _also_keeping(name_map: Any, names: set[str]) -> Rules:
    rules = read_rules(name_map)
    return replace(rules, keep=(*rules.keep, *map(NamePattern, sorted(names))))


def _running_all_losses(network: nn.Module, module: "BaseTrainer") -> nn.Module:
    """A view of the network whose `forward` takes a batch and does what training does.

    A model of several networks often has no `forward`, or one that leaves some of them out.
    """
    view = object.__new__(type(network))
    vars(view).update(
        vars(network),
        forward=lambda batch: list(module._all_losses(batch).values()),
        _compiled_call_impl=None,
    )
    return view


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

"""Loading a checkpoint that edflow wrote with TensorFlow."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from torchport.runtime import StepModule
from torchport.runtime.steps.gradients import trainable
from torchport.trainers.losses import reached_parameters
from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.errors import CheckpointError
from torchport_compat.files import StrPath
from torchport_compat.mapping.rules import NamePattern, Rules, read_rules
from torchport_compat.mapping.trace import module_tensors
from torchport_compat.printing import listed
from torchport_compat.torch_utils.state import evaluation_mode, preserve_state
from torchport_compat.torch_utils.torch_internals import with_forward
from torchport_compat.torch_utils.wrappers import uncompiled_name, unwrap

if TYPE_CHECKING:
    from torchport.migrate import LoadReport

_UNNAMED = re.compile(r"Variable(_\d+)?")


AllLosses = Callable[[Any], Mapping[str, Tensor]]


def import_run(
    module: StepModule,
    path: StrPath,
    batch: Any,
    options: Mapping[str, Any],
    *,
    all_losses: AllLosses,
    unrestored: set[str],
    unsaved: set[str],
    has_stage: bool,
) -> "LoadReport":
    """Load the weights, every optimizer's slots and the step.

    Args:
        all_losses: Computes every optimizer's loss for a batch.
        unrestored: Variables that keep their values.
        unsaved: Variables that the trainer leaves out of its checkpoints.
        has_stage: Whether the checkpoint also holds a stage.
    """
    with open_checkpoint(path) as checkpoint:
        step = completed_steps(checkpoint, has_stage)
    network = unwrap(module.get_network())
    options = dict(options)
    if "optimizer" not in options:
        options["optimizer"] = list(module.named_optimizers.values())
    if batch is not None:
        batch = move_data_to_device(batch, module.device)
        if "example_inputs" not in options:
            # A model of several networks often has no `forward`, or one that leaves some out.
            network = with_forward(network, lambda batch: list(all_losses(batch).values()))
            options["example_inputs"] = (batch,)
    kept = set(map(uncompiled_name, unrestored))
    never_saved = set(map(uncompiled_name, unrestored & unsaved))
    if absent := never_saved & module_tensors(network).keys():
        options["name_map"] = _also_keeping(options.get("name_map"), absent)
    with _without_unreached(module, batch, all_losses), evaluation_mode(module.get_network()):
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
            f"{path} has no variable that fits {listed(sorted(unfilled), 5)}. Leave them out "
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


@contextmanager
def _without_unreached(module: StepModule, batch: Any, all_losses: AllLosses) -> Iterator[None]:
    """Hide a shared parameter from the optimizers whose loss does not depend on it.

    TensorFlow made no slots there, so its `/Adam` belongs to the first loss that does.
    """
    optimizers = {} if batch is None else module.named_optimizers
    held = {name: trainable(optimizer) for name, optimizer in optimizers.items()}
    holders = Counter(p for parameters in held.values() for p in parameters)
    if max(holders.values(), default=0) < 2:
        yield
        return
    with preserve_state(module):
        losses = all_losses(batch)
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

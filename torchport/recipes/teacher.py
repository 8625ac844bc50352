"""The network that a student learns from. It is neither trained nor saved."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from torchport.quantization.layers import remove_quantizers
from torchport.runtime.logic import StepLogic, network_of
from torchport.runtime.weights import holds_torch_weights, load_weights
from torchport_compat.checkpoint.locate import locate
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.files import StrPath
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.modifiers import Distillation
from torchport_compat.torch_utils.binding import TRAINING_FLAGS, forward_signature
from torchport_compat.torch_utils.state import device_of, evaluation_mode
from torchport_compat.torch_utils.wrappers import unwrap

DISABLE = "disable"  # SparseML's word for it

TeacherSource = nn.Module | StrPath


class Call(NamedTuple):
    """One call of the student. `path` names the part of the network, and is empty for the whole."""

    path: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: Any


def check_teacher(source: object, recipe: Recipe) -> None:
    """Refuse what is no teacher, and a teacher that the recipe would ignore."""
    if source is None or source == DISABLE:
        return
    if source == "self":
        raise ConfigError("teacher='self' is not supported. Give a checkpoint of the student.")
    if not isinstance(source, nn.Module | str | os.PathLike):
        raise ConfigError(
            f"teacher takes an nn.Module, a checkpoint's path or {DISABLE!r}, not a "
            f"{type(source).__name__}."
        )
    if not recipe.of_type(Distillation):
        raise ConfigError(
            f"There is a teacher, but {recipe.source} has no DistillationModifier. Add one, or "
            "leave the teacher out."
        )


class Teacher:
    """Answers the student's calls, in evaluation mode and without gradients.

    Args:
        source: A module, or a checkpoint that is loaded into a copy of the student's network.
    """

    def __init__(self, source: TeacherSource, student: nn.Module) -> None:
        self._student = unwrap(network_of(student))
        self._checkpoint = None if isinstance(source, nn.Module) else source
        self._module = source if isinstance(source, nn.Module) else _copy(self._student)
        self._home = device_of(self._module)
        self._network = unwrap(network_of(self._module))
        if self._network in set(student.modules()):
            raise ConfigError(
                "The teacher is a part of the module, so it would be trained, pruned and saved "
                "with it. Give it to the recipe only."
            )
        # Only a call shows how TensorFlow's variables are ordered and flattened.
        if self._checkpoint is not None and holds_torch_weights(self._checkpoint):
            self._load_native()
        elif self._checkpoint is not None:
            locate(self._checkpoint)  # refuses a wrong path now

    @property
    def kind(self) -> type[nn.Module]:
        return type(self._network)

    def answer(self, call: Call, modifier: Distillation) -> Any:
        """The teacher's outputs for the inputs of `call`."""
        is_twin = self.kind is type(self._student)
        part = self._network.get_submodule(call.path) if is_twin else self._network
        args, kwargs = _select_inputs(call, self._student.get_submodule(call.path), modifier)
        with suppress(TypeError):  # the call itself then says what does not fit
            signature = forward_signature(part)
            bound = signature.bind_partial(*args, **kwargs)
            if flags := [name for name in TRAINING_FLAGS if name in signature.parameters]:
                bound.arguments.update(dict.fromkeys(flags, False))
                args, kwargs = bound.args, bound.kwargs
        if self._checkpoint is not None:
            self._load(part, kwargs or args)
        if device_of(self._module) != (device := device_of(self._student)):
            self._module.to(device)
        with evaluation_mode(self._module):
            if isinstance(part, StepLogic):
                return part.teach(*args, **kwargs)
            return part(*args, **kwargs)

    def release(self) -> None:
        """Put the teacher back on the device where it was."""
        self._module.to(self._home)

    def _load(self, part: nn.Module, example_inputs: Any = None) -> None:
        assert self._checkpoint is not None
        load_weights(part, self._checkpoint, example_inputs)
        self._checkpoint = None

    def _load_native(self) -> None:
        """Load the whole module, or else the one network that it holds."""
        try:
            self._load(self._module)
        except CheckpointError:
            weights = set(self._module.parameters())
            holders = [
                part for part in self._module.children() if set(part.parameters()) == weights
            ]
            if not holders:
                raise
            self._load(holders[0])


def _copy(network: nn.Module) -> nn.Module:
    try:
        copied = copy.deepcopy(network)
    except Exception as error:
        raise ConfigError(
            f"The student cannot be copied to hold the teacher's weights ({error}). Load the "
            "teacher yourself, and give it as a module."
        ) from error
    remove_quantizers(copied)  # a resumed student has them, and TensorFlow's files leave them on
    return copied


def _select_inputs(
    call: Call, student: nn.Module, modifier: Distillation
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    keys = modifier.teacher_input_keys
    if keys is None:
        return call.args, call.kwargs
    is_one_mapping = len(call.args) == 1 and isinstance(call.args[0], Mapping)
    names = forward_signature(student).parameters
    given = call.args[0] if is_one_mapping else dict(zip(names, call.args, strict=False))
    given = {**given, **call.kwargs}
    if missing := [key for key in keys if key not in given]:
        modifier.refuse(
            f"the student has no input {missing[0]!r}; it is given {list(given)}",
            "Correct teacher_input_keys.",
        )
    chosen = {key: given[key] for key in keys}
    return ((chosen,), {}) if is_one_mapping else ((), chosen)

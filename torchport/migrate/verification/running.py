"""Running the module on the recorded inputs."""

import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchport.migrate.verification.activations import CapturedTensor, capture, to_array
from torchport.migrate.verification.difference import Array, is_numeric
from torchport.migrate.verification.recording import Recorded, named
from torchport_compat.errors import ConfigError
from torchport_compat.printing import listed
from torchport_compat.torch_utils.binding import TRAINING_FLAGS, bind_inputs, forward_signature
from torchport_compat.torch_utils.precision import full_precision
from torchport_compat.torch_utils.state import device_of, dry_run
from torchport_compat.torch_utils.trees import leaves_with_paths

_USUAL_INPUT = re.compile(r"x\d*|inputs?(_\w+|\d+)?|features|images?")
_TENSOR_INDEXED_BY_NAME = "Using a non-tuple sequence for multidimensional indexing"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ForwardPass(NamedTuple):
    """One forward pass. An output's key is its place in what `forward` returned: "0", "logits"."""

    channels_first: bool
    arguments: tuple[Any, ...]
    outputs: dict[str, Array]
    activations: list[CapturedTensor]


def leaf(name: str) -> str:
    """A TensorFlow name without its scopes."""
    return name.removesuffix(":0").rpartition("/")[2]


def choose_inputs(
    module: nn.Module, recording: list[Recorded], names: Sequence[str] | None
) -> list[Recorded]:
    """The recorded tensors that `forward` takes."""
    if names is not None:
        return [named(recording, name, "input") for name in names]
    plain, parameters = [t for t in recording if t.kind is None], _parameters(module)
    inputs = (
        [tensor for tensor in recording if tensor.kind == "input"]
        or [tensor for tensor in plain if tensor.name in parameters]
        or [tensor for tensor in plain if _USUAL_INPUT.fullmatch(tensor.name)]
    )
    if not inputs:
        held = listed((tensor.name for tensor in recording), 20) or "nothing"
        raise ConfigError(f"The recording holds {held}. Name its inputs with inputs= (--inputs).")
    return inputs


def arguments(
    module: nn.Module, inputs: list[Recorded], channels_first: bool
) -> Iterator[tuple[Any, ...]]:
    """The ways to call `forward`: by name or in order, or with a dictionary of features."""
    weight = next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))
    tensors = [to_tensor(recorded.value, weight, channels_first) for recorded in inputs]
    by_name = {leaf(recorded.name): x for recorded, x in zip(inputs, tensors, strict=True)}
    parameters = _parameters(module)
    required = {name for name, p in parameters.items() if p.default is p.empty} - {*TRAINING_FLAGS}
    if len(by_name) == len(inputs) and required <= by_name.keys() <= parameters.keys():
        defaults = {n: False if n in TRAINING_FLAGS else p.default for n, p in parameters.items()}
        yield tuple((defaults | by_name).values())
    elif not len(parameters) == 1 < len(inputs):
        yield tuple(tensors)
    if len(parameters) == 1 or len(required) == 1:
        features = {recorded.name: x for recorded, x in zip(inputs, tensors, strict=True)}
        yield (features,)


def run_module(
    module: nn.Module, inputs: list[Recorded], channels_first: bool, sizes: Collection[int] = ()
) -> ForwardPass:
    """Run in evaluation mode, keep the activations of the given sizes, and put everything back."""
    errors = []
    for values in arguments(module, inputs, channels_first):
        try:
            with (
                warnings.catch_warnings(),
                dry_run(module),
                full_precision(device_of(module)),
                capture(module, sizes) as activations,
            ):
                warnings.filterwarnings("ignore", _TENSOR_INDEXED_BY_NAME)
                bound = bind_inputs(module, values)
                result = module(*bound.args, **bound.kwargs)
        except Exception as error:
            errors.append(error)
        else:
            outputs = {
                ".".join(map(str, path)) or "output": to_array(value)
                for path, value in leaves_with_paths(result)
                if isinstance(value, Tensor)
            }
            return ForwardPass(channels_first, values, outputs, activations)
    # A KeyError shows that a dictionary was the right form, and names the feature that it lacks.
    raise next((error for error in errors if isinstance(error, KeyError)), errors[0])


@contextmanager
def using_batch_statistics(module: nn.Module) -> Iterator[None]:
    """Put each batch norm in training mode as it is called. `run_module` undoes what it learns."""

    def train(norm: nn.Module, _: object) -> None:
        norm.train()

    with ExitStack() as hooks:
        for layer in module.modules():
            if hasattr(layer, "running_mean"):
                hooks.enter_context(layer.register_forward_pre_hook(train))
        yield


def runs_that_work(
    module: nn.Module,
    inputs: list[Recorded],
    channels_first: bool | None,
    sizes: Collection[int] = (),
) -> Iterator[ForwardPass]:
    """Run on the inputs as recorded and then with channels first, unless the layout is given."""
    layouts = [bool(channels_first)]
    if channels_first is None and any(tensor.value.ndim > 2 for tensor in inputs):
        layouts.append(True)
    errors = []
    for layout in layouts:
        try:
            run = run_module(module, inputs, layout, sizes)
        except Exception as error:
            errors.append((layout, error))
        else:
            yield run
    if len(errors) == len(layouts):
        given = ", ".join(f"{x.name} {x.value.dtype} {list(x.value.shape)}" for x in inputs)
        attempts = "".join(
            f"\n  {'channels first' if layout else 'as recorded'}: {type(error).__name__}: {error}"
            for layout, error in errors
        )
        if len(_parameters(module)) == 1 < len(inputs):
            attempts += "\nIts forward takes one input, so it was given a dictionary of them all."
        raise ConfigError(
            f"{type(module).__name__} fails on the recorded inputs ({given}).{attempts}\n"
            "Choose and order them with inputs= (--inputs), or correct the module."
        ) from errors[-1][1]


def _parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
    parameters = forward_signature(module).parameters
    return {name: p for name, p in parameters.items() if p.kind in _POSITIONAL}


def to_tensor(array: Array, weight: Tensor, channels_first: bool) -> Any:
    if not is_numeric(array):
        return array
    if channels_first and array.ndim > 2:
        array = np.moveaxis(array, -1, 1)
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if tensor.is_floating_point():
        return tensor.to(weight.device, weight.dtype)
    return tensor.to(weight.device, torch.int64 if tensor.dtype == torch.int32 else tensor.dtype)

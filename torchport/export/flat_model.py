"""A module as its ONNX clients see it: named tensors in, and named tensors out."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchport.export.carried_buffers import carried_buffers, with_buffers
from torchport.export.errors import ExportError, root_cause
from torchport.export.naming import (
    Names,
    check_known,
    named_tensors,
    path_name,
    renamed,
    unused_name,
)
from torchport.nn import RNN
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import KeyPath, leaves_with_paths, map_leaves


class FlatModel(nn.Module):
    """Wraps a module to take and give flat tuples of tensors, its states among them.

    Attributes:
        examples: An example of each ONNX input, by name.
        output_names: The names of the results of `forward`.
        transposed: The inputs and outputs whose channels are last in ONNX.
    """

    def __init__(
        self,
        module: nn.Module,
        arguments: inspect.BoundArguments,
        *,
        channels_last: bool | Sequence[str],
        input_names: Names | None,
        output_names: Names | None,
    ) -> None:
        super().__init__()
        self.module = module
        self._signature = arguments.signature
        self._template = map_leaves(
            lambda leaf: Tensor if isinstance(leaf, Tensor) else leaf, arguments.arguments
        )
        inputs = named_tensors(arguments.arguments)
        if not inputs:
            raise ConfigError(
                "example_inputs holds no tensor. Give a tuple of forward's arguments."
            )
        self._stateful = {
            path: layer
            for path, layer in module.named_modules()
            if isinstance(layer, RNN) and layer.stateful
        }
        run = partial(self._first_run, list(inputs.values()))
        self._carried = carried_buffers(module, run)
        with with_buffers(module, self._buffers_now()):
            outputs, following = run(), self._buffers_now()
        self._state_counts = {
            path: len(layer.states) for path, layer in self._stateful.items() if layer.states
        }
        for name, state in self._states("state").items():
            inputs[unused_name(name, inputs)] = state
        for name, state in self._states("next_state").items():
            outputs[unused_name(name, outputs)] = state
        for path, state in self._buffers_now().items():
            name = unused_name(path.replace(".", "_"), inputs)
            inputs[name], outputs[unused_name(f"next_{name}", outputs)] = state, following[path]

        names = renamed(list(inputs), input_names, "input_names")
        self.output_names: list[str] = []
        for name in renamed(list(outputs), output_names, "output_names"):
            self.output_names.append(unused_name(name, [*names, *self.output_names], "_output"))
        inputs = dict(zip(names, inputs.values(), strict=True))
        outputs = dict(zip(self.output_names, outputs.values(), strict=True))
        for name in (name for name, x in (inputs | outputs).items() if x.is_complex()):
            raise ExportError(
                f"{name!r} is complex, and ONNX Runtime takes and gives only real tensors. Pass "
                "its two parts, by torch.view_as_real and torch.view_as_complex."
            )
        self.transposed = _choose_transposed(channels_last, inputs, outputs)
        self.examples = {
            name: self._move_channels(name, tensor, 1, -1) for name, tensor in inputs.items()
        }

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [
            self._move_channels(name, tensor, -1, 1)
            for name, tensor in zip(self.examples, tensors, strict=True)
        ]
        given = {path: inputs.pop() for path in reversed(self._carried)}
        for path, count in reversed(self._state_counts.items()):
            inputs, self._stateful[path].states = inputs[:-count], inputs[-count:]
        with with_buffers(self.module, given):
            outputs = [*named_tensors(self._call(inputs), ("output",)).values()]
            outputs += [*self._states("next_state").values(), *self._buffers_now().values()]
        for layer in self._stateful.values():
            layer.states = None
        return tuple(
            self._move_channels(name, tensor, 1, -1)
            for name, tensor in zip(self.output_names, outputs, strict=True)
        )

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        values = map_leaves(
            lambda leaf: next(remaining) if leaf is Tensor else leaf, self._template
        )
        bound = inspect.BoundArguments(self._signature, values)
        return self.module(*bound.args, **bound.kwargs)

    def _first_run(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        for layer in self._stateful.values():
            layer.states = None
        try:
            result = self._call([tensor.clone() for tensor in tensors])
        except Exception as error:
            raise ExportError(
                f"The module fails on the example inputs, of the shapes "
                f"{[list(tensor.shape) for tensor in tensors]}. {root_cause(error)}."
            ) from error
        for path, leaf in leaves_with_paths(result, ("output",)):
            _check_output(path, leaf)
        if outputs := named_tensors(result, ("output",)):
            return outputs
        raise ExportError("forward returns no tensor, so there is nothing to export.")

    def _buffers_now(self) -> dict[str, Tensor]:
        return {path: self.module.get_buffer(path) for path in self._carried}

    def _states(self, word: str) -> dict[str, Tensor]:
        return {
            f"{path.replace('.', '_')}_{word}_{number}".lstrip("_"): state
            for path in self._state_counts
            for number, state in enumerate(self._stateful[path].states or (), 1)
        }

    def _move_channels(self, name: str, tensor: Tensor, source: int, target: int) -> Tensor:
        if name not in self.transposed:
            return tensor
        # Contiguous, because forward may call view() on what it is given.
        return torch.movedim(tensor, source, target).contiguous()


def _check_output(path: KeyPath, leaf: Any) -> None:
    if leaf is not None and not isinstance(leaf, Tensor):
        raise ExportError(
            f"The output {path_name(path, '.')!r} is of type {type(leaf).__name__}, but ONNX "
            "gives only tensors. Return tensors, or dictionaries and tuples of them."
        )


def _choose_transposed(
    choice: bool | Sequence[str], inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> frozenset[str]:
    tensors = inputs | outputs
    if isinstance(choice, bool):
        images = frozenset(name for name, tensor in tensors.items() if choice and tensor.dim() > 3)
        if choice and images.isdisjoint(inputs):
            raise ConfigError(
                "channels_last=True found no input of four axes or more. Name the tensors whose "
                f"channels are to be last, as in channels_last=[{next(iter(inputs))!r}]."
            )
        return images
    names = [choice] if isinstance(choice, str) else choice
    check_known(names, list(tensors), "channels_last")
    if flat := [name for name in names if tensors[name].dim() < 3]:
        raise ConfigError(f"channels_last names {flat[0]!r}, which has fewer than three axes.")
    return frozenset(names)

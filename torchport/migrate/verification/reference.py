"""A recording that is made by the translation of a graph, without TensorFlow."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchport.migrate.verification.activations import to_array
from torchport.migrate.verification.difference import Array
from torchport.migrate.verification.recording import Recorded
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.graph import Graph, TensorSpec
from torchport_compat.paths import is_file, is_folder, model_path, with_ending
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.rng import preserve_rng
from torchport_compat.torch_utils.state import preserve_state
from torchport_compat.torch_utils.torch_internals import ConvBase, NormBase

_MODEL_SUFFIXES = (".meta", ".index", ".pb", ".pbtxt", ".h5", ".hdf5", ".keras")
_BATCH_SIZE = 4
_UNKNOWN_SIZE = 32
_OPS = {nn.Linear: "MatMul", ConvBase: "Conv", NormBase: "FusedBatchNorm", nn.Embedding: "Gather"}


class GraphRecording(NamedTuple):
    """What a graph's translation computed. It serves wherever a recording does."""

    tensors: list[Recorded]


class Reference:
    """A graph's translation, which stands in for TensorFlow.

    Attributes:
        inputs: The type and the declared shape of each input, by name.
        batch_normed: The norms that `record` saw use the batch's statistics, as in training.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        # The translator is a large import, and a load with no graph has no use for it.
        from torchport.translation.choosing import choose
        from torchport.translation.ir import FORWARD, Request
        from torchport.translation.normalize.modes import mode_placeholders
        from torchport.translation.pipeline import translate_graph

        choice = choose(graph, inputs=inputs, outputs=outputs, modes=mode_placeholders(graph))
        request = Request(choice.inputs, choice.outputs, choice.fixed, names=choice.names)
        with preserve_rng(torch.device("cpu")):
            translation = translate_graph(graph, request, check=False)
            self._network = translation.module()
        self.inputs: dict[str, TensorSpec] = {
            choice.names.get(ref, str(ref)): translation.specs[ref]
            for ref in translation.arguments[FORWARD]
        }
        self._outputs = [choice.names.get(ref, str(ref)) for ref in choice.outputs]
        self.batch_normed: set[str] = set()
        self._scopes: dict[str, str] = {}  # of the layers, by their paths in the translation
        for variable, matches in translation.homes.items():
            for path in (match.parameter.rpartition(".")[0] for match in matches):
                self._scopes.setdefault(path, scope_of(variable))

    @property
    def has_only_layers(self) -> bool:
        """Whether every variable lies in one of the layers that `record` gives."""
        layers = map(self._network.get_submodule, self._scopes)
        return "" not in self._scopes and all(
            type(x).forward is not nn.Module.forward for x in layers
        )

    def drop_weights(self) -> None:
        """Free the translation's memory. It cannot record after this."""
        for parameter in self._network.parameters():
            parameter.data = parameter.new_empty(0)

    def random_inputs(self) -> list[Array]:
        """Numbers between -1 and 1, and whole ones that are 0 or 1."""
        random, values = np.random.default_rng(0), []
        for name, spec in self.inputs.items():
            if spec.shape is None or spec.dtype is None:
                raise ConfigError(f"The graph does not give the shape of {name}. Make a recording.")
            usual = [_BATCH_SIZE, *[_UNKNOWN_SIZE] * len(spec.shape)]
            shape = [size or default for size, default in zip(spec.shape, usual, strict=False)]
            is_float = spec.dtype.startswith("float")
            drawn = random.uniform(-1, 1, shape) if is_float else random.integers(0, 2, shape)
            values.append(np.asarray(drawn, spec.dtype))
        return values

    def record(self, values: Sequence[Array], seed: int = 0) -> list[Recorded]:
        """The inputs, the result of each layer that has weights, and the outputs."""
        layers: dict[str, Recorded] = {}

        def note(name: str, layer: nn.Module, _: object, options: Any, result: Any) -> None:
            if isinstance(layer, NormBase) and options.get("training") is True:
                self.batch_normed.add(name)
            if (tensor := next(iter(trees.tensors([result])), None)) is not None:
                is_map = isinstance(layer, ConvBase | NormBase) and tensor.ndim > 2
                value = to_array(tensor.movedim(1, -1) if is_map else tensor)
                ops = tuple({"type": op} for kind, op in _OPS.items() if isinstance(layer, kind))
                after = tuple(layers)[-1:]
                layers.setdefault(name, Recorded(name, value, "layer", after, ops, automatic=True))

        # A stateful network starts each recording from its saved state.
        with ExitStack() as hooks, torch.no_grad(), preserve_state(self._network, weights=False):
            torch.default_generator.manual_seed(seed)
            for path, scope in self._scopes.items():
                if path:
                    layer = self._network.get_submodule(path)
                    hooks.enter_context(
                        layer.register_forward_hook(partial(note, scope), with_kwargs=True)
                    )
            results: list[Tensor] = list(trees.tensors([self._network(*map(torch.tensor, values))]))
        return [
            *(Recorded(name, x, "input") for name, x in zip(self.inputs, values, strict=True)),
            *layers.values(),
            *(
                Recorded(name, to_array(result), "output", tuple(layers)[-1:])
                for name, result in zip(self._outputs, results, strict=True)
            ),
        ]


def scope_of(variable: str) -> str:
    """The name of the layer that a variable belongs to."""
    return variable.rpartition("/")[0] or variable


def holds_graph(source: StrPath | Mapping[str, Any] | GraphRecording) -> bool:
    """Whether a path leads to what TensorFlow saved, and not to a recording."""
    if isinstance(source, Mapping | GraphRecording):
        return isinstance(source, GraphRecording)
    path = model_path(source)
    is_prefix = any(is_file(with_ending(path, ending)) for ending in (".index", ".meta"))
    is_graph = path.suffix in _MODEL_SUFFIXES or path.name == "checkpoint"
    return is_folder(path) or is_prefix or is_graph


def record_graph(
    path: StrPath, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> GraphRecording:
    """What a graph's translation computes from random inputs."""
    from torchport.translation.reading import read_model
    from torchport.translation.saved_model import flatten

    graph = read_model(path)
    with graph.checkpoint or nullcontext():
        reference = Reference(flatten(graph), inputs, outputs)
        return GraphRecording(reference.record(reference.random_inputs()))

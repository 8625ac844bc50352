"""Where a recurrent layer's activations differ from TensorFlow's, or may."""

import re
from collections.abc import Iterator

from torch import nn

from torchport_compat.graph import Node
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.layers import Layer

_ACTIVATIONS = ("tanh", "relu", "sigmoid", "linear")
_GATES = {
    "sigmoid": '"sigmoid"',
    "hard_sigmoid": '"hard_sigmoid"',
    "hardsigmoid": "torch.nn.functional.hardsigmoid",
}


def cell_problems(
    source: Layer, layer: nn.Module, node: Node | None, metadata: CheckpointMetadata
) -> Iterator[str]:
    """`node` is the operation that uses the cell's kernel, if there is a graph."""
    settings = metadata.config(source.ports[0].name)
    activation, gates = settings.get("activation"), settings.get("recurrent_activation")
    if metadata.graph and node:
        inside = list(metadata.graph.in_scope(node.name.rpartition("/")[0]))
        ops = {other.op for other in inside}
        # Keras's hard sigmoid clips too, but then the cell has no Sigmoid.
        is_clipped = "Sigmoid" in ops and any("/clip_by_value" in other.name for other in inside)
        if is_clipped and not any(getattr(layer, key, None) for key in ("cell_clip", "proj_clip")):
            yield (
                "TensorFlow's cell clips its state or its projection, and the module's does not. "
                "Use torchport.nn.LSTMCell with cell_clip or proj_clip."
            )
        activation = "tanh" if "Tanh" in ops else "relu" if "Relu" in ops else None
        gates = "sigmoid" if "Sigmoid" in ops else "hard_sigmoid" if "Minimum" in ops else None
    elif gates == "hard_sigmoid" and "seed" in settings:  # only Keras 3's cells have a seed
        gates = "hardsigmoid"  # it changed the slope to torch's

    ours = _function(layer, "activation", getattr(layer, "nonlinearity", "tanh"))
    if ours != activation and ours in _ACTIVATIONS and activation in _ACTIVATIONS:
        yield (
            f"TensorFlow's cell uses {activation}, and the module's {ours}. Use a cell of "
            f'torchport.nn with activation="{activation}".'
        )
    # Only Keras's own cells have a choice of gates, and only their kernels need no steps.
    if source.cell and source.cell.gates > 1 and not source.ports[0].steps:
        ours = _function(layer, "recurrent_activation", "sigmoid")
        if ours != gates and ours in _GATES and str(gates) in _GATES:
            yield (
                f"TensorFlow's gates use {gates}, and the module's {ours}. Use a cell of "
                f"torchport.nn with recurrent_activation={_GATES[str(gates)]}."
            )
        elif ours == "sigmoid" and not gates and (writer := _with_hard_gates(metadata)):
            yield (
                f"{writer} has hard_sigmoid gates by default, the module's are sigmoid, and "
                "nothing says which these were. Compare the outputs with torchport.verify, and use "
                'a cell of torchport.nn with recurrent_activation="hard_sigmoid" if they differ.'
            )


def _function(layer: nn.Module, attribute: str, in_torch: str) -> str | None:
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return in_torch
    return getattr(getattr(layer, attribute, None), "__name__", None)


def _with_hard_gates(metadata: CheckpointMetadata) -> str | None:
    """What wrote the checkpoint, if it may be from before Keras 2.3."""
    if re.match(r"[01]\.|2\.[012]\.", metadata.keras_version or ""):
        return f"Keras {metadata.keras_version}"
    return "Keras in TensorFlow 1" if metadata.is_tf1 else None

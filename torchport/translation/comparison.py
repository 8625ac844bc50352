"""The commands with which a user compares a translation with TensorFlow itself."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchport.translation.ir import FORWARD, Program, Value
from torchport.translation.normalize.modes import mode_placeholders
from torchport.translation.pipeline import Translation
from torchport.translation.training.plan import Training

YOUR_BATCH = "your_batch.npz"
# What each kind of switch is fed, for the graph to do what the network does after `eval()`.
_IN_EVALUATION = {"training": False, "evaluation": True, "keep_prob": 1, "rate": 0}


def comparison_commands(translation: Translation, folder: Path) -> list[list[Any]]:
    """The words of each command: to get the recorder, to record, and to verify."""
    record, arguments = _recorder(translation), translation.arguments[FORWARD]
    inputs: list[Any] = [*arguments]
    outputs: list[Any] = [*translation.request.outputs]
    if objects := translation.graph.objects:  # TensorFlow knows a signature's tensors by their keys
        names, (key,) = translation.request.names, translation.graph.signatures
        if key not in objects.signatures or not names.keys() >= {*inputs, *outputs}:
            return []
        inputs, outputs = ([names[ref] for ref in refs] for refs in (inputs, outputs))
        record += ["--signature", key] if key != "serving_default" else []
    if translation.graph.keras:  # Keras names its tensors anew, so only a whole model is recorded
        (whole,) = translation.graph.signatures.values()
        ends = [[spec.ref for spec in side.values()] for side in (whole.inputs, whole.outputs)]
        if ends != [inputs, outputs]:
            return []
    else:
        record += ["--inputs", *inputs] if inputs else []
        record += ["--outputs", *outputs]
    record += _option("--feed", dict(_feeds(translation)))
    if not all(_takes_noise(translation.program, translation.program.inputs[x]) for x in arguments):
        record += ["--data", YOUR_BATCH]
    verify = ["torchport", "verify", folder, "recording.npz"]
    verify += ["--batch-statistics"] if translation.is_saved_in_training else []
    return [["torchport", "verify", "--recorder"], record, verify]


def recording_of_training(translation: Translation, training: Training) -> list[Any]:
    """The words of the command that records losses too. There are none if no tensor is the loss."""
    objectives = [training.reported] if training.reported else training.objectives
    parts = [part for objective in objectives for part in objective.whole]
    graph, request = translation.graph, translation.request
    if len(parts) != 1 or parts[0].factor != 1 or parts[0].direction:
        return []
    if graph.spec(loss := parts[0].tensor).shape not in ((), None):
        return []
    feeds = dict(_feeds(translation, training.op, loss.node))
    modes = mode_placeholders(graph)
    flags = {name: not x for name, x in feeds.items() if name in modes and isinstance(x, bool)}
    shapes = [translation.specs[ref].shape for ref in request.inputs]
    return [
        *_recorder(translation),
        *("--inputs", *request.inputs, "--outputs", *request.outputs),
        *("--train-op", training.op, "--loss", loss),
        *_option("--feed", feeds),
        *_option("--train-feed", flags),
        *("--data", YOUR_BATCH, "--batch-size", next((x[0] for x in shapes if x and x[0]), 8)),
    ]


def _recorder(translation: Translation) -> list[Any]:
    source = translation.graph.path
    source = source.parent if source.name.startswith("saved_model.") else source
    source = source.with_suffix("") if source.suffix == ".meta" else source
    return ["python", "record_outputs.py", source, "--no-layers"]


def _option(flag: str, values: Mapping[str, Any]) -> list[str]:
    words = [f"{name}={json.dumps(value)}" for name, value in values.items()]
    return [flag, *words] if words else []


def _takes_noise(program: Program, value: Value) -> bool:
    """Whether the recorder can make an input up. Keras declares the ids of words as floats."""
    is_cast = any(
        op.kind == "Cast" and not op.outputs[0].is_float for op in program.users.get(value, ())
    )
    has_sizes = value.shape is not None and value.rank != 0 and None not in value.shape[1:]
    return value.is_float and has_sizes and not is_cast


def _feeds(translation: Translation, *others: str) -> Iterator[tuple[str, Any]]:
    graph, request = translation.graph, translation.request
    given = [*request.inputs, *request.fixed]
    needed = graph.needed([*(ref.node for ref in request.outputs), *others], given)
    read = {ref for name in needed for ref in graph.nodes[name].inputs}
    for ref, value in request.fixed.items():
        if ref in read:
            yield (
                request.names.get(ref, str(ref)) if graph.has_objects else str(ref),
                np.asarray(value).tolist(),
            )
    for name, role in mode_placeholders(graph).items():
        if name in needed:
            yield name, _IN_EVALUATION[role]
    for name, node in graph.nodes.items():  # a graph that was built for training has constants
        scope, _, role = name.rpartition("/")
        is_dropout = "dropout" in scope.lower() and role in ("keep_prob", "rate")
        if is_dropout and node.op == "Const" and name in needed:
            yield name, _IN_EVALUATION[role]

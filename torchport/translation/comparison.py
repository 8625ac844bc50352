"""The commands with which a user compares a translation with TensorFlow itself."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchport.translation.ir import FORWARD, Program, Value
from torchport.translation.normalize.modes import mode_placeholders
from torchport.translation.pipeline import Translation

YOUR_BATCH = "your_batch.npz"
# What each kind of switch is fed, for the graph to do what the network does after `eval()`.
_IN_EVALUATION = {"training": False, "evaluation": True, "keep_prob": 1, "rate": 0}


def comparison_commands(translation: Translation, folder: Path) -> list[list[Any]]:
    """The words of each command: to get the recorder, to record, and to verify."""
    source, arguments = translation.graph.path, translation.arguments[FORWARD]
    source = source.parent if source.name.startswith("saved_model.") else source
    record: list[Any] = ["python", "record_outputs.py"]
    record += [source.with_suffix("") if source.suffix == ".meta" else source, "--no-layers"]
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
    if feeds := dict(_feeds(translation)):
        record += ["--feed", *(f"{name}={json.dumps(value)}" for name, value in feeds.items())]
    if not all(_takes_noise(translation.program, translation.program.inputs[x]) for x in arguments):
        record += ["--data", YOUR_BATCH]
    verify = ["torchport", "verify", folder, "recording.npz"]
    verify += ["--batch-statistics"] if translation.is_saved_in_training else []
    return [["torchport", "verify", "--recorder"], record, verify]


def _takes_noise(program: Program, value: Value) -> bool:
    """Whether the recorder can make an input up. Keras declares the ids of words as floats."""
    is_cast = any(
        op.kind == "Cast" and not op.outputs[0].is_float for op in program.users.get(value, ())
    )
    has_sizes = value.shape is not None and value.rank != 0 and None not in value.shape[1:]
    return value.is_float and has_sizes and not is_cast


def _feeds(translation: Translation) -> Iterator[tuple[str, Any]]:
    graph, request = translation.graph, translation.request
    given = [*request.inputs, *request.fixed]
    needed = graph.needed([ref.node for ref in request.outputs], given)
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

"""A Keras file as a `Graph`, so that it is cut, inspected and written as any other is."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchport.translation.inference import make
from torchport.translation.ir import MALFORMED, Op, Value, ordered
from torchport.translation.keras import layers  # noqa: F401
from torchport.translation.keras.calls import Tensor
from torchport.translation.keras.config import (
    MODELS,
    Arguments,
    KerasLayer,
    flatten,
    parse_model,
)
from torchport.translation.keras.scopes import find_scopes
from torchport.translation.keras.tracing import TooManyCalls, Tracer
from torchport.translation.keras.unsaved import freeze_untrained, join_shared
from torchport.translation.keras.version import Version, find_version
from torchport.translation.keras.weights import Keys, Slot, find_weights, in_order
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph import Graph, Node, Ref, Signature, TensorSpec, Variable
from torchport_compat.graph.keras_info import KerasInfo, KerasOutput, KerasWeight
from torchport_compat.printing import listed

_BY_HAND = "write the module by hand and load the weights with `load_tf_checkpoint`."


def keras_graph(checkpoint: Checkpoint) -> Graph:
    """The graph of the model in a Keras file. It takes the checkpoint as its own.

    Raises:
        CheckpointError: If the file describes no sequential or functional model.
    """

    def refusal(reason: str) -> CheckpointError:
        return CheckpointError(printable(f"Cannot translate {checkpoint.path}: {reason}"))

    if not (config := checkpoint.keras_config()):
        raise refusal(f"it holds only weights. Give a file from `model.save`, or {_BY_HAND}")
    try:
        version = find_version(checkpoint.keras_version(), config)
        if not version.since(2):
            raise refusal(f"Keras 1 wrote it. Save it again with Keras 2, or {_BY_HAND}")
        model = parse_model(config, version)
        if model.kind not in MODELS:
            raise refusal(
                f"its model is a subclass, {config['class_name']!r:.80}, whose code no file holds. "
                f"Export it as a SavedModel and translate that, or {_BY_HAND}"
            )
        if checkpoint.keras_backend() == "theano" and any(map(_has_windows, model.walk())):
            raise refusal(
                "Theano trained it, which flips a convolution's kernel and pads in its own way. "
                "Load it and save it again with Keras 2.2 on TensorFlow, which converts it."
            )
        return _build(model, version, checkpoint)
    except TooManyCalls as error:
        raise refusal(f"{error}.") from error
    except CheckpointError:
        raise
    except (*MALFORMED, RecursionError) as error:
        raise refusal(
            f"its configuration is not one that Keras writes ({error!r:.200}). Save it again."
        ) from error


def _has_windows(layer: KerasLayer) -> bool:
    return "Conv" in layer.kind or layer.settings.values.get("padding") == "same"


def _build(model: KerasLayer, version: Version, checkpoint: Checkpoint) -> Graph:
    keys, unusual = find_weights(model, checkpoint)
    warnings = join_shared(model, keys, checkpoint)
    if version.is_standalone or version.is_tensorflow_1:
        freeze_untrained(model, keys, checkpoint)
    scopes = find_scopes(model)
    trained, others = in_order(model, keys)
    variables = {
        slot: _variable(slot, scopes, keys, checkpoint, is_trained=is_trained)
        for is_trained, slots in ((False, others), (True, trained))
        for slot in slots
    }
    values = {
        layer: {name: _leaf(variables[Slot(layer, name)]) for name in keys.get(layer, ())}
        for layer in model.walk()
    }
    tracer = Tracer(version, values, scopes, unusual)
    inputs = _inputs(model)
    outputs = tracer.run(model, Arguments([[Tensor(x) for x in inputs.values()]], {}))

    extras = [x for y in outputs for x in (y.value, y.mask, y.logits and y.logits[1]) if x]
    extras += [*tracer.losses, *(value for value, _ in tracer.activities)]
    leaves = [*inputs.values(), *(x for own in values.values() for x in own.values())]
    names = _node_names(ordered(value.op for value in (*leaves, *extras)))

    def ref(value: Value) -> Ref:
        return Ref(names[value.op], value.index)

    def specs(tensors: Mapping[str, Value]) -> dict[str, TensorSpec]:
        return {key: TensorSpec(ref(x), x.dtype, x.shape) for key, x in tensors.items()}

    def described(name: str, y: Tensor) -> KerasOutput:
        activation, logits = (y.logits[0], ref(y.logits[1])) if y.logits else (None, None)
        return KerasOutput(name, ref(y.value), ref(y.mask) if y.mask else None, activation, logits)

    named = dict(zip(_output_names(model, len(outputs)), outputs, strict=True))
    dtypes = {name: tuple(value.dtype for value in op.outputs) for op, name in names.items()}
    return Graph(
        checkpoint.path,
        "keras",
        {name: _node(op, name, map(ref, op.inputs)) for op, name in names.items()},
        lambda node: dtypes[node.name],
        variables={variable.name: variable for variable in variables.values()},
        signatures={
            "serving_default": Signature(
                specs(inputs), specs({name: y.value for name, y in named.items()})
            )
        },
        checkpoint=checkpoint,
        keras=KerasInfo(
            version.number,
            checkpoint.keras_compile_config(),
            tuple(_weight(slot, variables[slot]) for slot in dict.fromkeys([*trained, *others])),
            tuple(described(name, y) for name, y in named.items()),
            tuple((ref(value), penalty) for value, penalty in tracer.activities),
            tuple(map(ref, tracer.losses)),
            (*warnings, *tracer.model.warnings, *_about_precision(model)),
        ),
    )


def _variable(
    slot: Slot,
    scopes: Mapping[KerasLayer, str],
    keys: Keys,
    checkpoint: Checkpoint,
    *,
    is_trained: bool,
) -> Variable:
    key = keys[slot.layer][slot.name]
    info = checkpoint.info(key)
    dtype = "float32" if "float" in info.dtype else info.dtype
    name = f"{scopes[slot.layer]}/{slot.name}"
    return Variable(name, key, dtype, info.shape, is_trained and dtype == "float32")


def _leaf(variable: Variable) -> Value:
    attrs = {"variable": variable.name, "trainable": variable.trainable}
    return make("Variable", (), attrs, variable.name, [(variable.dtype, variable.shape)]).outputs[0]


def _weight(slot: Slot, variable: Variable) -> KerasWeight:
    """The settings say "recurrent_regularizer" for the weight "recurrent_kernel"."""
    name, settings = slot.name.rpartition("/")[2], slot.layer.settings.values
    stem = name.removesuffix("_kernel")
    if slot.layer.kind.startswith("Depthwise") and name == "kernel":
        stem = "depthwise"
    found = (settings.get(f"{stem}_{kind}") for kind in ("regularizer", "constraint"))
    return KerasWeight(variable.name, *found)


def _inputs(model: KerasLayer) -> dict[str, Value]:
    named = {layer.name: layer for layer in model.parts.values()}
    if model.kind != "Sequential":
        return {x.layer: _placeholder(x.layer, named[x.layer]) for x in flatten(model.inputs)}
    first = next(iter(named.values()))
    name = first.name if first.kind == "InputLayer" else f"{first.name}_input"
    built = model.settings.values.get("build_input_shape") or model.input_shape
    declaring = next((layer for layer in first.walk() if _declared_shape(layer)), first)
    return {name: _placeholder(name, declaring, built)}


def _declared_shape(layer: KerasLayer) -> Any:
    values = layer.settings.values
    return values.get("batch_shape") or values.get("batch_input_shape")


def _placeholder(name: str, layer: KerasLayer, otherwise: Any = None) -> Value:
    values, declared = layer.settings.values, _declared_shape(layer) or otherwise
    if values.get("sparse") or values.get("ragged"):
        raise CheckpointError(
            printable(
                f"The input {name!r} is sparse or ragged, and only dense ones are translated. Save "
                f"the model with a dense input, or {_BY_HAND}"
            )
        )
    dtype = values.get("dtype") if isinstance(values.get("dtype"), str) else "float32"
    shape = None if declared is None else tuple(x and int(x) for x in declared)
    attrs = {"dtype": dtype, "shape": shape}
    return make("Placeholder", (), attrs, name.replace(":", "_"), [(str(dtype), shape)]).outputs[0]


def _output_names(model: KerasLayer, count: int) -> list[str]:
    """A dictionary's keys, or else the layers' names, numbered where one stands twice."""
    if isinstance(model.outputs, dict) and len(model.outputs) == count:
        return sorted(model.outputs)
    if model.kind == "Sequential":
        wanted = [list(model.parts.values())[-1].name] * count
    else:
        wanted = [link.layer for link in flatten(model.outputs)]
    earlier = (wanted[:place].count(name) for place, name in enumerate(wanted))
    return [f"{name}_{n}" if n else name for name, n in zip(wanted, earlier, strict=True)]


def _node_names(ops: Iterable[Op]) -> dict[Op, str]:
    names: dict[Op, str] = {}
    taken: dict[str, int] = {}
    for op in ops:
        name = stem = op.name or op.kind
        while name in taken:
            taken[stem] += 1
            name = f"{stem}_{taken[stem]}"
        names[op], taken[name] = name, 0
    return names


def _node(op: Op, name: str, inputs: Iterable[Ref]) -> Node:
    attrs = {**op.attrs, "_name": op.name, "_output_shapes": tuple(x.shape for x in op.outputs)}
    if not op.inputs:
        attrs |= {"dtype": op.outputs[0].dtype, "shape": op.outputs[0].shape}
    return Node(name, op.kind, tuple(inputs), (), attrs)


def _about_precision(model: KerasLayer) -> list[str]:
    def policy(layer: KerasLayer) -> Any:
        dtype = layer.settings.values.get("dtype")
        return dtype.get("config", {}).get("name") if isinstance(dtype, dict) else dtype

    inner = (x for x in model.walk() if x.kind != "InputLayer" and not x.kind.startswith("ops."))
    others = sorted({name for x in inner if "float" in (name := str(policy(x)))} - {"float32"})
    return [f"The model computed in {listed(others)}, and its port computes in float32."] * bool(
        others
    )

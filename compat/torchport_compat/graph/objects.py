"""What a TensorFlow 2 SavedModel's object graph says: names, layers, and traced functions."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torchport_compat.checkpoint.keras_json import parse_config, saved_model_objects
from torchport_compat.graph.attributes import decode_dtype, decode_shape
from torchport_compat.graph.graph import Graph
from torchport_compat.graph.messages import GraphDamage
from torchport_compat.graph.object_info import Objects, SavedLayer, Trace
from torchport_compat.graph.structure import Ref, TensorSpec

# These reach the same objects as the attributes do, but by paths that name no layer.
_LISTS = re.compile(
    r"_?(all_|(non_)?trainable_)?(variables|weights)|signatures|.*optimizer.*|regularization_losses"
    r"|_self_.*|_tracked|_misc_assets"
)
_NUMBERED_LAYER = re.compile(r"layer(_with_weights)?-\d+")
_PLURAL = re.compile(r"(?<=layer|block|stage)s$|(?<=unit|cell)s$|(?<=state)s$")
_LONGEST_PATH = 400


def with_objects(graph: Graph, saved: Any) -> Graph:
    """The graph with what its `SavedObjectGraph` adds, and with its variables' trainable flags."""
    objects = saved.nodes
    linked = [child.node_id for item in objects for child in item.children]
    linked += [n for trace in saved.concrete_functions.values() for n in trace.bound_inputs]
    if not all(0 <= index < len(objects) for index in linked):
        raise GraphDamage("it refers to an object that is not there")
    metadata, nodes = _keras_metadata(graph, objects), _nodes(graph, objects)
    paths, frozen = _paths(objects, metadata), {nodes.get(index) for index in _frozen(objects)}
    # Earlier versions of Keras 3 list copies, which start from the variables that the model reads.
    copies = (graph.nodes.get(f"{name}/Initializer/ReadVariableOp") for name in frozen)
    frozen |= {ref.node for node in copies if node for ref in node.inputs}
    variables, functions = dict(graph.variables), {}
    for index, name in nodes.items():
        if name in variables and index < len(objects):
            is_trainable = objects[index].variable.trainable and name not in frozen
            variables[name] = variables[name]._replace(trainable=is_trainable)
    for index in paths:
        is_function = objects[index].HasField("function")  # its children are its traces again
        for child in () if is_function else objects[index].children:
            if traces := tuple(_traces(graph, saved, objects[child.node_id], nodes)):
                functions[paths[index], child.local_name] = traces
    layers = {path: _layer(metadata[index]) for index, path in paths.items() if metadata.get(index)}
    found = Objects(
        {nodes[index]: path for index, path in paths.items() if index in nodes and path},
        layers,
        functions,
        tuple(graph.signatures),
        is_keras_3=any(x.local_name == "_all_variables" for y in objects[:1] for x in y.children),
    )
    return replace(graph, variables=variables, objects=found)


def _keras_metadata(graph: Graph, objects: Any) -> dict[int, Any]:
    """Up to TensorFlow 2.4 it lay in the objects, and then it got a file of its own."""
    texts = {
        index: item.user_object.metadata
        for index, item in enumerate(objects)
        if item.user_object.identifier.startswith("_tf_keras")
    }
    texts |= saved_model_objects(graph.path.parent)
    return {index: parse_config(text, graph.path) for index, text in texts.items()}


def _layer(metadata: Mapping[str, Any]) -> SavedLayer:
    config = metadata.get("config")
    name, kind = (str(metadata.get(key, "")) for key in ("name", "class_name"))
    return SavedLayer(name, kind, config if isinstance(config, dict) else {})


def _nodes(graph: Graph, objects: Any) -> dict[int, str]:
    """The node of each variable and constant. The checkpoint numbers its objects alike."""
    stored = graph.checkpoint.object_graph() if graph.checkpoint is not None else None
    by_key = {variable.key: name for name, variable in graph.variables.items()}
    nodes = {
        index: by_key[value.checkpoint_key]
        for index, item in enumerate(stored.nodes if stored else ())
        for value in item.attributes
        if value.checkpoint_key in by_key
    }
    for index, item in enumerate(objects):
        if (name := item.constant.operation or item.variable.name) in graph.nodes:
            nodes.setdefault(index, name)
    return nodes


def _paths(objects: Any, metadata: Mapping[int, Any]) -> dict[int, str]:
    """The shortest path of attributes to each object. A model's listed layers go by their names."""
    paths = {0: ""} if objects else {}
    pending = deque(paths)
    while pending:
        index = pending.popleft()
        for name, child in _attributes(objects, index):
            own = paths[index]
            if child in paths or len(own) > _LONGEST_PATH:
                continue
            if _NUMBERED_LAYER.fullmatch(name):
                if not metadata.get(child):  # that file was left behind: the variables' names serve
                    continue
                name = str(metadata[child].get("name", name))
            if (
                name == "layer"
                and (metadata.get(index) or {}).get("class_name") == "TimeDistributed"
            ):
                paths[child] = own
            elif name.isdigit() and own:
                paths[child] = f"{_PLURAL.sub('', own)}_{name}"
            else:
                paths[child] = f"{own}/{name.strip('_')}".lstrip("/")
            pending.append(child)
    return paths


def _attributes(objects: Any, index: int) -> Iterator[tuple[str, int]]:
    for child in objects[index].children:
        inner = objects[child.node_id].children
        if child.local_name == "keras_api":
            yield from ((x.local_name, x.node_id) for x in inner if x.local_name == "states")
        elif not (inner and _LISTS.fullmatch(child.local_name)):  # a variable may be `weights`
            yield child.local_name, child.node_id


def _frozen(objects: Any) -> set[int]:
    """Keras freezes a layer by leaving its variables off a list, and not by their own flags."""
    frozen: set[int] = set()
    for item in objects:
        lists = {
            child.local_name: {x.node_id for x in objects[child.node_id].children}
            for child in item.children
            if child.local_name in ("variables", "trainable_variables")
        }
        if len(lists) == 2:
            frozen |= lists["variables"] - lists["trainable_variables"]
    return frozen


def _traces(graph: Graph, saved: Any, item: Any, nodes: Mapping[int, str]) -> Iterator[Trace]:
    """The traces of a function, less those that take or give sparse or ragged tensors."""
    bare = item.bare_concrete_function
    spec = item.function.function_spec if item.HasField("function") else bare.function_spec
    for name in item.function.concrete_functions or [bare.concrete_function_name]:
        if name not in saved.concrete_functions or name not in graph.functions:
            continue
        trace, function = saved.concrete_functions[name], graph.functions[name]
        given = dict(_arguments(trace.canonicalized_input_signature, spec))
        taken = [x for key, value in given.items() for x in _tensors(value, key)]
        keys = [key or "output" for key, _ in _tensors(trace.output_signature, "")]
        keys = [f"output_{key}" if key[0].isdigit() else key for key in keys]
        counts = len(taken) + len(trace.bound_inputs), len(keys)
        if counts == (len(function.inputs), len(function.outputs)):
            inputs = [
                TensorSpec(Ref(x.name or key), decode_dtype(x.dtype), decode_shape(x.shape))
                for key, x in taken
            ]
            captured = tuple(nodes.get(index) for index in trace.bound_inputs)
            is_training = "training" in given and given["training"].bool_value
            yield Trace(name, tuple(inputs), captured, tuple(keys), is_training)


def _arguments(signature: Any, spec: Any) -> Iterator[tuple[str, Any]]:
    """A trace's positional and keyword arguments, by the names that the function gave them."""
    fields = {pair.key: pair.value for pair in spec.fullargspec.named_tuple_value.values}
    names = [x.string_value for x in fields["args"].list_value.values] if "args" in fields else []
    names = names[spec.is_method :]
    for part in signature.tuple_value.values:
        for index, value in enumerate(part.tuple_value.values or part.list_value.values):
            yield names[index] if index < len(names) else f"input_{index}", value
        yield from sorted(part.dict_value.fields.items())


def _tensors(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """The specifications of tensors in a nested value, in the order of `tf.nest.flatten`."""
    kind = value.WhichOneof("kind")
    items: Any = ()
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        yield key, getattr(value, kind)
    elif kind in ("list_value", "tuple_value"):
        items = enumerate(getattr(value, kind).values)
    elif kind == "dict_value":
        items = sorted(value.dict_value.fields.items())
    elif kind == "named_tuple_value":
        items = ((pair.key, pair.value) for pair in value.named_tuple_value.values)
    for name, item in items:
        yield from _tensors(item, f"{key}_{name}" if key else str(name))

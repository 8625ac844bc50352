"""Record what a TensorFlow model computes, for `torchport verify`.

Run this one file in the environment that runs the model. It needs only TensorFlow, 1.15 or 2.x,
and changes none of the model's files.

    python record_outputs.py model_dir --outputs net/logits --data batch.npz -o recording.npz
    python record_outputs.py saved_model_dir -o recording.npz
"""

import argparse
import json
import os
import re
import sys
from typing import Any, Dict, List, NamedTuple, Set

import numpy as np

FORMAT_VERSION = 1

SOURCES = {"Placeholder", "PlaceholderV2", "IteratorGetNext", "IteratorGetNextSync"}
SOURCES |= {"QueueDequeueV2", "QueueDequeueManyV2", "QueueDequeueUpToV2"}
PRODUCT = re.compile(r"MatMul|BatchMatMul.*|Einsum|(Depthwise)?Conv.*")
SUM = re.compile(r"BiasAdd|Add|AddV2")
LAYER = re.compile(
    PRODUCT.pattern + r"|BiasAdd|Add|AddV2|FusedBatchNorm.*|(Max|Avg)Pool.*|Resize.*|LRN|Merge"
    r"|Relu6?|LeakyRelu|Elu|Selu|Tanh|Sigmoid|Softplus|Softmax|(Resource)?Gather(V2)?"
    r"|TensorArrayGatherV3|TensorListStack"
)
ATTRIBUTES = ("padding", "strides", "epsilon", "align_corners", "half_pixel_centers")


class RestoredModel(NamedTuple):
    """A restored graph, with the inputs and outputs that its signature names, if it has one."""

    session: Any
    inputs: Dict[str, Any]
    outputs: Dict[str, Any]


def fail(message: str) -> SystemExit:
    return SystemExit("error: " + message)


def warn(message: str) -> None:
    print("warning: " + message, file=sys.stderr)


def load_checkpoint(tf: Any, path: str, meta: str) -> RestoredModel:
    if path.endswith((".h5", ".hdf5", ".keras")):
        raise fail(f"{path} is a Keras file. Export the model as a SavedModel, and give that.")
    prefix = re.sub(r"\.(meta|index|data-\d+-of-\d+)$", "", path)
    if os.path.basename(path) == "checkpoint" and os.path.isfile(path):
        path = os.path.dirname(path) or "."
    if os.path.isdir(path):
        state = tf.train.get_checkpoint_state(path)
        if state is None:
            raise fail(f"{path} has no `checkpoint` file. Give the checkpoint's prefix.")
        prefix = os.path.join(path, re.split(r"[/\\]", state.model_checkpoint_path)[-1])
    if not tf.train.checkpoint_exists(prefix):
        raise fail(f"There is no checkpoint at {prefix}. `torchport inspect` lists a folder's.")
    meta = meta or re.sub(r"-\?{5}-of-\d+$", "", prefix) + ".meta"
    if not os.path.isfile(meta):
        raise fail(f"{meta} is missing. Give the graph with --meta, or export a SavedModel.")
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        saver = tf.train.import_meta_graph(meta, clear_devices=True)
        saver.restore(session, os.path.abspath(prefix))
        session.run(tf.tables_initializer())
    return RestoredModel(session, {}, {})


def load_graph(tf: Any, path: str) -> RestoredModel:
    """A frozen graph, or an Estimator's `graph.pbtxt` with the checkpoint beside it."""
    from google.protobuf import text_format

    with open(path, "rb") as file:
        content = file.read()
    is_text = path.endswith("txt")
    graph_def = (
        text_format.Parse(content, tf.GraphDef()) if is_text else tf.GraphDef.FromString(content)
    )
    for node in graph_def.node:
        node.device = ""
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        tf.import_graph_def(graph_def, name="")
    prefix = tf.train.latest_checkpoint(os.path.dirname(path) or ".")
    if prefix and any(node.name == "save/restore_all" for node in graph_def.node):
        session.run("save/restore_all", {"save/Const:0": prefix})
    return RestoredModel(session, {}, {})


def load_saved_model(tf: Any, path: str, key: str) -> RestoredModel:
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        signatures = tf.saved_model.load(session, ["serve"], path, clear_devices=True).signature_def
    keys = sorted(name for name in signatures if not name.startswith("__"))
    key = key or ("serving_default" if "serving_default" in keys else ", ".join(keys))
    if not keys:
        warn("This SavedModel has no signature. TensorFlow 2 needs one: save it with signatures=.")
        return RestoredModel(session, {}, {})
    if key not in keys:
        raise fail("Choose a --signature from: " + ", ".join(keys))
    sides = signatures[key].inputs, signatures[key].outputs
    inputs, outputs = (
        {name: find(session.graph, infos[name].name) for name in sorted(infos) if infos[name].name}
        for infos in sides
    )
    model = RestoredModel(session, inputs, outputs)
    sparse = [name for infos in sides for name in infos if not infos[name].name]
    if sparse:
        warn(f"Sparse or ragged, and left out: {sparse}. --inputs can name dense tensors instead.")
    elif all("PartitionedCall" in tensor.op.type for tensor in outputs.values()):
        try:
            return inlined(tf, path, key, model)
        except Exception as error:  # it rests on a part of TensorFlow that is not public
            warn(f"The layers are out of reach, so only outputs are recorded ({error}).")
    return model


def inlined(tf: Any, path: str, key: str, model: RestoredModel) -> RestoredModel:
    """TensorFlow 2 hides the whole model in one call. Open it up, so that layers can be fetched."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    loaded = tf.saved_model.load_v2(path)
    function = convert_variables_to_constants_v2(loaded.signatures[key], lower_control_flow=False)
    if len(function.inputs) != len(model.inputs):
        raise ValueError("the model holds a lookup table or another resource")
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        tf.import_graph_def(function.graph.as_graph_def(), name="")
    placeholders = {tensor.op.name.lower(): tensor.name for tensor in function.inputs}
    inputs = {name: find(session.graph, placeholders[name.lower()]) for name in model.inputs}
    results = [find(session.graph, tensor.name) for tensor in function.outputs]
    outputs = dict(zip(model.outputs, results))  # both are sorted by name
    return RestoredModel(session, inputs, outputs)


def find(graph: Any, name: str) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else name + ":0")
    except (KeyError, ValueError):
        word = name.split(":")[0].lower()
        raise fail(f"The graph has no tensor {name!r}.{candidates(graph, word)}") from None


def candidates(graph: Any, word: str = "") -> str:
    ops = forward_ops(graph)
    ops = [op for op in ops if word in op.name.lower()] or ops
    listed = "".join(f"\n  {op.name} {op.outputs[0].shape}" for op in ops[-25:])
    return listed and " Perhaps one of:" + listed


def forward_ops(graph: Any) -> List[Any]:
    """The operations that a user may mean: inputs, and the layers that follow from them."""
    aside = re.compile(r"(^|/)(gradients|gradient_tape|save|saver_filename)(_\d+)?(/|$)")
    reached: Dict[str, Any] = {}
    for op in graph.get_operations():
        follows = op.type in SOURCES or any(x.op.name in reached for x in op.inputs)
        if follows and not aside.search(op.name):
            reached[op.name] = op
    return [op for op in reached.values() if op.type in SOURCES or LAYER.fullmatch(op.type)]


def choose(graph: Any, specs: List[str], known: Dict[str, Any]) -> Dict[str, Any]:
    """Look up each `TENSOR` or `NAME=TENSOR`, among a signature's names and then in the graph."""
    chosen = {}
    for spec in specs:
        name, _, target = spec.rpartition("=")
        chosen[name or short(target)] = known[target] if target in known else find(graph, target)
    return chosen


def short(name: str) -> str:
    return re.sub("^(Stateful)?PartitionedCall/|:0$", "", name)


def upstream(outputs: List[Any], fed: Set[str]) -> List[Any]:
    """The tensors that `outputs` need, each after its own inputs, back as far as those fed."""
    ordered, seen = [], set()
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            ordered.append(tensor)
        elif tensor.name not in seen:
            seen.add(tensor.name)
            pending.append((tensor, True))
            if tensor.name not in fed and tensor.op.type not in SOURCES:
                pending += [(source, False) for source in reversed(list(tensor.op.inputs))]
    return ordered


def layer_outputs(needed: List[Any], inputs: Set[str]) -> List[Any]:
    """The tensors that end a layer, depend on the inputs and lie outside loops and branches."""
    varying, biased = set(inputs), set()
    for tensor in needed:
        if tensor.op.type != "Shape" and any(x.name in varying for x in tensor.op.inputs):
            varying.add(tensor.name)
        sources = [x for x in tensor.op.inputs if x.name in varying]
        if SUM.fullmatch(tensor.op.type) and len(sources) == 1:
            source = sources[0]
            while source.op.type in ("Squeeze", "Reshape", "BatchToSpaceND"):
                source = source.op.inputs[0]
            if PRODUCT.fullmatch(source.op.type):
                biased.add(source.name)  # torch adds the bias in the same operation
    for tensor in needed:  # of all branches, only batch norm's two make a layer
        if tensor.op.type == "Merge" and "BatchNorm" not in tensor.op.inputs[0].op.type:
            varying.discard(tensor.name)
    varying -= inputs | biased
    return [
        tensor
        for tensor in unconditional(needed)
        if tensor.name in varying and LAYER.fullmatch(tensor.op.type) and tensor.dtype.is_floating
    ]


def unconditional(needed: List[Any]) -> List[Any]:
    """Leave out what lies in the scope of a loop or a branch, but for a branch's result."""
    joins = [tensor.op for tensor in needed if tensor.op.type in ("Merge", "LoopCond")]
    loops, scopes = (
        tuple({op.name.rpartition("/")[0] + "/" for op in joins if op.type == kind})
        for kind in ("LoopCond", "Merge")
    )
    return [
        tensor
        for tensor in needed
        if not tensor.name.startswith(loops)
        and sum(map(tensor.name.startswith, scopes)) == (tensor.op.type == "Merge")
    ]


def lineage(tensor: Any, names: Dict[str, str], needed: Set[str]) -> Dict[str, Any]:
    """The recorded tensors that `tensor` follows, and the operations in between, last first."""
    after, ops, seen, pending = [], [], {tensor.name}, [tensor]
    while pending:
        current = pending.pop(0)
        if current is not tensor and current.name in names:
            after.append(names[current.name])
            continue
        op = current.op
        if current.dtype.is_floating and (LAYER.fullmatch(op.type) or op.type == "Reshape"):
            found = {key: op.get_attr(key) for key in ATTRIBUTES if key in op.node_def.attr}
            found = {k: v.decode() if isinstance(v, bytes) else v for k, v in found.items()}
            ops.append(dict(found, type=op.type))
        pending += [x for x in op.inputs if x.name in needed and x.name not in seen]
        seen.update(x.name for x in op.inputs)
    return {"after": after, "ops": ops[:20]}


def input_values(inputs: Dict[str, Any], args: argparse.Namespace) -> Dict[str, Any]:
    if args.data:
        data = np.load(args.data, allow_pickle=False)
        arrays = {"": data} if isinstance(data, np.ndarray) else dict(data)
        if len(inputs) == 1 and len(arrays) == 1:
            return dict(zip(inputs, arrays.values()))
        if not all(name in arrays for name in inputs):
            raise fail(f"{args.data} must hold {list(inputs)}, and holds {list(arrays)}.")
        return {name: arrays[name] for name in inputs}
    random, values = np.random.RandomState(0), {}
    for name, tensor in inputs.items():
        shape = tensor.shape.as_list() if tensor.shape.rank is not None else []
        if not shape:
            raise fail(f"Give {name} with --data or, if it is a setting, --feed {name}=VALUE.")
        if None in shape[1:] or not tensor.dtype.is_floating:
            raise fail(f"{name} is {tensor.dtype.name} {shape}. Give a real batch with --data.")
        values[name] = random.uniform(-1, 1, [shape[0] or args.batch_size, *shape[1:]])
    return values


def as_fed(name: str, value: Any, dtype: Any) -> Any:
    fed = value.astype(dtype.as_numpy_dtype)
    if dtype.is_integer and (fed != value).any():
        raise fail(f"{name} is {dtype.name}, which cannot hold the values given with --data.")
    return fed


def settings(graph: Any, specs: List[str], known: Dict[str, Any]) -> Dict[str, Any]:
    feeds = {}
    for spec in specs:
        name, _, text = spec.partition("=")
        try:
            value = json.loads(text.lower())
        except ValueError:
            raise fail(f"--feed {spec} must be TENSOR=VALUE, as in is_training=false.") from None
        feeds[(known[name] if name in known else find(graph, name)).name] = value
    return feeds


def storable(value: Any) -> Any:
    """An array that loads without pickle."""
    array = np.asarray(value)
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def record(model: RestoredModel, args: argparse.Namespace) -> Dict[str, Any]:
    graph = model.session.graph
    outputs = choose(graph, args.outputs, model.outputs) or model.outputs
    if not outputs:
        raise fail("Name the model's outputs with --outputs." + candidates(graph))
    feeds, inputs = (
        settings(graph, args.feed, model.inputs),
        choose(graph, args.inputs, model.inputs),
    )
    named = choose(graph, args.tensors, {})
    wanted = [*outputs.values(), *named.values()]
    needed = upstream(wanted, {*feeds, *(tensor.name for tensor in inputs.values())})
    labels = {tensor.name: name for name, tensor in [*model.inputs.items(), *inputs.items()]}
    for tensor in needed:
        is_source = tensor.op.type in SOURCES or tensor.name in labels
        if is_source and tensor.name not in feeds:
            inputs.setdefault(labels.get(tensor.name, short(tensor.name)), tensor)
    if not inputs:
        raise fail("The outputs depend on no placeholder. Name the tensors to feed with --inputs.")
    given = input_values(inputs, args)
    given = {name: as_fed(name, given[name], inputs[name].dtype) for name in inputs}
    feeds.update({inputs[name].name: value for name, value in given.items()})

    found = [] if args.no_layers else layer_outputs(needed, {x.name for x in inputs.values()})
    names = {tensor.name: short(tensor.name) for tensor in found}
    names.update({tensor.name: name for name, tensor in [*named.items(), *outputs.items()]})
    final = {tensor.name for tensor in outputs.values()}
    layers = {names[x.name]: x for x in needed if x.name in names and x.name not in final}
    results = model.session.run(outputs, feeds)
    check_inference(model.session.run(outputs, feeds), results, needed)
    try:
        layer_results = model.session.run(layers, feeds)
    except Exception as error:
        warn(f"The layers cannot be fetched, so only those named are recorded ({error}).")
        layers = {name: layers[name] for name in layers if name in named}
        layer_results = model.session.run(layers, feeds)

    reach = {tensor.name for tensor in needed} - set(feeds)
    tensors = {name: lineage(x, names, reach) for name, x in [*layers.items(), *outputs.items()]}
    for name in layers:
        tensors[name]["automatic"] = name not in named
    arrays = {"manifest": np.array(json.dumps({"version": FORMAT_VERSION, "tensors": tensors}))}
    groups = [("input", inputs, given), ("layer", layers, layer_results)]
    for kind, order, values in [*groups, ("output", outputs, results)]:
        arrays.update({f"{kind}/{name}": storable(values[name]) for name in order})
    return arrays


def check_inference(again: Dict[str, Any], first: Dict[str, Any], needed: List[Any]) -> None:
    """A graph that was built for training gives outputs that no port can reproduce."""
    remedy = "Switch to inference with --feed, as in is_training=false, or export a SavedModel."
    for name in first:
        a, b = storable(first[name]), storable(again[name])
        if a.dtype.kind == "f" and not np.allclose(a, b, 1e-4, 1e-5, equal_nan=True):
            raise fail(f"{name} changes from run to run. Is dropout on? {remedy}")
    for op in (tensor.op for tensor in unconditional(needed)):
        if not op.type.startswith("FusedBatchNorm") or op.inputs[0].op.type == "Reshape":
            continue  # Keras's layer norm reshapes, and then borrows that operation
        if op.get_attr("is_training"):
            other = "Or give --batch-statistics to `torchport verify`."
            warn(f"{op.name} normalizes by the batch's own statistics. {remedy} {other}")
            return


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a SavedModel, a model directory, a checkpoint or a graph")
    parser.add_argument("-o", "--output", default="recording.npz", help="the .npz file to write")
    for option, text in [
        ("--outputs", "in the order that your module returns them (default: the signature's)"),
        ("--inputs", "in the order that your module takes them (default: those needed)"),
        ("--tensors", "intermediate tensors that must match too"),
    ]:
        parser.add_argument(option, nargs="+", default=[], metavar="[NAME=]TENSOR", help=text)
    parser.add_argument("--data", help="a .npy, or .npz keyed by input name (default: random)")
    parser.add_argument("--feed", nargs="+", default=[], metavar="TENSOR=VALUE", help="settings")
    parser.add_argument("--batch-size", type=int, default=4, help="of the random inputs")
    parser.add_argument("--signature", help="of a SavedModel (default: serving_default)")
    parser.add_argument("--meta", help="the graph, if it does not lie beside the checkpoint")
    parser.add_argument("--no-layers", action="store_true", help="do not record every layer")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if not args.output.endswith(".npz"):
        raise fail(f"{args.output} must end in .npz.")
    if os.path.exists(args.output) and not args.force:
        raise fail(f"{args.output} exists. Choose another name, or replace it with --force.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # TF32 would differ in the third digit
    import tensorflow

    tf = tensorflow.compat.v1
    tf.logging.set_verbosity(tf.logging.ERROR)
    dir(getattr(tensorflow, "contrib", None))  # registers the operations that only it defines
    folder = (
        re.sub(r"(saved_model\.pb(txt)?|variables/variables(\.index)?)$", "", args.model) or "."
    )
    partial = args.output + ".partial"
    try:
        if tf.saved_model.contains_saved_model(folder):
            arrays = record(load_saved_model(tf, folder, args.signature), args)
        elif args.model.endswith((".pb", ".pbtxt")):
            arrays = record(load_graph(tf, args.model), args)
        else:
            arrays = record(load_checkpoint(tf, args.model, args.meta), args)
        os.makedirs(os.path.dirname(partial) or ".", exist_ok=True)
        with open(partial, "wb") as file:
            np.savez_compressed(file, **arrays)
        os.replace(partial, args.output)
    except (tf.errors.OpError, OSError, ValueError, RuntimeError) as error:
        raise fail(str(error).split("\n\n")[0]) from None
    for key, array in arrays.items():
        if key.startswith(("input/", "output/")):
            print(key, array.dtype, list(array.shape))
    print(f"Wrote {args.output}, with {sum(key.startswith('layer/') for key in arrays)} layers.")


if __name__ == "__main__":
    main()

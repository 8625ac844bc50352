"""Record what a TensorFlow model computes, for `torchport verify`.

Run this one file in the environment that runs the model. It needs only TensorFlow, 1.15 or 2.x,
and changes none of the model's files.

    python record_outputs.py model_dir --outputs net/logits --data batch.npz -o recording.npz
    python record_outputs.py saved_model_dir -o recording.npz
    python record_outputs.py model_dir --outputs logits --loss loss --train-op train --steps 10
"""

import argparse
import contextlib
import functools
import glob
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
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
NOISE = re.compile(r"Random|TruncatedNormal|Multinomial")
SAMPLES = 64  # the elements of each variable that are followed through training
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))(?=[/\\]|$)", re.IGNORECASE)
MODEL_FOLDER_SIGN = re.compile(r"checkpoint|.*\.(index|meta)|saved_model\.pb(txt)?")
GRAPHS, KERAS = (".pb", ".pbtxt", ".prototxt", ".graphdef"), (".h5", ".hdf5", ".keras")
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


def newest(paths: List[str]) -> str:
    """The path that ends in the highest number, as a step or a time of export."""
    return max(paths, key=lambda path: [int(n) for n in re.findall(r"\d+", path)[::-1]])


def on_disk(path: str, scratch: str) -> str:
    """What `path` stands for, with each archive along it unpacked into `scratch`."""
    path = os.path.expanduser(re.sub("^file://", "", path))
    if re.match(r"\w\w+://", path):
        raise fail(f"The recorder reads only from a disk. Copy {path} here, and give the copy.")
    for found in ARCHIVE.finditer(path):
        archive, inner = path[: found.end()], path[found.end() :]
        if os.path.isfile(archive):
            folder = unpack(archive, tempfile.mkdtemp(dir=scratch))
            return on_disk(folder + inner, scratch) if inner.strip("/\\") else folder
    return path


def unpack(path: str, folder: str) -> str:
    """Write an archive's files, and only inside `folder`. A link becomes a copy."""

    def write(name: str, content: Any) -> None:
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if ".." in parts or not parts or os.path.splitdrive(parts[0])[0]:
            raise fail(f"{name}, in {path}, would lie outside the archive's folder.")
        os.makedirs(os.path.join(folder, *parts[:-1]), exist_ok=True)
        with content, open(os.path.join(folder, *parts), "wb") as copy:
            shutil.copyfileobj(content, copy)

    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    content = tar.extractfile(member)
                    if content is not None:
                        write(member.name, content)
        else:
            with zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    if not name.endswith(("/", "\\")):
                        write(name, archive.open(name))
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, KeyError) as error:
        raise fail(f"Cannot unpack {path} ({error}). Unpack it, and give the folder.") from None
    return folder


def models_in(folder: str) -> List[str]:
    """The folders and files at or under `folder` that are models. Of exports, only the newest."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX")))
    paths = [os.path.join(folder, name) for name in names]
    files = {os.path.basename(path) for path in paths if os.path.isfile(path)}
    if any(map(MODEL_FOLDER_SIGN.fullmatch, files)) or {"config.json", "model.weights.h5"} <= files:
        return [folder]
    exports = glob.glob(os.path.join(glob.escape(folder), "[0-9]*", "saved_model.pb*"))
    if exports:
        return [os.path.dirname(newest(exports))]
    inner = [model for path in paths if os.path.isdir(path) for model in models_in(path)]
    return inner + [os.path.join(folder, n) for n in sorted(files) if n.endswith(GRAPHS + KERAS)]


def find_model(path: str, scratch: str) -> str:
    """The one model that `path` means: a file, a folder or a checkpoint's prefix."""
    local = on_disk(path, scratch)
    folder, name = os.path.split(local)
    if re.fullmatch(r"checkpoint|keras_metadata\.pb|saved_model\.pb(txt)?", name):
        local = (folder or ".") if os.path.isfile(local) else local
    parent = re.sub(r"variables([/\\](variables[^/\\]*)?)?$", "", local) or "."
    if glob.glob(os.path.join(glob.escape(parent), "saved_model.pb*")):
        return parent
    if not os.path.isdir(local) or os.path.isfile(local + ".index"):
        return local
    models = models_in(local)
    if len(models) > 1:
        choices = ", ".join(os.path.join(path, os.path.relpath(x, local)) for x in models[:20])
        raise fail(f"{path} holds several models. Give one: {choices}.")
    return models[0] if models else local


def find_prefix(tf: Any, path: str) -> str:
    prefix = re.sub(r"(\.(meta|index|data-\d+-of-\d+))$", "", path)
    if os.path.isdir(path) and not os.path.isfile(path + ".index"):
        state = tf.train.get_checkpoint_state(path)
        parts = glob.glob(os.path.join(glob.escape(path), "*.index"))
        parts = parts or glob.glob(os.path.join(glob.escape(path), "*.meta"))
        if state is not None:
            prefix = os.path.join(path, re.split(r"[/\\]", state.model_checkpoint_path)[-1])
        elif parts:
            prefix = newest(parts).rpartition(".")[0]
    prefix = re.sub(r"-[\d?]{5}-of-\d{5}$", "", prefix)
    shards = glob.glob(glob.escape(prefix) + "-00000-of-?????")
    if not (os.path.isfile(prefix) or os.path.isfile(prefix + ".index") or shards):
        raise fail(f"There is no checkpoint at {prefix}. `torchport inspect` lists a folder's.")
    return prefix + "-?????" + shards[0][-9:] if shards else prefix


def load_checkpoint(tf: Any, path: str, meta: str, inputs: List[str]) -> RestoredModel:
    prefix = find_prefix(tf, path)
    stem = re.sub(r"-\?{5}-of-\d+$", "", prefix)
    choices = [stem + ".meta", re.sub(r"-\d+$", "", stem) + ".meta"]  # it may be written only once
    choices.append(os.path.join(os.path.dirname(prefix), "graph.pbtxt"))
    file = meta or next(filter(os.path.isfile, choices), choices[0])
    if not os.path.isfile(file):
        raise fail(f"{file} is missing. Give the graph with --meta, or export a SavedModel.")
    if file.endswith(GRAPHS):
        return load_graph(tf, file, inputs, prefix)
    from tensorflow.python.framework.meta_graph import read_meta_graph_file

    meta_graph = read_meta_graph_file(file)
    cut_meta_graph(tf, meta_graph, inputs)
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        saver = tf.train.import_meta_graph(meta_graph, clear_devices=True)
        if saver is not None:
            saver.restore(session, os.path.abspath(prefix))
        session.run(tf.tables_initializer())
    return RestoredModel(session, {}, {})


def cut_meta_graph(tf: Any, meta_graph: Any, inputs: List[str]) -> None:
    """Cut its graph, and the collections that may name what was cut."""
    if cut_unknown_ops(tf, meta_graph.graph_def, inputs):
        left = {node.name for node in meta_graph.graph_def.node}
        for key in set(meta_graph.collection_def) - {"variables", "trainable_variables"}:
            collection = meta_graph.collection_def[key]
            names = {name.split(":")[0] for name in collection.node_list.value}
            if collection.bytes_list.value or not names <= left:
                del meta_graph.collection_def[key]


def unknown_ops(tf: Any, kinds: Set[str]) -> Set[str]:
    unknown, graph = set(), tf.Graph()
    definition = getattr(graph, "op_def_for_type", None) or graph._get_op_def  # private in 1.15
    for kind in kinds:
        try:
            definition(kind)
        except (tf.errors.NotFoundError, KeyError, RuntimeError):
            unknown.add(kind)
    return unknown


def runs_any(node: Any, names: Set[str]) -> bool:
    """Whether a node is one of these ops, or calls one of these functions."""
    called = (f.name for value in node.attr.values() for f in (value.func, *value.list.func))
    return node.op in names or not names.isdisjoint(called)


def cut_unknown_ops(tf: Any, graph_def: Any, inputs: List[str]) -> bool:
    """Remove the ops that this TensorFlow lacks, and what follows from them, up to the inputs."""
    library = graph_def.library.function
    bodies = {function.signature.name: function.node_def for function in library}
    kinds = {node.op for nodes in (graph_def.node, *bodies.values()) for node in nodes}
    unknown = unknown_ops(tf, kinds - set(bodies))
    if not unknown:
        return False
    warn(f"This TensorFlow lacks {sorted(unknown)}. What depends on them is left out.")
    count = 0
    while count < len(unknown):  # the functions that need them are as good as unknown
        count = len(unknown)
        unknown |= {name for name in bodies if any(runs_any(x, unknown) for x in bodies[name])}
    for index in reversed(range(len(library))):
        if library[index].signature.name in unknown:
            del library[index]
    fed = {re.sub(":0$", "", spec.rpartition("=")[2]) for spec in inputs}
    readers: Dict[str, List[str]] = {}
    for node in graph_def.node:
        if node.name in fed and not node.op.startswith("Placeholder"):
            make_placeholder(tf, node)
        for name in node.input:
            readers.setdefault(name.lstrip("^").split(":")[0], []).append(node.name)
    cut, pending = set(), [node.name for node in graph_def.node if runs_any(node, unknown)]
    while pending:
        name = pending.pop()
        if name not in cut:
            cut.add(name)
            pending += readers.get(name, [])
    for index in reversed(range(len(graph_def.node))):
        node = graph_def.node[index]
        if node.name in cut:
            del graph_def.node[index]
        elif "_class" in node.attr:
            del node.attr["_class"]  # it may ask to lie beside a node that was cut
    return True


def make_placeholder(tf: Any, node: Any) -> None:
    types = [node.attr[key].type for key in ("DstT", "out_type", "dtype", "T") if key in node.attr]
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    placeholder = tf.NodeDef(name=node.name, op="Placeholder")
    placeholder.attr["dtype"].type = types[0] if types else tf.float32.as_datatype_enum
    if shapes:
        placeholder.attr["shape"].shape.CopyFrom(shapes[0])
    node.CopyFrom(placeholder)


def keras_suffix(path: str) -> str:
    """The ending that Keras needs for the file or unpacked archive at `path`, if it is Keras's."""
    if os.path.isdir(path):
        return ".keras" * os.path.isfile(os.path.join(path, "model.weights.h5"))
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return {b"\x89HDF": ".h5", b"PK\x03\x04": ".keras"}.get(file.read(4), "")


def as_keras_file(path: str, scratch: str) -> str:
    suffix = keras_suffix(path)
    copy = os.path.join(scratch, "model" + suffix)
    if os.path.isdir(path):
        with zipfile.ZipFile(copy, "w") as archive:
            for name in ("config.json", "metadata.json", "model.weights.h5"):
                with open(os.path.join(path, name), "rb") as file:
                    archive.writestr(name, file.read())
        return copy
    return path if path.endswith(KERAS) else shutil.copyfile(path, copy)


def saved_by(path: str) -> str:
    """The version of the Keras that wrote a file, or "" if the file does not say."""
    try:
        if keras_suffix(path) == ".keras":
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
        else:
            with __import__("h5py").File(path, "r") as file:
                version = file.attrs["keras_version"]
    except (ImportError, KeyError, OSError, ValueError, zipfile.BadZipFile):
        return ""
    return version.decode() if isinstance(version, bytes) else str(version)


def read_keras(tensorflow: Any, path: str) -> Any:
    """Keras 3 reads many of Keras 2's models, but not all as they were meant, so it comes last."""
    version, libraries, reasons = saved_by(path), [tensorflow.keras], []
    is_misread = version.startswith("2.") and hasattr(tensorflow.keras, "ops")
    with contextlib.suppress(ImportError):
        libraries.insert(0 if is_misread else 1, __import__("tf_keras"))
    for keras in libraries:
        try:
            model = keras.models.load_model(path, compile=False)
        except Exception as error:  # what a configuration's fault raises differs with each layer
            reasons.append(str(error).strip().partition("\n")[0][:300])
            continue
        if is_misread and keras is tensorflow.keras:
            warn(
                f"Keras {version} wrote this model, and Keras 3 is running it. That changes "
                "hard_sigmoid and some masks, so a correct port may differ. Install tf-keras."
            )
        return model
    raise fail(
        f"Keras cannot make a model of {path} ({reasons[0]}). If it holds only weights or has "
        "custom layers, build the model with its own code and export a SavedModel. If "
        "another Keras wrote it, use that version, or install tf-keras."
    )


def in_float32(model: Any) -> Any:
    """Half precision rounds in the third digit, so no port could pass against it."""
    found = set()

    def widened(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: widened(value) for key, value in item.items()}
        if isinstance(item, (list, tuple)):
            return type(item)(map(widened, item))
        if isinstance(item, str) and re.fullmatch("(mixed_)?b?float16", item):
            found.add(item)
            return "float32"
        return item

    config = widened(model.get_config())
    if not found:
        return model
    warn(f"The model computes in {max(found)}. It is recorded in float32, as a translation runs.")
    copy = type(model).from_config(config)
    copy.set_weights(model.get_weights())
    return copy


def load_keras(tensorflow: Any, path: str, scratch: str) -> RestoredModel:
    """A whole Keras model, frozen in inference mode."""
    tf = tensorflow.compat.v1
    if not tf.executing_eagerly():
        tf.keras.backend.set_learning_phase(0)
        model = read_keras(tensorflow, path)
        inputs = dict(zip(model.input_names, model.inputs))
        outputs = dict(zip(model.output_names, model.outputs))
        return RestoredModel(tf.keras.backend.get_session(), inputs, outputs)
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = read_keras(tensorflow, path)
    if not getattr(model, "inputs", None):
        raise fail(f"{path} does not say what its inputs are. Export it as a SavedModel.")
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name.split(":")[0]) for x in model.inputs]
    model = in_float32(model)  # a copy of a Sequential may not know its inputs
    call = tf.function(lambda *xs: model(list(xs) if len(xs) > 1 else xs[0], training=False))
    traced = call.get_concrete_function(*specs)
    if any(op.type.startswith("Assign") for op in traced.graph.get_operations()):
        return load_unfrozen(tf, call, specs, os.path.join(scratch, "export"))
    function = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        tf.import_graph_def(function.graph.as_graph_def(), name="")
    inputs = {x.op.name: find(session.graph, x.name) for x in function.inputs}
    outputs = {f"output_{i}": find(session.graph, x.name) for i, x in enumerate(function.outputs)}
    return RestoredModel(session, inputs, outputs)


def load_unfrozen(tf: Any, call: Any, specs: List[Any], folder: str) -> RestoredModel:
    """A call that writes a variable cannot be frozen. Keras 3's RNNs write dropout's seed."""

    def serve(*xs: Any) -> Dict[str, Any]:
        return {f"output_{i}": y for i, y in enumerate(tf.nest.flatten(call(*xs)))}

    numbered = [tf.TensorSpec(x.shape, x.dtype, f"input_{i}") for i, x in enumerate(specs)]
    root, signature = tf.Module(), tf.function(serve).get_concrete_function(*numbered)
    root.held = list(signature.variables)
    tf.saved_model.save(root, folder, signature)
    session, inputs, outputs = load_saved_model(tf, folder, "", [], freeze=False)
    inputs = {spec.name: inputs[f"input_{i}"] for i, spec in enumerate(specs)}
    names = [f"output_{i}" for i in range(len(outputs))]
    return RestoredModel(session, inputs, {name: outputs[name] for name in names})


def load_graph(tf: Any, path: str, inputs: List[str], prefix: str = "") -> RestoredModel:
    """A frozen graph, or an Estimator's `graph.pbtxt` with the checkpoint beside it."""
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    with open(path, "rb") as file:
        content = file.read()
    try:
        graph_def = tf.GraphDef.FromString(content)
    except DecodeError:
        try:
            graph_def = text_format.Parse(content, tf.GraphDef())
        except (text_format.ParseError, ValueError):
            raise fail(f"{path} is damaged, or is not a graph. Copy or export it again.") from None
    for node in graph_def.node:
        node.device = ""
    cut_unknown_ops(tf, graph_def, inputs)
    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        tf.import_graph_def(graph_def, name="")
    prefix = prefix or tf.train.latest_checkpoint(os.path.dirname(path) or ".")
    if prefix and any(node.name == "save/restore_all" for node in graph_def.node):
        session.run("save/restore_all", {"save/Const:0": prefix})
    return RestoredModel(session, {}, {})


def load_saved_model(
    tf: Any, path: str, key: str, fed: List[str], freeze: bool = True
) -> RestoredModel:
    from tensorflow.python.saved_model.loader_impl import SavedModelLoader

    loader, session = SavedModelLoader(path), tf.Session(graph=tf.Graph())
    graphs = loader.saved_model.meta_graphs
    meta_graph = min(graphs, key=lambda meta: "serve" not in meta.meta_info_def.tags)
    cut_meta_graph(tf, meta_graph, fed)
    with session.graph.as_default():
        loader.load(session, list(meta_graph.meta_info_def.tags), clear_devices=True)
    signatures, left = meta_graph.signature_def, {node.name for node in meta_graph.graph_def.node}
    keys = sorted(name for name in signatures if not name.startswith("__"))
    key = key or ("serving_default" if "serving_default" in keys else ", ".join(keys))
    if not keys:
        warn("This SavedModel has no signature. TensorFlow 2 needs one: save it with signatures=.")
        return RestoredModel(session, {}, {})
    if key not in keys:
        raise fail("Choose a --signature from: " + ", ".join(keys))
    sides = signatures[key].inputs, signatures[key].outputs
    inputs, outputs = (
        {
            name: find(session.graph, infos[name].name)
            for name in sorted(infos)
            if infos[name].name.split(":")[0] in left
        }
        for infos in sides
    )
    model = RestoredModel(session, inputs, outputs)
    sparse = [name for infos in sides for name in infos if not infos[name].name]
    if sparse:
        warn(f"Sparse or ragged, and left out: {sparse}. --inputs can name dense tensors instead.")
    elif (
        freeze
        and outputs
        and all("PartitionedCall" in tensor.op.type for tensor in outputs.values())
    ):
        try:
            return inlined(tf, path, key, model)
        except Exception as error:  # it rests on a part of TensorFlow that is not public
            warn(f"The layers cannot be fetched, so only outputs are recorded ({error}).")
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


def input_values(inputs: Dict[str, Any], args: argparse.Namespace, step: int = 0) -> Dict[str, Any]:
    """One batch. Steps of training go through the data in order, and start over at its end."""
    given = batch_of_data(inputs, args, step) if args.data else random_batch(inputs, args, step)
    return {name: as_fed(name, given[name], inputs[name].dtype) for name in inputs}


@functools.lru_cache(1)
def read_data(path: str) -> Dict[str, Any]:
    data = np.load(os.path.expanduser(path), allow_pickle=False)
    return {"": data} if isinstance(data, np.ndarray) else dict(data)


def batch_of_data(inputs: Dict[str, Any], args: argparse.Namespace, step: int) -> Dict[str, Any]:
    arrays = read_data(args.data)
    if len(inputs) == 1 and len(arrays) == 1:
        arrays = dict(zip(inputs, arrays.values()))
    if not all(name in arrays for name in inputs):
        raise fail(f"{args.data} must hold {list(inputs)}, and holds {list(arrays)}.")
    if not args.batch_size:
        return arrays
    rows = np.arange(args.batch_size) + step * args.batch_size
    return {name: x.take(rows, 0, mode="wrap") if x.ndim else x for name, x in arrays.items()}


def random_batch(inputs: Dict[str, Any], args: argparse.Namespace, step: int) -> Dict[str, Any]:
    random, values = np.random.RandomState(step), {}
    shapes, ranges = dict(args.shape), dict(args.range)
    for name, tensor in inputs.items():
        shape = shapes.get(name) or (tensor.shape.as_list() if tensor.shape.rank else [])
        if not shape:
            raise fail(f"Give {name} with --data or --shape or, if it is a setting, with --feed.")
        if None in shape[1:]:
            raise fail(f"{name} is {shape}. Give --shape {name}=N,N,... or a batch with --data.")
        if tensor.dtype.name == "string":
            raise fail(f"{name} is text. Give it with --data, or name later tensors with --inputs.")
        if not (tensor.dtype.is_floating or name in ranges):
            remedy = f"Give --range {name}=LOW,HIGH or a batch with --data."
            raise fail(f"{name} is {tensor.dtype.name}. {remedy}")
        draw: Any = random.uniform if tensor.dtype.is_floating else random.randint
        if args.batch_size and shape[0] not in (None, args.batch_size) and not step:
            warn(f"--batch-size has no effect on {name}, whose first size is {int(shape[0])}.")
        shape = [int(size) for size in (shape[0] or args.batch_size or 4, *shape[1:])]
        values[name] = draw(*ranges.get(name, (-1, 1)), size=shape)
    return values


def named_numbers(spec: str) -> Any:
    name, _, text = spec.rpartition("=")
    return short(name), [float(number) for number in text.split(",")]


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
    declared = {tensor.name: place for place, tensor in enumerate(model.inputs.values())}
    for tensor in sorted(needed, key=lambda x: declared.get(x.name, len(declared))):
        is_source = tensor.op.type in SOURCES or tensor.name in labels
        if is_source and tensor.name not in feeds:
            inputs.setdefault(labels.get(tensor.name, short(tensor.name)), tensor)
    if not inputs:
        raise fail("The outputs depend on no placeholder. Name the tensors to feed with --inputs.")
    given = input_values(inputs, args)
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

    sizes = {name: layer_results[name].nbytes for name in layers if name not in named}
    while sum(sizes.values()) > args.max_megabytes * 1e6:
        largest = max(sizes, key=sizes.__getitem__)
        warn(f"{largest} is left out, to stay within --max-megabytes.")
        del sizes[largest], names[layers.pop(largest).name]

    reach = {tensor.name for tensor in needed} - set(feeds)
    tensors = {name: lineage(x, names, reach) for name, x in [*layers.items(), *outputs.items()]}
    for name in layers:
        tensors[name]["automatic"] = name not in named
    arrays = {"manifest": np.array(json.dumps({"version": FORMAT_VERSION, "tensors": tensors}))}
    read = {tensor.name for tensor in needed}
    # An input that only training reads is named for its position in a batch.
    fed = [name for name in inputs if inputs[name].name in read or not args.train_op]
    groups = [("input", fed, given), ("layer", layers, layer_results)]
    for kind, order, values in [*groups, ("output", outputs, results)]:
        arrays.update({f"{kind}/{name}": storable(values[name]) for name in order})
    if args.train_op:
        arrays.update(record_training(model, inputs, read, args))
    for name in set(settings(graph, args.feed + args.train_feed, model.inputs)) - read:
        warn(f"The value for {name} has no effect, since nothing that is recorded reads it.")
    for name in (name for name, tensor in inputs.items() if tensor.name not in read):
        warn(f"The input {name} has no effect, since nothing that is recorded reads it.")
    size = sum(array.nbytes for key, array in arrays.items() if not key.startswith("layer/"))
    if size > max(args.max_megabytes, 1) * 1e6:
        warn(f"Inputs and outputs alone take {size / 1e6:.0f} MB. Give a smaller --batch-size.")
    recorded = {re.sub("^(input|training/batch)/", "", key) for key in arrays}
    data = read_data(args.data) if args.data else {}
    if len(data) > 1 and set(data) - recorded:
        warn(f"{sorted(set(data) - recorded)} in {args.data} are not inputs, and have no effect.")
    for name, _ in args.shape + args.range:
        if name not in recorded:
            raise fail(f"{name}, given with --shape or --range, is not among {list(inputs)}.")
    return arrays


def record_training(
    model: RestoredModel, inputs: Dict[str, Any], read: Set[str], args: argparse.Namespace
) -> Dict[str, Any]:
    """Each step's batch and loss, and a sample of each variable. Adds what it needs to `read`."""
    session, graph = model.session, model.session.graph
    loss = find(graph, args.loss)
    try:
        ops = [graph.get_operation_by_name(short(name)) for name in args.train_op]
    except KeyError as error:
        raise fail(f"Check --train-op. {error.args[0]}") from None
    feeds = settings(graph, args.feed + args.train_feed, model.inputs)
    inputs, fed = dict(inputs), {*feeds, *(tensor.name for tensor in inputs.values())}
    seen, pending = set(), [loss.op, *ops]
    while pending:
        op = pending.pop()
        if op.name not in seen and op.type not in SOURCES:
            seen.add(op.name)
            read.update(x.name for x in op.inputs)
            pending += [*op.control_inputs, *(x.op for x in op.inputs if x.name not in fed)]
    for op in graph.get_operations():
        for tensor in op.outputs if op.type in SOURCES else ():
            if tensor.name in read - fed:
                inputs[short(tensor.name)] = tensor

    variables = {v.op.name: v for v in graph.get_collection("trainable_variables")}
    values = session.run(variables)
    places = {name: distinct_elements(value) for name, value in values.items()}
    batches, losses, states = [], [], [{n: values[n].ravel()[places[n]] for n in places}]
    for step in range(args.steps or 10):
        batches.append(input_values(inputs, args, step))
        feeds.update({inputs[name].name: value for name, value in batches[-1].items()})
        value = loss_alone(session, loss, feeds)
        session.run([loss, ops], feeds)
        if np.size(value) != 1:
            raise fail(f"--loss must be one number, but {args.loss} is {list(np.shape(value))}.")
        losses.append(np.reshape(value, ()))
        values = session.run(variables)
        states.append({name: values[name].ravel()[places[name]] for name in places})
    arrays = {"training/losses": np.stack(losses)}
    for kind, steps in (("batch", batches), ("variable", states)):
        for name in steps[0]:
            arrays[f"training/{kind}/{name}"] = storable(np.stack([step[name] for step in steps]))
    return arrays


def loss_alone(session: Any, loss: Any, feeds: Dict[str, Any]) -> Any:
    """The loss, with any update that it sets off undone. Beside the training op, it is a race."""
    variables = session.graph.get_collection("variables")
    before = [np.copy(value) for value in session.run(variables)]
    value = session.run(loss, feeds)
    for variable, old, new in zip(variables, before, session.run(variables)):
        if not np.array_equal(old, new):
            variable.load(old, session)
    return value


def distinct_elements(value: Any) -> Any:
    """Where some values lie that occur only once, and so can be found in any layout."""
    _, first, counts = np.unique(value, return_index=True, return_counts=True)
    return np.random.RandomState(0).permutation(first[counts == 1])[:SAMPLES]


def check_inference(again: Dict[str, Any], first: Dict[str, Any], needed: List[Any]) -> None:
    """A graph that was built for training gives outputs that no port can reproduce."""
    remedy = "Switch to inference with --feed, as in is_training=false, or export a SavedModel."
    for name in first:
        a, b = storable(first[name]), storable(again[name])
        if a.dtype.kind == "f" and not np.allclose(a, b, 1e-4, 1e-5, equal_nan=True):
            drawn = [x.name for x in needed if NOISE.search(x.op.type)]
            others = [x for x in drawn if "dropout" not in x.lower()]
            if others:
                raise fail(
                    f"{name} changes from run to run, since it reads the random {others[0]}. Make "
                    "that tensor an input, both here with --inputs and in the port. If it is "
                    "dropout's, switch that off with --feed."
                )
            raise fail(
                f"{name} changes from run to run. Is dropout on? {remedy} Or feed its rate as 0."
            )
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
    parser.add_argument(
        "model",
        help="a SavedModel, model directory, checkpoint, graph or Keras file, or an archive",
    )
    parser.add_argument(
        "-o", "--output", default="recording.npz", type=os.path.expanduser, help="the .npz to write"
    )
    for option, text in [
        (
            "--outputs",
            "the outputs, in the order that your module returns them (default: the signature's)",
        ),
        (
            "--inputs",
            "the inputs, in the order that your module takes them (default: those needed)",
        ),
        ("--tensors", "intermediate tensors that must match too"),
    ]:
        parser.add_argument(option, nargs="+", default=[], metavar="[NAME=]TENSOR", help=text)
    parser.add_argument("--data", help="a .npy, or .npz keyed by input name (default: random)")
    parser.add_argument(
        "--feed",
        nargs="+",
        default=[],
        metavar="TENSOR=VALUE",
        help="constant values, such as is_training=false",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        help="the examples in a batch (default: 4 random ones, or all the data)",
    )
    for option, form, text in [
        ("--shape", "INPUT=N,N", "the shapes of random inputs"),
        (
            "--range",
            "INPUT=LOW,HIGH",
            "the range of a random input, from LOW up to but not including HIGH",
        ),
    ]:
        parser.add_argument(
            option, nargs="+", default=[], type=named_numbers, metavar=form, help=text
        )
    parser.add_argument("--loss", metavar="TENSOR", help="the loss of each step of training")
    parser.add_argument(
        "--train-op", nargs="+", metavar="OP", help="the ops that a training step runs"
    )
    parser.add_argument("--steps", type=int, help="how many steps to record (default: 10)")
    parser.add_argument(
        "--train-feed",
        nargs="+",
        default=[],
        metavar="TENSOR=VALUE",
        help="constant values for the training steps",
    )
    parser.add_argument(
        "--max-megabytes",
        type=float,
        default=64,
        help="the size limit, met by dropping layers (default: 64)",
    )
    parser.add_argument("--signature", help="a SavedModel's signature (default: serving_default)")
    parser.add_argument("--meta", help="the graph, if it is not beside the checkpoint")
    parser.add_argument("--no-layers", action="store_true", help="do not record every layer")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()
    if (args.loss or args.train_op or args.steps or args.train_feed) and not (
        args.loss and args.train_op
    ):
        parser.error("to record training, give both --loss and --train-op")
    if args.data and (args.shape or args.range):
        parser.error("--shape and --range are for random inputs, so leave out --data or them")
    if any(len(bounds) != 2 for _, bounds in args.range):
        parser.error("--range takes INPUT=LOW,HIGH")
    if (
        any(n is not None and n < 1 for n in (args.steps, args.batch_size))
        or args.max_megabytes < 0
    ):
        parser.error("--steps, --batch-size and --max-megabytes must be positive")
    return args


def load(tensorflow: Any, args: argparse.Namespace, scratch: str) -> RestoredModel:
    tf, path = tensorflow.compat.v1, find_model(args.model, scratch)
    is_saved_model = os.path.isdir(path) and tf.saved_model.contains_saved_model(path)
    is_keras, is_graph = keras_suffix(path), path.endswith(GRAPHS)
    if args.signature and not is_saved_model:
        warn("--signature has no effect, since this is not a SavedModel.")
    if args.meta and (is_saved_model or is_keras or is_graph):
        warn("--meta has no effect, since this file holds its own graph.")
    if is_saved_model:
        return load_saved_model(tf, path, args.signature, args.inputs)
    if is_keras:
        return load_keras(tensorflow, as_keras_file(path, scratch), scratch)
    if is_graph:
        return load_graph(tf, path, args.inputs)
    return load_checkpoint(tf, path, args.meta and on_disk(args.meta, scratch), args.inputs)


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
    partial = args.output + ".partial"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            arrays = record(load(tensorflow, args, scratch), args)
        os.makedirs(os.path.dirname(partial) or ".", exist_ok=True)
        with open(partial, "wb") as file:
            np.savez_compressed(file, **arrays)
        os.replace(partial, args.output)
    except (tf.errors.OpError, OSError, ValueError, RuntimeError) as error:
        raise fail(str(error).split("\n\n")[0]) from None
    for key, array in arrays.items():
        if key.startswith(("input/", "output/", "training/batch/")):
            print(key, array.dtype, list(array.shape))
    print(f"Wrote {args.output}, with {sum(key.startswith('layer/') for key in arrays)} layers.")


if __name__ == "__main__":
    main()

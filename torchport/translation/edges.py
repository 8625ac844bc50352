"""Where a network begins and ends, from the shape of its graph alone."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from torchport.translation.reach import downstream, skip_identities
from torchport.translation.training.execution import is_write
from torchport.translation.training.gradients import Gradients
from torchport_compat.graph import Graph, Node, Ref

_SOURCES = ("IteratorGetNext", "QueueDequeue")
_SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_REDUCTIONS = ("Sum", "Mean", "L2Loss", "Max")
_PRODUCTS = ("MatMul", "Conv", "Einsum", "BlockLSTM")
_DECODERS = ("Decode", "Mfcc", "AudioSpectrogram")
_SUMS = ("Add", "AddV2")
# What a loss does to a prediction before it meets the labels.
_LOSS_STEPS = ("Log", "Log1p", "LogSoftmax", "Exp", "Neg", "Select", "SelectV2", "Cast")
_GUARDS_OF_LOG = ("Add", "AddV2", "Sub", "Minimum", "Maximum", "ClipByValue", "Identity")
_OF_A_LOSS = re.compile(r"(loss|entropy|log_prob)[^/]*/", re.IGNORECASE)
_ACTIVATIONS = ("Tanh", "Sigmoid", "Softmax", "Softplus")
_NO_RESULTS = ("Switch", "Exit", "Unpack", "Assert", "Enter", "NextIteration", *_SIZES)


def is_source(node: Node) -> bool:
    """Whether data enters the graph here."""
    return node.op in ("Placeholder", "PlaceholderV2") or node.op.startswith(_SOURCES)


def sources(graph: Graph, targets: Iterable[Ref], given: Collection[Ref] = ()) -> list[Ref]:
    """The placeholders and outputs of input pipelines that `targets` need, in the graph's order."""
    found: set[Ref] = set()
    pending = list(seen := set(targets))
    while pending:
        ref = pending.pop()
        node = graph.nodes[ref.node]
        if ref not in given and is_source(node):
            found.add(ref)
        elif ref not in given:
            pending += (new := set(node.inputs) - seen)
            seen |= new
    order = {name: index for index, name in enumerate(graph.nodes)}
    return sorted(found, key=lambda ref: (order[ref.node], ref.output))


def weighted_ops(graph: Graph, names: Collection[str], data: Collection[str]) -> list[Node]:
    """Those of the nodes in `names` where data meets a variable. A penalty's sum is not one."""
    weights: set[str] = set()
    found = []
    for node in (node for node in graph.nodes.values() if node.name in names):
        has_weight = any(ref.node in weights for ref in node.inputs)
        variable = graph.variables.get(node.name)
        if has_weight and node.name in data and "Switch" not in node.op:
            found.append(node)
        elif (variable is not None and variable.trainable is not False) or (
            has_weight and node.op not in (*_REDUCTIONS, *_SIZES)
        ):
            weights.add(node.name)
    return found


def predictions(graph: Graph, loss: Ref, inputs: Collection[Ref]) -> list[Ref]:
    """What a loss compares with its labels. Empty if it has none, as a GAN's."""
    needed = graph.needed([loss.node], inputs, controls=False) | {ref.node for ref in inputs}
    data = downstream(graph, [ref.node for ref in inputs], _SIZES) & needed
    layers = [node.name for node in weighted_ops(graph, needed, data)]
    learned = downstream(graph, layers, _SIZES) & needed
    tail = learned - graph.needed(layers, controls=False)
    meetings = {
        name
        for name in tail
        if any(ref.node in data and ref.node not in learned for ref in graph.nodes[name].inputs)
    }
    # A sum with an input is a skip connection, provided that the labels are still to come.
    meetings = {name for name in meetings if graph.nodes[name].op not in _SUMS} or meetings
    compared = downstream(graph, meetings) & tail
    found = [
        _before_loss(graph, ref, node, learned)
        for node in graph.nodes.values()
        if node.name in compared
        for ref in node.inputs
        if ref.node in learned and ref.node not in compared
    ]
    found = _before_branches(graph, found, learned)
    # The sigmoid's cross-entropy reads both the logits and terms that it made from them.
    later = downstream(graph, [n.name for ref in found for n in graph.consumers[ref.node]])
    found = [ref for ref in found if ref.node not in later or ref.node not in tail]
    found = [ref for ref in found if _is_prediction(graph, ref)]
    read = [source.node for ref in found for source in graph.nodes[ref.node].inputs]
    hidden = graph.needed(read, controls=False)
    return [ref for ref in found if ref.node not in hidden]


def _before_branches(graph: Graph, refs: list[Ref], learned: Collection[str]) -> list[Ref]:
    """A tensor in a branch cannot be an output, so take what enters it, as a CRF's logits do."""
    conds, loops = (
        {name.rpartition("/")[0] + "/" for name, node in graph.nodes.items() if node.op == op}
        for op in ("Merge", "LoopCond")
    )
    scopes, found, seen = tuple(conds - loops), list(dict.fromkeys(refs)), set(refs)
    outside = []
    for ref in found:
        node = graph.nodes[ref.node]
        is_result = node.op == "Merge" and node.name.rpartition("/")[0] + "/" in scopes
        if sum(map(node.name.startswith, scopes)) <= is_result:
            outside.append(ref)
        else:
            found += (new := [x for x in node.inputs if x.node in learned and x not in seen])
            seen.update(new)
    if outside == found:
        return found
    later = downstream(graph, [user.name for ref in outside for user in graph.consumers[ref.node]])
    return [ref for ref in outside if ref.node not in later]


def is_in_loss(ref: Ref) -> bool:
    """Whether a tensor's scope says that it is a part of a loss."""
    return bool(_OF_A_LOSS.search(ref.node))


def _is_prediction(graph: Graph, ref: Ref) -> bool:
    """Whether a tensor is neither a term of the loss nor a target that was computed."""
    return graph.spec(ref).shape != () and graph.nodes[ref.node].op != "StopGradient"


def last_layers(graph: Graph) -> list[Ref]:
    """Where each network ends, with its activation. A network is an outermost scope of weights."""
    gradients = Gradients(graph)
    data = downstream(graph, [n for n, node in graph.nodes.items() if is_source(node)], _SIZES)
    forward = graph.nodes.keys() - downstream(graph, filter(gradients.holds, graph.nodes))
    networks: dict[str, dict[str, Node]] = defaultdict(dict)  # each weight's first use
    for node in weighted_ops(graph, forward, data):
        read = graph.needed(
            [ref.node for ref in node.inputs if ref.node not in data], controls=False
        )
        for name in read.intersection(graph.variables):
            scope = name.partition("/")[0] if name.count("/") > 1 else ""
            networks[scope].setdefault(name, node)
    ends = []
    for uses in networks.values():
        layers = {node.name: node for node in uses.values() if not is_write(node.op)}.values()
        inner = graph.needed([ref.node for node in layers for ref in node.inputs], controls=False)
        for node in (node for node in layers if node.name not in inner):
            while activations := [n for n in graph.consumers[node.name] if n.op in _ACTIVATIONS]:
                node = activations[0]
            ends.append(Ref(node.name))
    return ends


def _before_loss(graph: Graph, ref: Ref, reader: Node, learned: Collection[str]) -> Ref:
    is_guarding = False
    while True:
        node = graph.nodes[ref.node]
        earlier = [source for source in node.inputs if source.node in learned]
        # The cross-entropies flatten their logits in a scope of their own.
        is_flattening = node.op in ("Reshape", "Transpose", "Identity") and (
            "CrossEntropy" in reader.op
            and node.name.startswith(f"{reader.name.removesuffix('/' + reader.op)}/")
        )
        is_flattening |= node.op == "Reshape" and reader.op.startswith("Gather")
        is_flattening |= node.op in ("Reshape", "Mul") and bool(_OF_A_LOSS.search(node.name))
        is_guarding = node.op == "Log" or (is_guarding and node.op in _GUARDS_OF_LOG)
        if len(earlier) != 1 or not (node.op in _LOSS_STEPS or is_guarding or is_flattening):
            return ref
        ref = earlier[0]


def results(graph: Graph) -> list[Ref]:
    """The tensors that are computed from data, and that nothing but gradients reads."""
    gradients = Gradients(graph)
    data = downstream(
        graph, [name for name, node in graph.nodes.items() if is_source(node)], _SIZES
    )
    aside = downstream(graph, filter(gradients.holds, graph.nodes))
    layers = [
        node.name for node in weighted_ops(graph, graph.nodes, data) if node.name not in aside
    ]
    learned = downstream(graph, layers, _SIZES) if layers else data
    waited_for = {name for node in graph.nodes.values() for name in node.controls}
    return [
        Ref(name)
        for name, node in graph.nodes.items()
        if name in learned and name not in aside and name not in waited_for
        if not (is_source(node) or is_write(node.op) or node.op.endswith("Summary"))
        if graph.output_dtypes(node) != ()
        if graph.nodes[skip_identities(graph, Ref(name)).node].op not in ("Switch", "Assert")
        if node.op not in _NO_RESULTS
        if all(user.name in aside for user in graph.consumers[name])
    ]


def first_numbers(graph: Graph, outputs: Collection[Ref]) -> list[Ref]:
    """What the first layers read: where to cut off a stage that decodes files."""
    needed = graph.needed([ref.node for ref in outputs], controls=False)
    texts = [name for name in needed if is_source(graph.nodes[name])]
    data = downstream(graph, texts, _SIZES) & needed
    layers = [name for name in data if _is_layer(graph.nodes[name], data)]
    learned = downstream(graph, [*layers, *(x.name for x in weighted_ops(graph, needed, data))])
    nodes = [node for node in graph.nodes.values() if node.name in data]
    read = [ref for node in nodes if node.name in learned for ref in node.inputs]
    found = {ref: None for ref in read if ref.node in data and ref.node not in learned}
    in_loop = ("Enter", "Merge", "Switch", "TensorArrayRead")
    if not found or any(graph.nodes[ref.node].op.startswith(in_loop) for ref in found):
        return [Ref(node.name) for node in nodes if node.op.startswith(_DECODERS)][-1:]
    return list(found)


def _is_layer(node: Node, data: Collection[str]) -> bool:
    """A gather is one only if it looks rows up in a table. Feature columns gather from the data."""
    if "Gather" in node.op:
        return not node.op.startswith("TensorArray") and node.inputs[0].node not in data
    return any(word in node.op for word in _PRODUCTS)

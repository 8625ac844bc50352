"""The placeholders that say whether the network is training, and how much it drops out."""

import re

from torchport_compat.graph import Graph, Node, Ref

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")

_TRAINING = re.compile(r"train|phase|learning|mode|drop|norm", re.IGNORECASE)
_EVALUATION = re.compile(r"test|infer|eval|predict|determin", re.IGNORECASE)
_PASSING = frozenset({"Identity", "Switch", "Merge", "Enter", "Cast", "StridedSlice", "Unpack"})


def mode_placeholders(graph: Graph) -> dict[str, str]:
    """The role of each such placeholder: "training", "evaluation", "keep_prob" or "rate"."""
    nodes = (node for node in graph.nodes.values() if node.op in PLACEHOLDERS)
    return {node.name: role for node in nodes if (role := role_of(graph, node))}


def role_of(graph: Graph, node: Node) -> str | None:
    """One placeholder's role, or None if it is plain data."""
    spec, leaf = graph.spec(Ref(node.name)), node.name.rpartition("/")[2]
    if spec.shape not in ((), None):
        return None
    if graph.has_objects:  # a function's arguments were named by its author
        return "training" if spec.dtype == "bool" and leaf in ("training", "is_training") else None
    if spec.dtype == "bool" or "learning_phase" in leaf:
        if _EVALUATION.search(leaf) and not re.search("train", leaf, re.IGNORECASE):
            return "evaluation"
        is_named = _TRAINING.search(leaf)
        is_switch = spec.shape == () or _reaches(graph, node, "Switch")
        return "training" if is_named or (is_switch and not _is_option(node, leaf)) else None
    return _dropout_role(graph, node) if "float" in (spec.dtype or "") else None


def _is_option(node: Node, leaf: str) -> bool:
    """Whether it has a default, and a name that says nothing of training."""
    return node.op == "PlaceholderWithDefault" and not leaf.startswith("Placeholder")


def _reaches(graph: Graph, node: Node, op: str) -> bool:
    near = graph.consumers[node.name]
    further = (far for user in near if user.op in _PASSING for far in graph.consumers[user.name])
    return any(user.op == op for user in (*near, *further))


def _dropout_role(graph: Graph, node: Node) -> str | None:
    """Follow it to where it meets the noise, and count how often it was taken from 1."""
    pending, seen = [(node, False)], {node.name}
    while pending:
        source, is_flipped = pending.pop()
        for user in graph.consumers[source.name]:
            others = [graph.nodes[ref.node] for ref in user.inputs if ref.node != source.name]
            meets_noise = any(_is_noise(graph, other) for other in others)
            if meets_noise and user.op == "GreaterEqual":
                return "keep_prob" if is_flipped else "rate"
            if meets_noise and user.op in ("Add", "AddV2") and _reaches(graph, user, "Floor"):
                return "rate" if is_flipped else "keep_prob"
            if user.name not in seen and (user.op in _PASSING or user.op in ("Sub", "Select")):
                seen.add(user.name)
                pending.append((user, is_flipped != (user.op == "Sub")))
    return None


def _is_noise(graph: Graph, node: Node) -> bool:
    """`tf.random_uniform` scales and shifts what the op draws."""
    for _ in range(2):
        if node.op in ("Add", "AddV2", "Mul") and node.inputs:
            node = graph.nodes[node.inputs[0].node]
    return node.op == "RandomUniform"

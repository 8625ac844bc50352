"""Names for a SavedModel's variables and scopes: the attributes of the objects that were saved."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

from torchport.translation.identifiers import shared_start
from torchport.translation.saved_model.keras_3 import Rescope
from torchport_compat.graph.object_info import Objects

_STATE = re.compile(r"([^/]+)/(?:rnn_)?state(?=(_\d+)?$)")  # "state_1" alone would not say whose


def unused(wanted: str, taken: Container[str], start: int = 1) -> str:
    """`wanted`, or else that with a number from `start` on."""
    name = wanted
    while name in taken:
        name, start = f"{wanted}_{start}", start + 1
    return name


class Scopes:
    """Follows TensorFlow's name scopes through the objects, to the path of each.

    Keras opens a scope with each layer's name, such as "dense_7", where the layer's owner may hold
    it as `project`. Variables and ops must use the same one of the two, for blocks to be found.
    """

    def __init__(self, objects: Objects, rescope: Rescope = list) -> None:
        self._objects, self._rescope = objects, rescope
        self._with_weights = _around(objects.paths.values())
        self._with_layers = _around(objects.layers)
        self._named: dict[str, list[str]] = defaultdict(list)
        for path, layer in objects.layers.items():
            self._named[layer.name].append(path)

    def of_variable(self, node: str) -> str:
        """Its path of attributes, or else the name that it was given."""
        return _STATE.sub(r"\1/\1_state", self._objects.paths.get(node, node))

    def of_call(self, variables: Sequence[str], scope: str) -> str:
        """The scope of a function's body. A `tf.Module` opens none, so its variables must tell."""
        owner = "/".join(shared_start([name.split("/")[:-1] for name in variables]))
        is_told = self._objects.is_keras_3 or self._named
        return owner if not is_told and f"{owner}/".startswith(f"{scope}/".lstrip("/")) else scope

    def of_node(self, name: str, scope: str) -> str:
        """The scope of a node in a body that has `scope`."""
        for part in self._rescope(name.split("/")[:-1]):
            scope = self._layer(part, scope)
        return scope

    def _layer(self, name: str, scope: str) -> str:
        """The path of the nearest layer of this name, or else a scope like any other."""
        paths = self._named.get(name, [])
        if inside := [x for x in paths if not scope or f"{x}/".startswith(f"{scope}/")]:
            return next((x for x in inside if x != scope), scope)
        # It may be another's. But in a plain layer, "conv1d" or "dropout" is only an op's scope.
        is_shared = (
            len(paths) == 1 and paths[0] in self._with_weights and scope in self._with_layers
        )
        return paths[0] if is_shared else f"{scope}/{name}".lstrip("/")


def _around(paths: Iterable[str]) -> set[str]:
    """The scopes that these lie in."""
    return {path[:index] for path in paths for index, letter in enumerate(path) if letter == "/"}

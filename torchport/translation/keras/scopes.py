"""The scope of each layer in the graph, after which the source names modules and classes."""

import re
from collections import Counter

from torchport.translation.keras.config import MODELS, KerasLayer

# Keras has no scopes, so authors put the block into the name: "conv2_block1_1_conv".
_BLOCK = re.compile(r"((?:.*_)?(?:block|stage|layer|unit)_?\d+[a-z]?)_(.*[a-zA-Z].*)")


def find_scopes(model: KerasLayer) -> dict[KerasLayer, str]:
    """A different path for each layer. One that a wrapper holds goes by the wrapper's."""
    scopes, taken = {model: ""}, set[str]()

    def enter(owner: KerasLayer) -> None:
        names = [layer.name for layer in owner.parts.values()]
        blocks = Counter(found[1] for name in names if (found := _BLOCK.fullmatch(name)))
        for attribute, layer in owner.parts.items():
            if layer in scopes:
                continue
            name = layer.name.replace(":", "_")
            if owner.kind not in MODELS:
                name = attribute.replace("/", "_").lower().rstrip("_") * (len(owner.parts) > 1)
            elif (found := _BLOCK.fullmatch(name)) and blocks[found[1]] > 2:
                name = found[1] + "/" + re.sub(r"^(\d+)_(.*)", r"\2\1", found[2])
            scope = "/".join(filter(None, [scopes[owner], name]))
            while name and scope in taken:
                scope += "_"
            scopes[layer] = scope
            taken.add(scope)
            enter(layer)

    enter(model)
    return scopes

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils import trees

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    held: object


def test_every_kind_of_container_is_walked_and_rebuilt():
    tree = {"a": [1, (2,)], 7: Pair(3, Box(4))}
    assert list(trees.leaves(tree)) == [1, 2, 3, 4]
    assert list(trees.leaves(tree, lambda node: isinstance(node, Box))) == [1, 2, 3, Box(4)]
    paths = [path for path, _ in trees.leaves_with_paths(tree)]
    assert paths == [("a", 0), ("a", 1, 0), ("7", "left"), ("7", "right", "held")]
    mapped = trees.map_leaves(lambda x: -x, tree)
    assert mapped == {"a": [-1, (-2,)], 7: Pair(-3, Box(-4))}
    assert type(mapped[7]) is Pair


def test_batches_are_joined_by_key():
    first = {"x": Pair(torch.ones(2, 3), None), "text": ["a", "b"], "scale": 2}
    second = {"scale": 2, "text": ["c"], "x": Pair(torch.ones(1, 3), None)}
    joined = trees.concatenate([first, second], remedy="")
    assert (joined["x"].left.shape, joined["x"].right) == ((3, 3), None)
    assert (joined["text"], joined["scale"]) == (["a", "b", "c"], 2)
    assert trees.concatenate([1.0, 2.0], remedy="", stack_scalars=True).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([np.ones((1, 2)), np.ones((1, 3))], "shapes"),
        ([{"a": 1}, {"a": 1, "b": 1}], "different keys"),
        ([[1], [1, 1]], "different lengths"),
        ([1, 2], "single values"),
    ],
)
def test_batches_that_differ_are_refused(batches, cause):
    with pytest.raises(ConfigError, match=f"{cause}.* Pad them"):
        trees.concatenate(batches, remedy="Pad them.")

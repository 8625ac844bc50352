"""Rewriting a recipe in the names of one model's parameters."""

from typing import Any

from torch import nn

from torchport.migrate import load_tf_checkpoint
from torchport.recipes.pruning import make_ranker
from torchport.recipes.quantizing import make_plans
from torchport.runtime.logic import network_of
from torchport.sparsity.names import ParameterNames
from torchport_compat.checkpoint import holds_checkpoint
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path
from torchport_compat.recipes import Recipe


def rename_for_model(
    recipe: Recipe, model: nn.Module, checkpoint: StrPath | None = None, **options: Any
) -> Recipe:
    """`recipe` with exact parameter names for its patterns, checked against `model`.

    Args:
        checkpoint: The TensorFlow run whose variables the recipe names. It is loaded into `model`.
            By default, the one in the recipe's folder, if there is one.
        **options: For `load_tf_checkpoint`.
    """
    network, folder = network_of(model), as_path(recipe.source).parent
    if checkpoint is None and recipe.side == "tensorflow" and holds_checkpoint(folder):
        checkpoint = folder
    tf_names, transforms = {}, {}
    if checkpoint is not None:
        carried = load_tf_checkpoint(network, checkpoint, **options).carried()
        tf_names, transforms = carried["names"], carried["transforms"]
    names = ParameterNames(network, [tf_names], model)
    renamed = names.resolve(recipe)
    for pruner in renamed.pruners:
        make_ranker(pruner, names, transforms)  # refuses blocks that do not fit
    make_plans(recipe, network, model)  # refuses names that match no layer
    return renamed

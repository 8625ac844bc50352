"""Reading a recipe of either form, from a file or from text."""

import os
import re
import textwrap
from collections.abc import Mapping

from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, read_text
from torchport_compat.paths import as_path
from torchport_compat.recipes.document import Entry, parse_document
from torchport_compat.recipes.modifiers import Side
from torchport_compat.recipes.quantization import Form, Quantization
from torchport_compat.recipes.recipe import FORMAT_KEY, Recipe, read_native
from torchport_compat.recipes.sparseml import read_sparseml

MAX_RECIPE_BYTES = 2**20

RecipeSource = StrPath | Recipe

_ONE_LINE_RECIPE = re.compile(rf"Modifier\s*\{{|{FORMAT_KEY}\"?:")


def load_recipe(
    recipe: RecipeSource,
    *,
    variables: Mapping[str, object] | None = None,
    side: Side | None = None,
    skip_unsupported: bool = False,
    quantization_form: Form | None = None,
) -> Recipe:
    r"""Read and check a SparseML recipe or a native one.

    Args:
        recipe: A YAML or Markdown file, or the text of one. A Recipe is returned as it is.
        variables: Values to use in place of the recipe's own variables.
        side: The side of SparseML by whose rules to read it. By default it is inferred.
        skip_unsupported: Leave out unsupported modifiers with a warning, instead of refusing.
        quantization_form: "legacy" or "scheme", for a QuantizationModifier whose keys fit both. By
            default it is "legacy".

    Returns:
        The recipe, with its variables and expressions evaluated.

    Raises:
        ConfigError: Something cannot be used. The message names its file and line.

    Example:
        >>> text = "epochs: 4\nmodifiers:\n- !EpochRangeModifier\n  end_epoch: eval(epochs)"
        >>> load_recipe(text, variables={"epochs": 10}).end_epoch
        10.0
    """
    if side not in (None, "tensorflow", "pytorch"):
        raise ConfigError(f"side must be 'tensorflow' or 'pytorch', not {side!r}.")
    if quantization_form is not None:
        checks.choice("quantization_form", quantization_form, ("legacy", "scheme"))
    if isinstance(recipe, Recipe):
        if variables:
            raise ConfigError("A loaded Recipe has no variables left. Give them to load_recipe.")
        loaded = recipe
    else:
        text, source = _read(recipe)
        document = parse_document(text, source, variables or {})
        if not (isinstance(document.root, Entry) and FORMAT_KEY in document.root):
            return read_sparseml(document, source, side, quantization_form, skip_unsupported)
        if document.faults:
            raise ConfigError("\n".join(document.faults))
        loaded = read_native(document.root, source)
    if side not in (None, loaded.side):
        raise ConfigError(
            f"{loaded.source} is already converted, by the rules of the {loaded.side} side. "
            "To change sides, convert the SparseML recipe again."
        )
    for modifier in loaded.of_type(Quantization):
        if quantization_form not in (None, modifier.form):
            modifier.refuse(
                f"this is already converted, in the {modifier.form} form",
                "To change forms, convert the SparseML recipe again.",
            )
    return loaded


def _read(recipe: StrPath) -> tuple[str, str]:
    """The text of a recipe, and what to call it in a message."""
    if not isinstance(recipe, str | os.PathLike):
        raise ConfigError(f"A recipe is a path, text or a Recipe, not {type(recipe).__name__}.")
    if isinstance(recipe, str):
        if len(recipe) > MAX_RECIPE_BYTES:
            raise ConfigError(f"The recipe is over the limit of {MAX_RECIPE_BYTES:,} bytes.")
        if "\n" in recipe or "\r" in recipe or _ONE_LINE_RECIPE.search(recipe):
            text = recipe.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
            return textwrap.dedent(text), "<recipe>"
        if recipe.startswith("zoo:"):
            raise ConfigError(f"{recipe} is a SparseZoo stub. Give the recipe's file instead.")
    return read_text(recipe, max_bytes=MAX_RECIPE_BYTES), str(as_path(recipe))

"""SparseML recipes and native ones, as plain data. Nothing here imports torch."""

from torchport_compat.recipes.load import RecipeSource, load_recipe
from torchport_compat.recipes.recipe import Recipe

__all__ = ["Recipe", "RecipeSource", "load_recipe"]

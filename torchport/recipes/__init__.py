"""SparseML's recipes on Lightning: learning rates, frozen layers and gradual pruning."""

from typing import TYPE_CHECKING, Any

from torchport.recipes.schedule import Schedule
from torchport_compat.recipes import Recipe, load_recipe

if TYPE_CHECKING:
    from torchport.recipes.callback import RecipeCallback

__all__ = ["Recipe", "RecipeCallback", "Schedule", "load_recipe"]


def __getattr__(name: str) -> Any:
    # Converting and showing a recipe need neither torch nor Lightning.
    if name == "RecipeCallback":
        from torchport.recipes.callback import RecipeCallback

        return RecipeCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

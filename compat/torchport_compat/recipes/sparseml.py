"""Finding the modifiers in a SparseML document, and making a native recipe of them."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchport_compat.errors import ConfigError, TorchportWarning, suggest
from torchport_compat.recipes.document import Document, Entry
from torchport_compat.recipes.expressions import Scope
from torchport_compat.recipes.modifiers import GradualPruning, Rate, Side
from torchport_compat.recipes.quantization import Form
from torchport_compat.recipes.reading import Dialect
from torchport_compat.recipes.recipe import Recipe
from torchport_compat.recipes.sides import infer_side, modifier_name
from torchport_compat.recipes.translate import TRANSLATORS

_EXAMPLE = "Each starts with a tag, as in `- !GMPruningModifier`."


def read_sparseml(
    document: Document, source: str, side: Side | None, form: Form | None, skip_unsupported: bool
) -> Recipe:
    """Convert a parsed SparseML recipe. See `load_recipe` for the arguments."""
    found = list(_find_modifiers(document.root, source))
    if not found and not document.faults:
        raise ConfigError(
            f"{source}:1: there are no modifiers. List them under a key that contains "
            f"`modifiers`; in Markdown, inside the front matter. {_EXAMPLE}"
        )
    others = [entry for entry, _ in found if modifier_name(entry) not in TRANSLATORS]
    faults = list(document.faults)
    if others and not skip_unsupported:
        faults.insert(
            0,
            f"{source} uses modifiers that torchport does not support:\n{_list(others)}\n"
            "Remove them, or leave them out with --skip-unsupported (skip_unsupported=True).",
        )
    if faults:
        raise ConfigError("\n".join(faults))
    entries = [
        scope.evaluate(entry, entry.where)
        for entry, scope in found
        if modifier_name(entry) in TRANSLATORS
    ]
    side, reason = (side, "it was asked for") if side else infer_side(entries, others)
    dialect = Dialect(side, form)
    recipe = Recipe(
        modifiers=tuple(m for e in entries for m in TRANSLATORS[modifier_name(e)](e, dialect)),
        side=side,
        side_reason=reason,
        source=source,
        skipped=tuple(sorted({modifier_name(entry) for entry in others})),
    )
    for pruner in recipe.of_type(GradualPruning):
        if recipe.end_epoch is not None and pruner.end_epoch > recipe.end_epoch:
            warnings.warn(
                f"{pruner.where}: pruning ends at epoch {pruner.end_epoch:g}, but training stops "
                f"at {recipe.end_epoch:g}, before final_sparsity is reached. Move one of the two.",
                TorchportWarning,
                stacklevel=3,
            )
            break
    if others:
        warnings.warn(f"Left out of the recipe:\n{_list(others)}", TorchportWarning, stacklevel=3)
    return _cover_earlier_steps(recipe) if side == "tensorflow" else recipe


def _find_modifiers(document: Any, source: str) -> Iterator[tuple[Entry, Scope]]:
    if _is_modifier(document):
        document = [document]
    if isinstance(document, list):
        where = f"{source}:1"
        scope = Scope(Entry(where))
        yield from ((entry, scope) for entry in _modifier_list(document, "the list", where))
    elif isinstance(document, Entry):
        yield from _search_scope(document, None)


def _search_scope(variables: Entry, parent: Scope | None) -> Iterator[tuple[Entry, Scope]]:
    scope = Scope(variables, parent)
    for key, value in variables.items():
        where = variables.places[key]
        if _is_modifier(value):
            yield value, scope
        elif parent is None and isinstance(value, Entry) and any(map(_lists_modifiers, value)):
            yield from _search_scope(value, scope)  # a stage; its epochs are absolute
        elif _lists_modifiers(key):
            yield from ((entry, scope) for entry in _modifier_list(value, key, where))
        elif _holds_modifier(value):
            raise ConfigError(
                f"{where}: the modifiers under {key!r} would be ignored. List them under a key "
                "that contains `modifiers`, at the top or directly inside a stage."
            )
        elif isinstance(value, str):
            scope.evaluate(value, where)  # a broken variable is a mistake even if nothing uses it


def _modifier_list(value: Any, key: str, where: str) -> list[Entry]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    for item in items:
        if not _is_modifier(item):
            where = getattr(item, "where", where)
            if names := _untagged_names(item):
                raise ConfigError(
                    f"{where}: torchport does not support {', '.join(names)} in SparseML's later "
                    "format, which has no tags and other keys. Rewrite the recipe with the "
                    f"modifiers of the earlier one. {_EXAMPLE}"
                )
            raise ConfigError(f"{where}: {key} may hold only modifiers. {_EXAMPLE}")
    return items


def _untagged_names(item: Any) -> list[str]:
    keys = item if isinstance(item, Entry) else ()
    return [key for key in keys if isinstance(key, str) and re.fullmatch(r"\w+Modifier", key)]


def _lists_modifiers(key: object) -> bool:
    return isinstance(key, str) and "modifiers" in key


def _is_modifier(value: Any) -> bool:
    return isinstance(value, Entry) and value.tag is not None


def _holds_modifier(value: Any) -> bool:
    if _is_modifier(value):
        return True
    children = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list) and any(map(_holds_modifier, children))


def _list(entries: list[Entry]) -> str:
    first = {modifier_name(entry): entry.where for entry in reversed(entries)}
    return "\n".join(f"  {where}: {name}{_typo(name)}" for name, where in sorted(first.items()))


def _typo(name: str) -> str:
    # SparseML's other modifiers have names much like ours, so only a near miss gets a hint.
    stems = {known.removesuffix("Modifier").lower(): known for known in TRANSLATORS}
    stem = name.removesuffix("Modifier").lower()
    for known, spelling in stems.items():
        if stem[:2] == known[:2] and abs(len(stem) - len(known)) <= 1 and suggest(stem, [known]):
            return f". Did you mean {spelling}?"
    return ""


def _cover_earlier_steps(recipe: Recipe) -> Recipe:
    """On TensorFlow's side the earliest rate also holds before its start."""
    rates = recipe.of_type(Rate)
    if not rates or rates[0].start == 0:
        return recipe
    first, covering = rates[0], replace(rates[0], covers_earlier_steps=True)
    return replace(recipe, modifiers=tuple(covering if m is first else m for m in recipe.modifiers))

"""The names of a module's members, and of those of its blocks."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch

from torchport.translation.identifiers import (
    Namespace,
    identifier,
    shared_start,
    shortest_names,
    words,
)
from torchport.translation.ir import Value
from torchport.translation.writing.blocks import Block, Instance, Row
from torchport.translation.writing.constructors import kind_of
from torchport.translation.writing.naming import is_op_name

FEATURES = "features"  # the method that also returns what other functions need of the network
_MODULE_NAMES = frozenset({*dir(torch.nn.Module()), FEATURES})


def member_paths(own: Sequence[Any]) -> dict[Any, str]:
    """The path of each of a module's members, and of all that they hold."""
    paths: dict[Any, str] = {}
    names_in = cache(block_member_names)

    def enter(member: Any, path: str) -> None:
        paths[member] = path
        if isinstance(member, Instance | Row):
            names = (
                range(len(member.members)) if isinstance(member, Row) else names_in(member.block)
            )
            for inner, name in zip(member.members, names, strict=True):
                enter(inner, f"{path}.{name}")

    for member, name in zip(own, _names(map(_scope_of, own)), strict=True):
        enter(member, name)
    return paths


def block_member_names(block: Block) -> list[str]:
    """Each member is named by what its scopes in all instances have in common, or by its kind."""
    kinds = [_kind(member) for member in block.members]
    if block.is_one_layer or not block.instances[0].inner_scope:
        return _names(kinds)
    scopes = [
        _common(sorted({_relative(x.members[place], x) for x in block.instances})) or kind
        for place, kind in enumerate(kinds)
    ]
    return _names(scopes)


def _kind(member: Any) -> str:
    if isinstance(member, Instance):
        return _kind(member.members[0]) if member.block.is_one_layer else "block"
    return kind_of(member)


def _names(scopes: Iterable[str]) -> list[str]:
    wanted = shortest_names(list(scopes), "layer")
    return Namespace(_MODULE_NAMES).take_all([identifier(name) for name in wanted])


def _relative(member: Any, owner: Instance) -> str:
    return f"{_inner_scope(member)}/".removeprefix(f"{owner.inner_scope}/").rstrip("/")


def _inner_scope(member: Any) -> str:
    """A block in a block has the scope of its twin in the first, so its layers are asked."""
    if not isinstance(member, Instance):
        return _scope_of(member)
    paths = [_inner_scope(x).split("/") for x in member.members]
    is_scope = member.inner_scope and len(shared_start(paths)) > member.scope.count("/")
    return "/".join(paths[0][: member.scope.count("/") + 1] if is_scope else paths[0])


def _common(scopes: Sequence[str]) -> str:
    """The words that all scopes have in each part: "conv" for "conv_3" and "conv4"."""
    parts = []
    for column in zip(*(reversed(scope.split("/")) for scope in scopes), strict=False):
        spelled = [words(part) for part in column]
        stems = [{_stem(word) for word in found} for found in spelled]
        shared = (
            word if all(word in found for found in spelled) else _stem(word)
            for word in spelled[0]
            if all(_stem(word) in found for found in stems)
        )
        parts.append("_".join(filter(None, shared)))
    return re.sub(r"conv[123]d", "conv", "/".join(filter(None, reversed(parts))))


def _stem(word: str) -> str:
    return re.sub(r"\d.*", "", word)


def _scope_of(member: Any) -> str:
    if not isinstance(member, Value):
        return str(member.scope)
    scope, _, leaf = member.op.name.rpartition("/")
    is_untold = member.kind == "Const" and is_op_name(leaf)
    return f"{scope}/constant" if is_untold else member.op.name

"""Finding the parameters that a recipe names, by TensorFlow's names or by PyTorch's."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn

from torchport.sparsity.matching import match_patterns
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.printing import first_lines
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.modifiers import (
    ALL,
    ALL_PRUNABLE,
    MagnitudePruning,
    Pattern,
    Selection,
    Trainable,
)
from torchport_compat.torch_utils.torch_internals import ConvBase, all_children
from torchport_compat.torch_utils.wrappers import uncompiled_name, unwrap

NameMap = Mapping[str, str | Sequence[str]]
Spellings = dict[str, list[str]]  # a name that a recipe may use -> the parameters that it means

_WRAPPER_PREFIX = re.compile(r"^(module\.)+")
_MATMUL_WEIGHT = re.compile(r"(recurrent_)?kernel$|weight_[ih]h|(in|[qkv])_proj_weight$")


class ParameterNames:
    """A network's parameters, under names that DDP and `torch.compile` leave alone.

    Args:
        network: The module whose parameters a recipe may name.
        tf_names: Maps to the parameter that each TensorFlow variable became. Later ones win.
        outer: A module that holds `network`, and whose longer names are understood too.
    """

    def __init__(
        self, network: nn.Module, tf_names: Sequence[NameMap] = (), outer: nn.Module | None = None
    ) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self.layers: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}
        self._prunable: set[str] = set()
        for name, layer, parameter in _walk(network):
            if self._names.setdefault(id(parameter), name) == name:  # a tied one counts once
                self.parameters[name], self.layers[name] = parameter, layer
            if _is_prunable(layer, name.rpartition(".")[2]):
                self._prunable.add(self._names[id(parameter)])
        self._network = network
        self._torch = self._spellings(outer or network) | self._spellings(network)
        self.tf_names: Spellings = {}
        for name_map in tf_names:
            self.tf_names |= self._read_tf_names(name_map)

    def locate(self, names: Collection[str]) -> dict[str, str]:
        """Our names for `names`, which may be those of any one module inside the network."""
        plain = {name: uncompiled_name(name) for name in names}
        best: dict[str, str] = {}
        for spellings in self._spellings_by_depth():
            found = {name: spellings[plain[name]][0] for name in names if plain[name] in spellings}
            best = max(best, found, key=len)
            if len(best) == len(plain):
                break
        return best

    def resolve(self, recipe: Recipe) -> Recipe:
        """`recipe`, with every pattern replaced by the exact names of its parameters."""
        patterns = [p for m in recipe.of_type(Selection) for p in m.params]
        inner = [self._spellings(child) for child in unwrap(self._network).children()]
        tf_names = self.tf_names | {f"{name}:0": ours for name, ours in self.tf_names.items()}
        tiers = [tf_names, self._torch] if recipe.side == "tensorflow" else [self._torch, tf_names]
        matches = match_patterns(patterns, {name for tier in tiers + inner for name in tier})

        def find(modifier: Selection, pattern: Pattern) -> list[str]:
            if pattern.text in (ALL, ALL_PRUNABLE):
                return self._select_all(modifier, pattern)
            plain = _WRAPPER_PREFIX.sub("", uncompiled_name(pattern.text))
            written = matches.get(pattern.text, [pattern.text])
            return _find(pattern, written, tiers, inner) or _find(pattern, [plain], tiers, inner)

        order = {name: index for index, name in enumerate(self.parameters)}
        modifiers, unmatched = [], []
        for modifier in recipe.modifiers:
            if not isinstance(modifier, Selection):
                modifiers.append(modifier)
                continue
            found = [(pattern, find(modifier, pattern)) for pattern in modifier.params]
            if not isinstance(modifier, Trainable) or modifier.params_strict:
                unmatched += [pattern for pattern, names in found if not names]
            exact = {name: Pattern(name, p.where) for p, names in found for name in names}
            if params := tuple(exact[name] for name in sorted(exact, key=order.__getitem__)):
                modifiers.append(replace(modifier, params=params))
        if unmatched:
            lines = first_lines(unmatched, 10, "... and {} more.", self._describe_unmatched)
            raise ConfigError("\n".join(lines))
        return replace(recipe, modifiers=tuple(modifiers))

    def prunable(self, *, transposed: bool = True) -> list[str]:
        """The weights of dense, convolution, recurrent and attention layers."""
        return [
            name
            for name, layer in self.layers.items()
            if name in self._prunable and (transposed or not getattr(layer, "transposed", False))
        ]

    def computed_weights(self) -> list[str]:
        """The dense and convolution layers whose weight is computed, as by a spectral norm."""
        return [
            uncompiled_name(name)
            for name, layer in self._network.named_modules()
            if _is_prunable(layer, "weight")
            and "weight" not in dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        ]

    def _select_all(self, modifier: Selection, pattern: Pattern) -> list[str]:
        if pattern.text == ALL and isinstance(modifier, Trainable):
            return list(self.parameters)
        is_tensorflow = isinstance(modifier, MagnitudePruning) and modifier.layout == "tensorflow"
        return self.prunable(transposed=not is_tensorflow)

    def _spellings(self, module: nn.Module) -> Spellings:
        names = self._names
        return {name: [names[id(p)]] for name, _, p in _walk(module) if id(p) in names}

    def _spellings_by_depth(self) -> Iterator[Spellings]:
        yield self._torch
        modules = list(self._network.children())
        for module in modules:
            yield self._spellings(module)
            modules.extend(module.children())

    def _read_tf_names(self, tf_names: NameMap) -> Spellings:
        lists = {tf: [to] if isinstance(to, str) else list(to) for tf, to in tf_names.items()}
        ours = self.locate([name for names in lists.values() for name in names])
        return {
            tf.removesuffix(":0"): found
            for tf, names in lists.items()
            if (found := [ours[name] for name in names if name in ours])
        }

    def _describe_unmatched(self, pattern: Pattern) -> str:
        problem = f"{pattern.where}: {pattern.text!r} matches no parameter."
        if not self.tf_names and re.search(r"/|kernel", pattern.text):
            return (
                f"{problem} It looks like a TensorFlow name, and there is no TensorFlow checkpoint "
                "to translate it. Start from the run (model_dir or start_from=), convert the "
                "recipe with `torchport recipe convert --model ... --checkpoint ...`, or pass "
                "name_map={'net/fc/kernel': 'fc.weight'}."
            )
        known = [*self.parameters, *self.tf_names]
        examples = ", ".join(known[:4]) or "none"
        return problem + (suggest(pattern.text, known) or f" Its names begin: {examples}.")


def _find(
    pattern: Pattern, names: list[str], tiers: list[Spellings], inner: list[Spellings]
) -> list[str]:
    """The parameters that `names` mean in the first tier that knows any, or else in one child."""
    for tier in tiers:
        if found := _look_up(names, tier):
            return found
    # A LightningModule often holds the network that the recipe was written for.
    inside = [found for tier in inner if (found := _look_up(names, tier))]
    if len(inside) > 1:
        raise ConfigError(
            f"{pattern.where}: {pattern.text!r} could mean {inside[0][0]!r} or {inside[1][0]!r}. "
            "Write the name in full."
        )
    return inside[0] if inside else []


def _look_up(names: Sequence[str], spellings: Spellings) -> list[str]:
    return sorted(ours for name in names for ours in spellings.get(name, ()))


def _is_prunable(layer: nn.Module, attribute: str) -> bool:
    if isinstance(layer, nn.Linear | ConvBase):
        return attribute == "weight"
    return _MATMUL_WEIGHT.match(attribute) is not None


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    module = unwrap(module)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + name, module, parameter
    for name, child in all_children(module).items():
        yield from _walk(child, f"{prefix}{name}.")

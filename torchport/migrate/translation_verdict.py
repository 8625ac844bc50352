"""What to tell the user of a module that ran beside its graph's translation."""

from collections.abc import Mapping, Sequence

import torch

from torchport.migrate.verification.difference import Array, arrangements, difference, widened
from torchport.migrate.verification.pairing import TensorPair
from torchport_compat.errors import ConfigError

TOLERANCE = 1e-3  # well above rounding, which must never give a warning


def agrees(pair: TensorPair) -> bool:
    """Whether the module computed this tensor of the translation's, at any point."""
    return pair.difference.error <= TOLERANCE


def verdict(
    pairs: Sequence[TensorPair],
    results: Sequence[Array] | None,
    has_only_layers: bool,
    paths: Mapping[str, str],
) -> tuple[str, bool]:
    """A sentence, and whether it is a warning.

    Args:
        pairs: The translation's layers and outputs, beside the module's tensors.
        results: What the module returned, or None if only a part of the graph was compared.
        has_only_layers: Whether the translation's layers hold all its variables.
        paths: The module's path for each of TensorFlow's layers.
    """
    layers = [pair for pair in pairs if pair.recorded.kind == "layer"]
    outputs = [pair for pair in pairs if pair.recorded.kind == "output"]
    wrong = [pair for pair in outputs if not agrees(pair)]
    if results is not None and not wrong:
        return "The module computes the outputs of the graph's translation.", False
    if not pairs:
        raise ConfigError("Everything that the translation computes depends on random numbers.")
    # A layer need not agree if what follows it does: its values may lie in another order.
    start = max((at + 1 for at, pair in enumerate(layers) if agrees(pair)), default=0)
    differing = [pair for pair in (*layers[start:], *layers) if not agrees(pair)]
    if results is None and ((outputs and not wrong) or (layers and not differing)):
        last = (layers or outputs)[-1].recorded.name
        return (
            f"The module agrees with the translation as far as {last}, where the check ends.",
            False,
        )
    if not differing and layers and has_only_layers:
        rest = [x for x in results or () if not any(_is_form_of(x, pair) for pair in outputs)]
        differing = [
            pair
            for pair in wrong
            if pair.recorded.value.dtype.kind == "f" and any(_views(x, pair) for x in rest)
        ]
        if not differing:
            return (
                "The module's layers agree with the graph's translation, which goes on to "
                f"compute {wrong[0].recorded.name} and the module does not."
            ), False
    first = (differing or wrong)[0]
    where = f" ({path} in the module)" if (path := paths.get(first.recorded.name)) else ""
    return (
        f"The module differs from the graph's translation, first at {first.recorded.name}{where}. "
        "Check that layer's settings and what leads to it; torchport.verify shows more. "
        "compare=False turns this check off."
    ), True


def _views(result: Array, output: TensorPair) -> list[Array]:
    return arrangements(result, output.recorded.value.shape, loose=True)


def _is_form_of(result: Array, output: TensorPair) -> bool:
    """Whether the module returns this output, or the logits of these probabilities."""
    views = [torch.tensor(widened(view)) for view in _views(result, output)]
    forms = (y for x in views for y in (x, x.sigmoid(), x.softmax(-1), x.log_softmax(-1)))
    return any(difference(output.recorded.value, x.numpy()).error <= TOLERANCE for x in forms)

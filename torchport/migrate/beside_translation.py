"""Running a module beside its graph's translation, before the load changes it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport.migrate.verification.activations import capture, to_array
from torchport.migrate.verification.difference import Array
from torchport.migrate.verification.pairing import TensorPair, pair_layers
from torchport.migrate.verification.reference import Reference, scope_of
from torchport.migrate.verification.running import ForwardPass
from torchport_compat.errors import ConfigError
from torchport_compat.graph import Graph, TensorSpec
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.trace import module_tensors, runnable
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.binding import as_tensors, bind_inputs
from torchport_compat.torch_utils.state import dry_run, on_cpu

_TOLERANCE = 1e-3  # well above rounding, which must never give a warning
_MOST_TRIALS = 8  # of the ways to give the example inputs to the graph
_MOST_INPUTS = 6


def compare_with_translation(
    graph: Graph,
    module: nn.Module,
    matches: Sequence[Match],
    values: Mapping[str, Tensor],
    example_inputs: Any,
) -> tuple[str, bool]:
    """A sentence on how the module compares once it has `values`, and whether it differs.

    Raises:
        Exception: Whatever keeps either side from running.
    """
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in module.parameters()):
        raise ConfigError("The module is in half precision.")
    reference, network = Reference(graph), runnable(module)
    inputs = bind_inputs(network, _telling(as_tensors(example_inputs, module, "cpu")))
    examples = [to_array(tensor) for tensor in trees.tensors(inputs.arguments)]
    recordings, failure = [], ConfigError(f"The graph takes other inputs: {[*reference.inputs]}.")
    for fed in islice(_ways_to_feed(examples, list(reference.inputs.values())), _MOST_TRIALS):
        try:
            recordings.append([x for x in reference.record(fed) if x.kind != "input"])
        except (RuntimeError, IndexError, ValueError) as error:
            failure = ConfigError(f"The translation fails on example_inputs: {error}")
    if not recordings:
        raise failure
    sizes = {tensor.value.size for recording in recordings for tensor in recording}
    with on_cpu(module), dry_run(module, weights=False):
        tensors = module_tensors(module)
        for name, value in values.items():
            tensors[name].copy_(value)
        with capture(network, sizes) as activations:
            network(*inputs.args, **inputs.kwargs)
    run = ForwardPass(False, (), {}, activations)
    trials = [pair_layers(recording, run, {}, _TOLERANCE) for recording in recordings]
    paths = {scope_of(m.variable): m.parameter.rpartition(".")[0] for m in reversed(matches)}
    return _verdict(max(trials, key=lambda pairs: sum(map(_agrees, pairs))), reference, paths)


def _telling(inputs: Any) -> Any:
    """Random numbers in place of zeros or ones, on which most slips have no effect."""
    random = torch.Generator().manual_seed(0)

    def vary(x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        if is_float and x.numel() > 1 and x.min() == x.max():
            return x + 2 * torch.rand(x.shape, generator=random, dtype=x.dtype) - 1
        return x

    return trees.map_arrays(vary, inputs)


def _ways_to_feed(examples: Sequence[Array], specs: Sequence[TensorSpec]) -> Iterator[list[Array]]:
    """The examples in each order and layout that the graph's inputs could take."""
    for order in permutations(examples, len(specs)) if len(examples) <= _MOST_INPUTS else ():
        yield from map(list, product(*map(_layouts, order, specs)))


def _layouts(example: Array, spec: TensorSpec) -> list[Array]:
    if (example.dtype.kind == "f") != str(spec.dtype).startswith("float"):
        return []
    views = [np.moveaxis(example, 1, -1), example] if example.ndim > 2 else [example]
    return [np.asarray(view, spec.dtype, order="C") for view in views if _fits(view, spec)]


def _fits(example: Array, spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape[1:], example.shape[1:], strict=False)
    return len(spec.shape) == example.ndim and all(size in (None, ours) for size, ours in sizes)


def _agrees(pair: TensorPair) -> bool:
    return pair.difference.error <= _TOLERANCE


def _verdict(
    pairs: list[TensorPair], reference: Reference, paths: Mapping[str, str]
) -> tuple[str, bool]:
    layers = [pair for pair in pairs if pair.recorded.kind == "layer"]
    outputs = [pair for pair in pairs if pair.recorded.kind == "output" and not _agrees(pair)]
    if not outputs:
        return "The module computes the outputs of the graph's translation.", False
    if not all(np.isfinite(pair.recorded.value).all() for pair in pairs):
        raise ConfigError("The translation computes NaN or infinity from example_inputs.")
    # A layer need not agree if what follows it does: its values may lie in another order.
    start = max((at + 1 for at, pair in enumerate(layers) if _agrees(pair)), default=0)
    differing = [pair for pair in (*layers[start:], *layers) if not _agrees(pair)]
    if not differing and layers and reference.has_only_layers:
        return (
            "The module's layers agree with the graph's translation, which goes on to compute "
            f"{outputs[0].recorded.name} as the module does not."
        ), False
    first = (differing or outputs)[0]
    where = f" ({path} in the module)" if (path := paths.get(first.recorded.name)) else ""
    return (
        f"The module differs from the graph's translation, first at {first.recorded.name}{where}. "
        "Check that layer's settings and what leads to it; torchport.verify shows more. "
        "compare=False turns this check off."
    ), True

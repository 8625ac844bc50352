"""What a plan had to assume for want of evidence, in words for the user."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import pairwise

from torchport_compat.mapping.flatten import beside_flattens
from torchport_compat.mapping.flow import Flow
from torchport_compat.mapping.layers import CellSpec, Layer
from torchport_compat.mapping.match_tensors import TensorMatcher
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.ordering import compare_as_made
from torchport_compat.mapping.pairing import Basis, Pairing, shape_keys
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.printing import listed


def layout_warnings(
    plan: MappingPlan,
    targets: Sequence[Layer],
    trace: Trace | None,
    matcher: TensorMatcher,
    stated: Set[str],
) -> Iterator[str]:
    """What only a run of the module can show, and did not.

    `stated` are the parameters whose transform the user gave.
    """
    inferred = {match.parameter for match in plan.matches} - stated
    beside = [layer for layer in beside_flattens(targets) if layer.ports[0].name in inferred]
    readers = {target for source, target in plan.pairs if source.unknown_flatten}
    if moved := [layer.name for layer in beside if layer in readers]:
        yield (
            f"Before the flatten that feeds {listed(moved)}, TensorFlow has a step that may move "
            "the channels, so their position is a guess. Compare the outputs with "
            "torchport.verify, and give the parameter a rule with a transform if they differ."
        )
    if trace is not None:
        idle = [layer.ports[0].name for layer in beside if layer.position is None]
        if unchecked := sorted(trace.unchecked & inferred) + idle:
            yield (
                f"The order of the flatten or reshape next to {listed(unchecked)} could not be "
                "checked, so values stay as stored, which is right only if it is TensorFlow's. "
                "torchport.nn.Flatten puts the channels last. Compare the outputs with "
                "torchport.verify, and give the parameter a rule with a transform if they differ."
            )
        yield from dict.fromkeys(trace.shuffles.values())
        if unknown := sorted(matcher.unknown_layout & inferred):
            yield (
                f"It could not be checked whether {listed(unknown)} should be transposed, so "
                "values stay as stored. Give a rule with the transform none or transpose."
            )
        return
    guesses = []
    if beside:
        is_declared = any("channels_first" in step for m in plan.matches for step in m.steps)
        guesses.append(
            f"whether the flatten next to {listed([layer.name for layer in beside])} is "
            "channels-first or channels-last "
            f"({'it is taken from the nn.Sequential' if is_declared else 'rows stay as stored'})"
        )
    if any(match.evidence is Basis.ORDER for match in plan.matches):
        guesses.append("whether layers run in the order they were declared")
    if unknown := sorted(matcher.unknown_layout & inferred):
        guesses.append(f"whether {listed(unknown)} should be transposed")
    if guesses:
        yield (
            f"Without example_inputs it could not be checked {', or '.join(guesses)}. "
            "Pass example_inputs (--input-shape)."
        )


def order_warnings(pairing: Pairing, flow: Flow) -> Iterator[str]:
    """Where the order of layers of one shape settles nothing, or speaks against their names."""
    if branches := list(dict.fromkeys(layer.label for layer in pairing.branches)):
        yield (
            f"{listed(branches)} have the same shape, lie on different branches and were matched "
            "by order alone. They are swapped unless forward runs them in the order TensorFlow "
            "made them. Check the report, and remove the doubt by using TensorFlow's names or "
            "adding a rule."
        )
    if guessed := list(dict.fromkeys(layer.label for layer in pairing.guessed)):
        yield (
            f"{listed(guessed)} have the same shape, and the file does not say in which order "
            "they run, so they were matched in the order they were made. Check the report, and "
            "remove the doubt by using TensorFlow's names or adding a rule."
        )
    alike = defaultdict(list)
    for target in pairing.in_run_order(pairing.bases):
        if target.position is not None and pairing.bases[target] is not Basis.RULE:
            alike[shape_keys(target)[0]].append(target)
    for layers in alike.values():
        named = [layer.name for layer in layers if pairing.bases[layer] is Basis.NAME]
        backwards = [
            pair
            for pair in (pairwise(layers) if 0 < len(named) < len(layers) else ())
            if compare_as_made(*(pairing.partners[layer] for layer in pair)) > 0
            and any(pairing.bases[layer] is not Basis.NAME for layer in pair)
        ]
        if backwards and not flow.side_by_side(layers):
            early, late = (pairing.partners[layer].label for layer in backwards[0])
            yield (
                f"{listed(named)} were matched by name, which leaves TensorFlow's {early} to run "
                f"before its {late}. If the names mislead, rename the layers or give rules."
            )


def matching_warnings(
    plan: MappingPlan, targets: Sequence[Layer], matcher: TensorMatcher
) -> Iterator[str]:
    """Where the evidence conflicts, or TensorFlow's files leave something out."""
    if swapped := _declared_otherwise(plan, targets):
        yield (
            f"{listed(swapped)} were matched by order alone, but run in a different order than "
            "they are declared in, and TensorFlow numbers loose variables as they are declared. "
            "Check the report, and add a rule to the name map."
        )
    if crossed := _crossed(plan):
        yield (
            f"{listed(crossed)} were matched by name, but TensorFlow's graph runs them in the "
            "other order. If the names mislead, give rules."
        )
    if theano := [source.label for source, _ in plan.pairs if "theano" in source.traits]:
        yield (
            f"The kernels of {listed(theano)} are in Theano's layout. If Theano also trained them, "
            "they must be flipped: give each a rule with the transform [{flip: [2, 3]}]."
        )
    if unsure := [s.label for s, _ in plan.pairs if s.cell == CellSpec(3, reset_after=None)]:
        yield (
            f"The GRU {listed(unsure)} has no bias, so nothing says whether it applied its reset "
            "gate before or after the recurrent product. Compare the outputs with torchport.verify."
        )
    if cells := sorted(matcher.assumed_forget_bias):
        yield (
            "TensorFlow 1 never stores an LSTM's forget bias, and no graph gives that of "
            f"{listed(cells)}. Its default of 1 is assumed. Pass forget_bias= to set it."
        )


def _crossed(plan: MappingPlan) -> list[str]:
    """Layers that feed each other one way in the module, and the other way in the graph."""
    named = {match.parameter for match in plan.matches if match.evidence is Basis.NAME}
    sources = {target: source for source, target in plan.pairs if target.ports[0].name in named}
    return [
        f"{parent.name} and {target.name}"
        for target, source in sources.items()
        for parent in target.parents or ()
        if parent in sources and source in (sources[parent].parents or ())
    ]


def _declared_otherwise(plan: MappingPlan, targets: Sequence[Layer]) -> list[str]:
    """Layers paired by run order with variables that were not made by running a layer."""
    guessed = {match.parameter for match in plan.matches if match.evidence is Basis.ORDER}
    declared = {layer: place for place, layer in enumerate(targets)}
    alike = defaultdict(list)
    for source, target in plan.pairs:
        is_loose = source.position is None and source.name == source.ports[0].name
        if is_loose and target.ports[0].name in guessed and target in declared:
            alike[target.ports[0].shape].append(target)
    return [
        layer.name
        for layers in alike.values()
        if layers != sorted(layers, key=declared.__getitem__)
        for layer in layers
    ]

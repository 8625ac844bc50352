"""What a first translation shows about training, and what a second one must do otherwise."""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from torchport.translation.pipeline import Translation
from torchport.translation.training.groups import Homes, misfits
from torchport.translation.training.objectives import Objective
from torchport.translation.training.plan import Training
from torchport_compat.graph import Graph
from torchport_compat.printing import listed


def parameters_of(translation: Translation) -> Homes:
    """The names of each variable's parameters or buffers."""
    homes = translation.homes.items()
    return {name: list(dict.fromkeys(match.parameter for match in own)) for name, own in homes}


def revised(training: Training, translation: Translation, *, prunes_on: bool) -> Training:
    """`training` itself, unless the network that was found cannot carry it as it is.

    Translate again with what comes back, until that is the same.
    """
    first, homes, masks = training, translation.homes, translation.masks
    changes = {
        name: change
        for name, change in training.possible_changes.items()
        if name in homes and name not in translation.updated and name not in masks.values()
    }
    if changes.keys() - training.changes.keys():
        training = replace(training, changes={**training.changes, **changes})
    apart = {update.variable for update in misfits(training.updates, parameters_of(translation))}
    if apart - training.apart:
        return replace(training, apart=training.apart | apart)
    if not _penalties_fit(training, translation):
        training = replace(
            training,
            updates=tuple(
                replace(update, objective=Objective.unsplit(update.objective.whole))
                for update in training.updates
            ),
            reported=training.reported and Objective.unsplit(training.reported.whole),
        )
    if not prunes_on and reads_pruned_values(training, translation):
        training = replace(training, keeps_masks=True)
    return _without_unread(training, homes) if training is first else training


def _without_unread(training: Training, held: Container[str]) -> Training:
    """Leave out the variables of a branch that is never taken. Their gradients are zero."""
    unread = [u.variable for u in training.updates if u.variable not in held and not u.stages]
    if not unread or len(unread) == len(training.updates):
        return training
    note = f"The training op also trains {listed(unread, 2)}, which the loss never reads."
    updates = tuple(update for update in training.updates if update.variable not in unread)
    return replace(training, updates=updates, notes=(*training.notes, note))


def reads_pruned_values(training: Training, translation: Translation) -> bool:
    """Whether the loss, by way of a penalty, reads weights that a mask hides and has not zeroed."""
    graph = translation.graph
    parts = (part for objective in training.objectives for part in objective.whole)
    forward = graph.needed([part.tensor.node for part in parts], controls=False)
    return any(
        (graph.value(weight)[graph.value(mask) == 0] != 0).any()
        for weight, mask in translation.masks.items()
        if _readers(graph, weight) & forward - _readers(graph, mask)
    )


def _readers(graph: Graph, variable: str) -> set[str]:
    found = set()
    for node in graph.consumers[variable]:
        is_copy = node.op in ("Identity", "ReadVariableOp")
        found |= {user.name for user in graph.consumers[node.name]} if is_copy else {node.name}
    return found


def _penalties_fit(training: Training, translation: Translation) -> bool:
    """Whether each penalty covers whole parameters."""
    homes = translation.homes
    shares = Counter(match.parameter for matches in homes.values() for match in matches)
    for objective in filter(None, (*training.objectives, training.reported)):
        for penalty in objective.penalties:
            if not homes.keys() >= set(penalty.variables):
                return False
            own = Counter(match.parameter for v in penalty.variables for match in homes[v])
            if any(shares[parameter] != count for parameter, count in own.items()):
                return False
    return True

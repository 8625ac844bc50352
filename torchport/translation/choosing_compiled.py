"""Whether a Keras model's translation gets a `training.py`, and what that asks of the network."""

from dataclasses import replace

from torchport.translation import edges
from torchport.translation.choosing import Choice
from torchport.translation.ir import MALFORMED, Request
from torchport.translation.keras_training.entries import NotCarriedError
from torchport.translation.keras_training.plan import OUTPUTS, KerasTraining, plan_training
from torchport.translation.normalize.modes import mode_placeholders
from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.graph import Graph


def choose_compiled(graph: Graph, choice: Choice, *, allow_missing: bool, must_train: bool) -> None:
    """Give `choice` the training of a compiled Keras model, or else a note on why it has none.

    Raises:
        ConfigError: If training is needed, and cannot be had.
    """
    info = graph.keras
    assert info is not None
    why = "The file holds no optimizer, so there is no training.py."
    if info.compiled and graph.checkpoint is not None and graph.checkpoint.keras_optimizer():
        try:
            plan = _planned(graph, allow_missing)
        except ConfigError as error:
            if must_train:
                raise
            choice.leave_training(error)
            return
        given = {*choice.inputs, *choice.fixed}
        is_whole = set(choice.outputs) == {output.tensor for output in info.outputs}
        is_whole &= all(graph.nodes[ref.node].op == "Placeholder" for ref in choice.inputs)
        absent = {ref.node for ref in edges.sources(graph, plan.results, given)}
        if is_whole and absent <= set(mode_placeholders(graph)):
            choice.compiled = plan
            return
        why = "Only the whole model gets a training.py. To get one, name no inputs or outputs."
    if must_train:
        raise ConfigError(f"A recipe needs training. {why}")
    choice.notes.append(why)


def _planned(graph: Graph, allow_missing: bool) -> KerasTraining:
    try:
        return plan_training(graph, allow_missing=allow_missing)
    except TorchportError:
        raise
    except MALFORMED as error:
        raise NotCarriedError(
            f"its settings are not as Keras writes them ({error!r:.200})"
        ) from error


def with_training(request: Request, plan: KerasTraining) -> Request:
    """A request that also gives what the loss reads, where `forward` does not."""
    extras = {} if set(plan.results) <= set(request.outputs) else {OUTPUTS: plan.results}
    return replace(request, extras=extras)

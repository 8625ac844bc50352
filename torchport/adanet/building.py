"""Turning a generator's proposals into modules, for a new iteration or for a saved one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchport.adanet.architecture import Architecture
from torchport.adanet.ensemble import Candidate, Ensemble, Ensembler, Member
from torchport.adanet.history import SearchHistory
from torchport.adanet.modules.member import scoped_name
from torchport.adanet.search import Search
from torchport.adanet.subnetwork import Builder
from torchport_compat.checks import check_instance, check_unique
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.torch_utils.rng import derive_seed, preserve_rng, seed_host


class NewSubnetwork(NamedTuple):
    """A new subnetwork and the builder that says how it trains."""

    member: Member
    builder: Builder


class CandidateEnsemble(NamedTuple):
    """A candidate ensemble, and what makes the optimizer of its mixture."""

    ensemble: Ensemble
    make_optimizer: Callable[[list[nn.Parameter]], Optimizer | None] | None


def build_iteration(
    search: Search, history: SearchHistory
) -> tuple[list[NewSubnetwork], list[CandidateEnsemble]]:
    """Build the next iteration. The previous ensemble, if any, is the first candidate."""
    builders = _generate(search, history)
    members = {builder.name: _build_member(search, history, builder) for builder in builders}
    _check_apart(list(members.values()), history)
    candidates = _candidates(search, history, builders)
    ensembles = [] if history.previous is None else [CandidateEnsemble(history.previous, None)]
    for ensembler in search.ensemblers:
        for name, new, kept in candidates:
            chosen = [*kept, *(members[builder.name] for builder in new)]
            ensemble = _build_ensemble(search, history, name, ensembler, chosen)
            make_optimizer = ensembler.optimizer or new[0].build_mixture_weights_optimizer
            ensembles.append(CandidateEnsemble(ensemble, make_optimizer))
    check_unique("candidate ensembles", [each.ensemble.name for each in ensembles])
    return [NewSubnetwork(members[builder.name], builder) for builder in builders], ensembles


def rebuild_winner(search: Search, history: SearchHistory, architecture: Architecture) -> Ensemble:
    """Build the next iteration's known winner alone. Its new parts have initial weights."""
    number = history.next_number
    members = {(each.iteration_number, each.name): each for each in history.previous_members}
    if history.previous is not None and architecture.subnetworks == tuple(members):
        return history.previous
    builders = {builder.name: builder for builder in _generate(search, history)}
    for made_in, name in architecture.subnetworks:
        if made_in == number and name in builders:
            members[made_in, name] = _build_member(search, history, builders[name])
        elif (made_in, name) not in members:
            raise CheckpointError(
                f"The winner of iteration {number} has the subnetwork {name!r} from iteration "
                f"{made_in}, but the generator offers {list(builders)}. Use the generator and the "
                "settings that the search was run with."
            )
    ensemblers = {ensembler.name: ensembler for ensembler in search.ensemblers}
    if architecture.ensembler_name not in ensemblers:
        raise CheckpointError(
            f"The winner of iteration {number} uses the ensembler {architecture.ensembler_name!r}, "
            f"but the ensemblers are {list(ensemblers)}. Add the one that the search was run with."
        )
    return _build_ensemble(
        search,
        history,
        architecture.ensemble_candidate_name,
        ensemblers[architecture.ensembler_name],
        [members[key] for key in architecture.subnetworks],
    )


@contextmanager
def _seeded(*parts: int | str) -> Iterator[None]:
    """Building must neither depend on the random state of training nor disturb it."""
    with preserve_rng(torch.device("cpu")):
        seed_host(derive_seed(*parts))
        yield


def _generate(search: Search, history: SearchHistory) -> list[Builder]:
    number = history.next_number
    in_previous = {(each.iteration_number, each.name) for each in history.previous_members}
    previous_reports = [r for r in history.reports if (r.iteration_number, r.name) in in_previous]
    with _seeded(history.seed, number):
        builders = list(
            search.subnetwork_generator.generate_candidates(
                history.previous, number, previous_reports, history.reports
            )
        )
    if not builders:
        raise ConfigError(f"The generator offered nothing in iteration {number}. Return a Builder.")
    for builder in builders:
        check_instance("Each candidate of the generator", builder, Builder)
        check_instance("A builder's name", builder.name, str)
    check_unique("subnetworks", [scoped_name(number, builder.name) for builder in builders])
    return builders


def _candidates(search: Search, history: SearchHistory, builders: list[Builder]) -> list[Candidate]:
    names, previous = {builder.name for builder in builders}, history.previous_members
    with _seeded(history.seed, history.next_number, "strategies"):
        candidates = [
            candidate
            for strategy in search.ensemble_strategies
            for candidate in strategy.generate_ensemble_candidates(builders, previous)
        ]
    if not candidates:
        raise ConfigError("The ensemble strategies offered nothing. Return a Candidate.")
    for name, new, kept in candidates:
        if not new or not {each.name for each in new} <= names or not set(kept) <= set(previous):
            raise ConfigError(
                f"The candidate {name!r} must hold at least one of the builders that its strategy "
                "was given, and besides them only members of the previous ensemble."
            )
    return candidates


def _build_member(search: Search, history: SearchHistory, builder: Builder) -> Member:
    features, number = deepcopy(history.features), history.next_number
    with _seeded(history.seed, number, "subnetwork", builder.name):
        module = builder.build_subnetwork(features, search.head.logits_dimension, history.previous)
        check_instance(f"What the builder {builder.name!r} builds", module, nn.Module)
        member = Member(builder.name, number, module, history.previous_members).probe(features)
    search.head.predictions(member.example.logits)  # checks their shape
    return member


def _build_ensemble(
    search: Search,
    history: SearchHistory,
    name: str,
    ensembler: Ensembler,
    members: Sequence[Member],
) -> Ensemble:
    with _seeded(history.seed, history.next_number, "ensemble", name, ensembler.name):
        mixture = ensembler.build_mixture(members, history.previous)
    return Ensemble(name, ensembler.name, members, mixture, search.head)


def _check_apart(members: Sequence[Member], history: SearchHistory) -> None:
    """One backward pass serves all candidates, which is right only if they share no weights."""
    taken = {weight for old in history.ensembles for weight in old.parameters()}
    for member in members:
        own = {weight for weight in member.parameters() if weight.requires_grad}
        if own & taken:
            raise ConfigError(
                f"The subnetwork {member.name!r} shares weights with another. Make new layers or "
                "copies in build_subnetwork, or let forward take previous_subnetworks."
            )
        taken |= own

"""Concluding an iteration: comparing its candidates and measuring its reports."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torchport.adanet.ensemble import Ensemble
from torchport.adanet.history import IterationResult
from torchport.adanet.iteration import Iteration
from torchport.adanet.reports import MaterializedReport, Report, plain_values
from torchport.adanet.scoring import within
from torchport.adanet.selection import Evaluator
from torchport_compat.checks import choice
from torchport_compat.errors import printable
from torchport_compat.printing import table

Measure = Callable[[Any, int | None], Mapping[str, Any]]  # (input_fn, steps) -> all results


class Ranking(NamedTuple):
    metric_name: str
    scores: dict[str, float]
    winner: Ensemble


def rank(iteration: Iteration, measure: Measure) -> Ranking:
    """Compare the candidates, by the evaluator if there is one."""
    scores, evaluator = iteration.standing(), iteration.search.evaluator
    if evaluator is None:
        return Ranking("Moving average of adanet_loss", scores, iteration.choose(scores))
    results, name = measure(evaluator.input_fn, evaluator.steps), evaluator.metric_name
    for ensemble in iteration.candidates:
        metrics = within(ensemble, results)
        choice("The evaluator's metric_name", name, metrics)
        # A metric such as accuracy is finite even where the logits are not.
        is_sound = math.isfinite(scores[ensemble.name]) and math.isfinite(metrics["loss"])
        scores[ensemble.name] = metrics[name] if is_sound else math.nan
    winner = iteration.choose(scores, maximize=evaluator.objective == Evaluator.Objective.MAXIMIZE)
    return Ranking(f"The evaluator's {name}", scores, winner)


def ranking_table(iteration: Iteration, ranking: Ranking) -> str:
    """Each candidate's score, and the winner's members."""
    rows = []
    for ensemble in iteration.candidates:
        score = ranking.scores[ensemble.name]
        notes = {
            "previous": ensemble is iteration.history.previous,
            "dropped": not math.isfinite(score),
            "winner": ensemble is ranking.winner,
        }
        note = ", ".join(word for word, applies in notes.items() if applies)
        rows.append([f"  {ensemble.name}", f"{score:10.6f}", note])
    title = f"Iteration {iteration.number} ended at step {iteration.global_step}."
    members = " + ".join(printable(member.name) for member in ranking.winner.subnetworks)
    return f"{title} {ranking.metric_name}:\n{table(rows)}\n  Ensemble: {members}"


def make_result(iteration: Iteration, winner: Ensemble, measure: Measure) -> IterationResult:
    architecture = iteration.architecture(winner)
    materializer = iteration.search.report_materializer
    if materializer is None:
        return IterationResult(architecture)
    results = measure(materializer.input_fn, materializer.steps)
    return IterationResult(architecture, tuple(_reports(iteration, winner, results)))


def _reports(
    iteration: Iteration, winner: Ensemble, results: Mapping[str, Any]
) -> Iterator[MaterializedReport]:
    number, previous = iteration.number, iteration.history.previous
    if previous is not None:
        yield MaterializedReport(number, "previous_ensemble", {}, {}, within(previous, results))
    for member, builder in iteration.learners:
        report, metrics = builder.build_subnetwork_report() or Report(), within(member, results)
        for ensemble in iteration.candidates:
            if [each for each in ensemble.subnetworks if each.iteration_number == number] == [
                member
            ]:
                metrics["adanet_loss"] = within(ensemble, results)["adanet_loss"]
        yield MaterializedReport(
            number,
            member.name,
            plain_values(report.hparams),
            plain_values(report.attributes),
            plain_values(metrics),
            member in winner.subnetworks,
        )

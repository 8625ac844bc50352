"""One iteration of the search, as a LightningModule."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport.adanet import checkpoint_state
from torchport.adanet.architecture import Architecture
from torchport.adanet.building import CandidateEnsemble, NewSubnetwork, build_iteration
from torchport.adanet.checks import check_finite_data
from torchport.adanet.ensemble import Ensemble
from torchport.adanet.history import IterationResult, SearchHistory, placeholder
from torchport.adanet.modules.ensemble import model_inputs
from torchport.adanet.modules.member import detached, run_members, with_dependencies
from torchport.adanet.scoring import Scorer, scope_of
from torchport.adanet.search import Search
from torchport.adanet.selection import MovingAverages, best_of
from torchport.adanet.subnetwork import Subnetwork
from torchport.adanet.summaries import candidate_summaries
from torchport.data.batches import count_examples
from torchport.runtime import NanLossError, lightning_internals
from torchport.runtime.distributed.collectives import gather_objects
from torchport.runtime.front_end import FrontEnd
from torchport.runtime.logic import Scalars
from torchport.runtime.predictions import PredictionPath
from torchport.sparsity.state import STATE_KEY
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.checks import check_instance
from torchport_compat.errors import ConfigError, TorchportError, TorchportWarning
from torchport_compat.files import StrPath


class Iteration(FrontEnd):
    """Trains all of an iteration's subnetworks and candidate ensembles on the same batches.

    Each member runs once per batch, whatever the number of candidates that use it. A subnetwork
    learns from its own loss, and a mixture from the outputs that preceded that update.
    Evaluation and prediction use the best candidate so far.

    Args:
        search: The search's settings.
        history: What earlier iterations left. The first iteration builds on its first batch.
        seed: Fixes the first iteration's, and so all later, initial weights.

    Attributes:
        candidates: The ensembles that compete. The previous winner, if any, is the first.
        tracked: The last step's `adanet_loss` of each candidate, then the loss of each candidate
            and of each new subnetwork.
        verdict: The winner and the reports, once the iteration has been concluded.

    Example:
        >>> import lightning
        >>> from torchport import adanet
        >>> generator = adanet.simple_dnn.Generator(optimizer=torch.optim.Adam, layer_size=4)
        >>> iteration = Iteration(Search(adanet.MultiClassHead(2), generator, 2))
        >>> trainer = lightning.Trainer(barebones=True, accelerator="cpu")
        >>> trainer.fit(iteration, torchport.array_input_fn(torch.eye(2), [0, 1])())
        >>> iteration.following().number
        1
    """

    tolerates_nan = True
    _run_arguments = ("history",)  # a checkpoint has its own

    def __init__(
        self, search: Search, history: SearchHistory | None = None, *, seed: int | None = None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # each member has an optimizer of its own
        self.search = search
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        self.history = SearchHistory(self.seed, None)
        self.verdict: IterationResult | None = None
        self.learners: list[NewSubnetwork] = []
        self.candidates: list[Ensemble] = []
        self._ensembles: list[CandidateEnsemble] = []
        self.subnetworks, self.frozen, self.mixtures = (nn.ModuleDict() for _ in range(3))
        self._preferred: tuple[int, Ensemble] | None = None
        self._dropped: set[str] = set()
        self._batch_losses: list[tuple[Tensor, int]] = []
        self._imported_step: int | None = None
        self.tracked: Tensor | None = None
        if history is not None:
            self.assemble(history)

    # Structure.

    def build(self, batch: Any) -> None:
        if not self.candidates:
            trainer = lightning_internals.attached_trainer(self)
            seed = gather_objects(trainer, self.seed)[0] if trainer else self.seed
            (features,) = self.example_inputs(batch)
            self.assemble(SearchHistory(seed, placeholder(features)))

    def assemble(self, history: SearchHistory) -> None:
        """Become the iteration that follows `history`, with initial weights."""
        self.learners, self._ensembles = build_iteration(self.search, history)
        self.history, self.verdict, self._preferred = history, None, None
        self.tracked = None
        self.candidates = [each.ensemble for each in self._ensembles]
        new = [each.member for each in self.learners]
        self.subnetworks = nn.ModuleDict({member.key: member for member in new})
        self.frozen = nn.ModuleDict(
            with_dependencies(each for old in history.ensembles for each in old.subnetworks)
        )
        self.mixtures = nn.ModuleDict(
            {each.name: each.mixture for each in [*history.ensembles, *self.candidates]}
        )
        self.averages = MovingAverages(len(self.candidates), self.search.adanet_loss_decay)
        self.scorer = Scorer(self.search, self.candidates, self.learners)
        self.reset_optimizers()
        trained = self.named_optimizers
        for member in new:
            if scope_of(member) not in trained:
                member.freeze(history.features)
        for ensemble in self.candidates:
            if scope_of(ensemble) not in trained:
                ensemble.mixture.requires_grad_(False)
        running = with_dependencies([*history.previous_members, *new]).values()
        self._fixed = [member for member in running if member.frozen]
        self._learning = [member for member in running if not member.frozen]
        self.train()

    def adapt_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take on the architecture of a native checkpoint, so that its weights fit."""
        if not (self.candidates and checkpoint_state.has_history(checkpoint, self.history)):
            self.assemble(checkpoint_state.replay(self.search, checkpoint))
        self.verdict, self._preferred = checkpoint_state.present_verdict(checkpoint), None

    def import_tf_checkpoint(self, path: StrPath, batch: Any = None, **options: Any) -> Any:
        """Become the iteration that TensorFlow's AdaNet was in. `report_dir` is the one option."""
        from torchport.adanet.tf_import import TFSearch

        if batch is not None:
            self.build(batch)
        if not self.candidates:
            raise ConfigError(f"To rebuild the ensemble in {path}, give a batch of features.")
        with open_checkpoint(path) as checkpoint:
            saved = TFSearch(checkpoint, self.history.features)
            self.assemble(saved.replay(self.search, self.history.seed, **options))
            self.global_step, steps = saved.step, saved.step - self.history.last_step
            averages = saved.moving_averages(self.candidates)
            goes_on = 0 < steps < self.search.max_iteration_steps
            saved.load_iteration(
                [member for member, _ in self.learners],
                self.candidates[self.number > 0 :],
                self.named_optimizers if goes_on else {},
                steps,
            )
        correction = self.averages.correction(steps)
        self.averages.biased.copy_(torch.tensor(list(averages.values())) * correction)
        self.train()
        # Until it trains on, the run predicts what it did in TensorFlow, which ignored force_grow.
        if steps and (served := best_of(averages)):
            self.prefer(self.candidates[list(averages).index(served)])
        self._imported_step = self.global_step

    def following(self) -> "Iteration":
        """Freeze the best candidate, and return the next iteration. This one is then used up."""
        verdict = self.verdict or IterationResult(self.architecture(self.best))
        # A subclass's hooks carry on, unless its constructor takes other arguments.
        kind = type(self) if type(self).__init__ is Iteration.__init__ else Iteration
        following = kind(self.search, self.history.after(verdict, self.best), seed=self.seed)
        following.continue_from(self)
        following.label_key, following.example_input_array = (
            self.label_key,
            self.example_input_array,
        )
        following._arguments, following._unsaved_arguments = (
            self._arguments,
            self._unsaved_arguments,
        )
        # A recipe's masks are of subnetworks that will not change again.
        following.run_progress.callback_states.pop(STATE_KEY, None)
        return following

    def architecture(self, winner: Ensemble) -> Architecture:
        verdicts = self.history.verdicts
        earlier = verdicts[-1].architecture.replay_indices if verdicts else ()
        return Architecture(
            winner.candidate_name,
            winner.ensembler_name,
            tuple((member.iteration_number, member.name) for member in winner.subnetworks),
            self.global_step,
            (*earlier, self.candidates.index(winner)),
        )

    def create_optimizers(self) -> dict[str, Optimizer]:
        subnetworks = [(scope_of(m), m, b.build_subnetwork_optimizer) for m, b in self.learners]
        mixtures = [(scope_of(each), each.mixture, make) for each, make in self._ensembles]
        optimizers = {}
        for name, module, make in [*subnetworks, *mixtures]:
            parameters = [each for each in module.parameters() if each.requires_grad]
            if make and parameters and (optimizer := make(parameters)) is not None:
                check_instance(f"The optimizer of {name}", optimizer, Optimizer)
                optimizers[name] = optimizer
        return optimizers

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.train(mode and self.search.replicate_ensemble_in_training)
        for member, _ in self.learners:
            if member.frozen:
                member.eval()
        return self

    def get_network(self) -> nn.Module:
        return self.subnetworks

    @property
    def number(self) -> int:
        return self.history.next_number

    @property
    def steps_taken(self) -> int:
        return self.global_step - self.history.last_step

    @property
    def is_as_imported(self) -> bool:
        """Whether this is a TensorFlow run that has not been trained on."""
        return self._imported_step == self.global_step

    def last_step(self) -> int:
        if self.verdict is not None:
            return self.verdict.architecture.global_step
        return self.history.last_step + self.search.max_iteration_steps

    # Training.

    def schedule_step(self, step: int) -> int:
        return step - self.history.last_step

    def on_train_start(self) -> None:
        self._batch_losses.clear()  # an earlier call may have failed within a step

    def compute_losses(self, batch: Any) -> Mapping[str, Tensor]:
        head = self.search.head
        features, labels = self._unpack(batch)
        outputs = self._run_members(features)
        own = [outputs[member.key] for member, _ in self.learners]
        outputs |= {each.member.key: detached(outputs[each.member.key]) for each in self.learners}
        mixed = [(each.mixture, each.pick(outputs)) for each in self.candidates]
        logits = [mixture(parts) for mixture, parts in mixed] + [each.logits for each in own]
        losses = head.losses(logits, labels, features)
        scalars = losses.unbind()
        objectives = [
            mixture.penalized(loss, parts)
            for loss, (mixture, parts) in zip(scalars, mixed, strict=False)
        ]
        for (member, builder), output, loss in zip(
            self.learners, own, scalars[len(mixed) :], strict=True
        ):
            objectives.append(builder.build_subnetwork_loss(loss, member.module, output, labels))
        stacked = torch.stack(objectives)
        tracked = torch.cat([stacked.detach()[: len(mixed)], losses.detach()]).float()
        is_filler = self.fit_state.is_filler
        self._batch_losses.append((tracked, 0 if is_filler else count_examples(batch)))
        # The objectives share no weights, so one backward pass over their sum serves them all.
        return dict.fromkeys(self.named_optimizers, stacked.sum())

    def after_step(self) -> None:
        parts, self._batch_losses = self._batch_losses, []
        if len(parts) == self.trainer.world_size == 1:
            self.tracked = parts[0][0]
        else:
            sums = [torch.cat([each, each.new_ones(1)]) * count for each, count in parts]
            total = self.average(torch.stack(sums).sum(0))
            self.tracked = total[:-1] / total[-1]
        self.averages.update(self.tracked[: len(self.candidates)])
        if self.averages.biased.is_cpu:  # elsewhere, reading waits for the device
            self.moving_averages()

    def summaries(self) -> Scalars:
        averages = self.moving_averages()
        scalars = candidate_summaries(self.candidates, averages)
        scalars["iteration/adanet/iteration"] = self.number
        if self.tracked is not None:
            scopes = [*map(scope_of, self.candidates), *(scope_of(m) for m, _ in self.learners)]
            losses = dict(zip(scopes, self.tracked.tolist()[len(self.candidates) :], strict=True))
            scalars |= {(scope, "loss"): loss for scope, loss in losses.items()}
            scalars["loss"] = losses[scope_of(self.choose(averages))]
        return scalars

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.moving_averages()
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoint_state.KEY] = checkpoint_state.describe(self.history, self.verdict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.adapt_checkpoint(checkpoint)
        super().on_load_checkpoint(checkpoint)

    # Selection.

    def moving_averages(self) -> dict[str, float]:
        """Each candidate's average `adanet_loss`. Warns of those that have become NaN."""
        correction = self.averages.correction(self.steps_taken)
        values = zip(self.candidates, self.averages.biased.tolist(), strict=True)
        averages = {ensemble.name: biased / correction for ensemble, biased in values}
        if not math.isfinite(sum(averages.values())):
            self.choose(averages)
        return averages

    def choose(self, scores: Mapping[str, float], *, maximize: bool = False) -> Ensemble:
        """The best candidate that may win. Those without a finite score are dropped."""
        must_grow = self.search.force_grow and self.number > 0
        eligible = {each.name: each for each in self.candidates[must_grow:]}
        best = best_of({name: scores[name] for name in eligible}, maximize=maximize)
        when = f"in iteration {self.number}, by step {self.global_step}"
        if best is None:
            raise NanLossError(f"Every candidate became NaN or infinite {when}")
        for name in eligible:
            if not math.isfinite(scores[name]) and name not in self._dropped:
                self._dropped.add(name)
                message = f"The candidate {name} became NaN or infinite {when}, and is dropped."
                warnings.warn(message, TorchportWarning, stacklevel=2)
        return eligible[best]

    def standing(self) -> dict[str, float]:
        """`moving_averages`, with NaN also where the very last update ruined the weights."""
        averages = self.moving_averages()
        for ensemble in self.candidates[self.number > 0 :]:
            if not all(each.isfinite().all() for each in ensemble.parameters()):
                averages[ensemble.name] = math.nan
        return averages

    def prefer(self, ensemble: Ensemble) -> None:
        """Make `ensemble` the best candidate until the next step."""
        self._preferred = (self.global_step, ensemble)

    @property
    def settled_best(self) -> Ensemble | None:
        """The best candidate, if that is known without comparing any."""
        if self.verdict is not None:
            return self.candidates[self.verdict.architecture.replay_indices[-1]]
        if self._preferred is not None and self._preferred[0] == self.global_step:
            return self._preferred[1]
        return self.candidates[0] if self.candidates and not self.steps_taken else None

    @property
    def best(self) -> Ensemble:
        if not self.candidates:
            raise TorchportError("There is no ensemble yet. Call train first.")
        best = self.settled_best or self.choose(self.standing())
        self.prefer(best)
        return best

    # Evaluation and prediction.

    def evaluate_batch(self, batch: Any) -> Mapping[str, Tensor]:
        """The best candidate's means, and every candidate's under its scope."""
        features, labels = self._unpack(batch)
        return self.scorer.score_batch(self._run_members(features), features, labels, self.best)

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        return self.scorer.scoped_metrics() | self.scorer.metrics[scope_of(self.best)]

    def forward(self, features: Any = None, **named: Any) -> dict[str, Tensor]:
        """The best candidate's predictions. Features in a dictionary may also come as keywords."""
        return self.best.predict(named if features is None else features)

    def prediction_module(self) -> nn.Module:
        return PredictionPath(self.best.predict, ensemble=self.best)

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        return (model_inputs(self.search.head, *super().example_inputs(self._as_pair(batch))),)

    def _run_members(self, features: Any) -> dict[str, Subnetwork]:
        inputs = model_inputs(self.search.head, features)
        with torch.no_grad():
            earlier = run_members(self._fixed, inputs)
        return run_members(self._learning, inputs, earlier)

    def _unpack(self, batch: Any) -> tuple[Any, Any]:
        features, labels = self._features_and_labels(batch)
        if self.search.debug:
            check_finite_data("features", features)
            check_finite_data("labels", labels)
        if self.search.debug or self.averages.biased.is_cpu:  # elsewhere, it waits for the device
            self.search.head.check_labels(labels)
        return features, labels

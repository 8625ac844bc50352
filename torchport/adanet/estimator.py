"""`Estimator`: the whole search, one iteration after another, over a model directory."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from torchport.adanet.ensemble import (
    ComplexityRegularizedEnsembler,
    Ensemble,
    Ensembler,
    Strategy,
)
from torchport.adanet.iteration import Iteration
from torchport.adanet.output_files import write_result
from torchport.adanet.ranking import make_result, rank, ranking_table
from torchport.adanet.reports import ReportMaterializer
from torchport.adanet.scoring import unscoped
from torchport.adanet.search import MetricFn, Search
from torchport.adanet.selection import Evaluator
from torchport.adanet.subnetwork import Generator
from torchport.data.batches import to_tensors
from torchport.data.sharding import InputFn, each_batch_once
from torchport.heads import Head
from torchport.runtime import Engine, RunConfig, StepModule
from torchport.runtime.base_estimator import BaseEstimator, Purpose, TrainLimits
from torchport.runtime.checkpointing.files import is_native
from torchport_compat.checks import choice, optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path, model_path

if TYPE_CHECKING:
    from torchport.export import ExportReport

_ENSEMBLER_OPTIONS = (
    "mixture_weight_type",
    "mixture_weight_initializer",
    "warm_start_mixture_weights",
    "adanet_lambda",
    "adanet_beta",
    "use_bias",
)


class Estimator(BaseEstimator):
    """Grows an ensemble. Each iteration trains new subnetworks and keeps the best candidate.

    `train` searches up to its limit, or else for `max_iterations`, or else to the end of the input.
    To its `hooks`, each iteration is one `fit`. The other calls use the best ensemble so far, and
    `evaluate` also returns its `adanet_loss` and the `iteration`.

    Args:
        head: The task.
        subnetwork_generator: Proposes each iteration's subnetworks.
        max_iteration_steps: The steps in one iteration.
        ensemblers: Ways of mixing. By default, one `ComplexityRegularizedEnsembler`.
        ensemble_strategies: Ways of grouping subnetworks. By default, `GrowStrategy`.
        evaluator: Chooses winners on its own data, in place of the moving average.
        report_materializer: Measures the reports that the generator sees.
        metric_fn: Takes any of `features`, `labels` and `predictions`, and returns tensors by
            name. `evaluate` reports their means.
        force_grow: Whether the previous ensemble is barred from winning.
        replicate_ensemble_in_training: Whether frozen members run in training mode, with dropout.
        adanet_loss_decay: The decay of each candidate's moving average.
        max_iterations: Training ends after this many iterations.
        model_dir: Holds checkpoints, architectures and summaries. A search that is there, ours or
            TensorFlow's, is resumed. With None, nothing is written.
        report_dir: Holds the reports. By default, `report` within `model_dir`.
        config: A RunConfig, or anything that `RunConfig.load` takes.
        debug: Whether to check every batch for NaN, infinity and labels out of range.
        verbose: Whether to print each iteration's candidates and winner.
        **ensembler_options: For the default ensembler, such as `adanet_lambda`.

    Attributes:
        module: The present iteration, which is a LightningModule.

    Example:
        >>> from torchport import adanet
        >>> generator = adanet.simple_dnn.Generator(optimizer=torch.optim.Adam, layer_size=4)
        >>> estimator = Estimator(adanet.MultiClassHead(2), generator, 3, verbose=False)
        >>> data = [(torch.eye(2), torch.tensor([0, 1]))]
        >>> estimator.train(data, max_steps=6).evaluate(data)["iteration"]
        1
    """

    def __init__(
        self,
        head: Head,
        subnetwork_generator: Generator,
        max_iteration_steps: int,
        *,
        ensemblers: Sequence[Ensembler] | None = None,
        ensemble_strategies: Sequence[Strategy] | None = None,
        evaluator: Evaluator | None = None,
        report_materializer: ReportMaterializer | None = None,
        metric_fn: MetricFn | None = None,
        force_grow: bool = False,
        replicate_ensemble_in_training: bool = False,
        adanet_loss_decay: float = 0.9,
        max_iterations: int | None = None,
        model_dir: StrPath | None = None,
        report_dir: StrPath | None = None,
        config: RunConfig | Mapping[str, Any] | StrPath | None = None,
        debug: bool = False,
        verbose: bool = True,
        **ensembler_options: Any,
    ) -> None:
        max_iterations = optional_count("max_iterations", max_iterations)
        self.max_iterations, self.verbose = max_iterations, verbose
        config = RunConfig.load(config)
        self.search = Search(
            head,
            subnetwork_generator,
            max_iteration_steps,
            ensemblers=_ensemblers(ensemblers, ensembler_options),
            ensemble_strategies=ensemble_strategies or [],
            evaluator=evaluator,
            report_materializer=report_materializer,
            metric_fn=metric_fn,
            force_grow=force_grow,
            replicate_ensemble_in_training=replicate_ensemble_in_training,
            adanet_loss_decay=adanet_loss_decay,
            debug=debug,
        )
        in_model_dir = None if model_dir is None else model_path(model_dir) / "report"
        self.report_dir = in_model_dir if report_dir is None else as_path(report_dir)
        self.module = Iteration(self.search, seed=config.seed)
        tf_options = {"report_dir": self.report_dir}
        self._engine = Engine(self.module, model_dir, config, tf_options=tf_options)

    @classmethod
    def from_iteration(
        cls, iteration: Iteration, model_dir: StrPath | None = None, config: Any = None
    ) -> Self:
        """The estimator that runs the whole of an iteration's search, starting with that module."""
        estimator = cls(**vars(iteration.search), model_dir=model_dir, config=config)
        estimator.search, estimator.module = iteration.search, iteration
        estimator._engine = estimator._new_engine(iteration)
        return estimator

    def export(
        self,
        path: StrPath,
        example_inputs: Any,
        *,
        checkpoint_path: StrPath | None = None,
        **options: Any,
    ) -> "ExportReport":
        """Write the best ensemble's predictions as ONNX.

        Args:
            path: The file to write.
            example_inputs: A batch of features, alone or in a tuple, or an `input_fn`.
            checkpoint_path: Export this checkpoint instead.
            **options: For `export_onnx`.
        """
        batches = self._example_batches(example_inputs)
        iteration = self._settled(batches, checkpoint_path)
        return iteration.export(path, iteration.example_inputs(batches[0]), **options)

    def ensemble(self, example_inputs: Any = None) -> Ensemble:
        """Return a copy of the best ensemble: a plain module in evaluation mode, free to train.

        Args:
            example_inputs: As for `export`. Only a TensorFlow directory needs them, to build from.
        """
        batches = None if example_inputs is None else self._example_batches(example_inputs)
        ensemble = deepcopy(self._settled(batches).best)
        for member in ensemble.needed.values():
            member.frozen = False
        return ensemble.eval().requires_grad_(True)

    def _train(self, input_fn: InputFn, hooks: list[Callback], limits: TrainLimits) -> None:
        # The limits span several iterations, so each becomes a position in the run.
        steps, max_steps, epochs = limits["steps"], limits["max_steps"], limits["epochs"]
        if steps is not None:
            max_steps = self._starting_progress().step + steps
        if max_steps is None and epochs is None and self.max_iterations is None:
            epochs = 1
        last_epoch = None if epochs is None else self._starting_progress().epoch + epochs
        lock = self._engine.files.lock
        with lock:  # across the iterations
            while True:
                iteration = self.module
                was_stopped = self._engine.train(
                    input_fn, max_steps=max_steps, epochs=epochs, hooks=hooks
                )
                if iteration.global_step < iteration.last_step():
                    return
                is_last = self.max_iterations and iteration.number + 1 >= self.max_iterations
                epochs = None if last_epoch is None else last_epoch - iteration.run_progress.epoch
                is_spent = (epochs is not None and epochs <= 0) or (
                    max_steps is not None and iteration.global_step >= max_steps
                )
                goes_on = not (was_stopped or is_last or is_spent)
                if iteration.verdict is None and (goes_on or not iteration.is_as_imported):
                    self._conclude(iteration)
                if not goes_on:
                    return
                self.module = iteration.following()
                self._engine = self._new_engine(self.module, restore=False)
                self._engine.files.lock = lock

    def _engine_for(
        self, purpose: Purpose, input_fn: InputFn, checkpoint_path: StrPath | None
    ) -> tuple[Engine, None]:
        iteration = self._settled(input_fn, checkpoint_path)
        if purpose == "predict":
            return self._host_engine(iteration), None
        return self._new_engine(iteration, restore=False), None

    def _reported(self, results: dict[str, Any], module: StepModule) -> dict[str, Any]:
        return {**unscoped(results), "iteration": cast(Iteration, module).number}

    def _evaluates_as_trained(self) -> bool:
        return self.search.evaluator is None  # during training, the moving average chooses

    def _example_batches(self, inputs: Any) -> list[Any]:
        if callable(inputs) or isinstance(inputs, DataLoader):
            return list(each_batch_once(self._bound(inputs, "predict"), steps=1))
        return [to_tensors(inputs if isinstance(inputs, tuple) else (inputs,))]

    def _settled(self, input_fn: InputFn | None, path: StrPath | None = None) -> Iteration:
        """The present iteration or that of `path`, with the evaluator's choice if it needs one."""
        iteration = self.module if path is None else Iteration(self.search, seed=self.module.seed)
        engine = self._engine if path is None else self._new_engine(iteration)
        # A native checkpoint needs no batch, and an input that can be read only once keeps its own.
        source = path or self.latest_checkpoint()
        is_known = is_native(source) if source else bool(iteration.candidates)
        engine.restore(None if is_known else input_fn, path, to_train=False)
        if self.search.evaluator and iteration.verdict is None and iteration.steps_taken:
            iteration.prefer(rank(iteration, partial(self._measure, iteration)).winner)
        return iteration

    def _conclude(self, iteration: Iteration) -> None:
        measure = partial(self._measure, iteration)
        ranking = rank(iteration, measure)
        iteration.verdict = make_result(iteration, ranking.winner, measure)
        write_result(iteration, self._engine, self.report_dir)
        if self.verbose:
            rank_zero_only(print)(ranking_table(iteration, ranking), flush=True)

    def _measure(
        self, iteration: Iteration, input_fn: InputFn, steps: int | None
    ) -> dict[str, Any]:
        return self._host_engine(iteration).evaluate(self._bound(input_fn, "select"), steps=steps)

    def _new_engine(self, iteration: Iteration, restore: bool = True) -> Engine:
        options = {"report_dir": self.report_dir}
        return Engine(iteration, self.model_dir, self.config, restore=restore, tf_options=options)

    def _host_engine(self, iteration: Iteration) -> Engine:
        """An engine for selection and prediction, which write nothing."""
        return Engine(iteration, None, self.config)


def _ensemblers(
    given: Sequence[Ensembler] | None, options: Mapping[str, Any]
) -> Sequence[Ensembler]:
    for name in options:
        choice("An argument that Estimator does not list", name, _ENSEMBLER_OPTIONS)
    if given and options:
        raise ConfigError(
            f"{', '.join(options)} would have no effect, since ensemblers was given. Pass them to "
            "the ComplexityRegularizedEnsembler instead."
        )
    return given or [ComplexityRegularizedEnsembler(**options)]

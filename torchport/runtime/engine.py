"""`Engine`: trains, evaluates and predicts with a StepModule over a model directory."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader

from torchport.runtime import lightning_internals
from torchport.runtime.batches import to_tensors
from torchport.runtime.bookkeeper import Bookkeeper
from torchport.runtime.checkpointer import Checkpointer
from torchport.runtime.checkpoints import PREFIX
from torchport.runtime.config import RunConfig, optional_count
from torchport.runtime.evaluation import evaluation_mode
from torchport.runtime.event_files import EventFiles
from torchport.runtime.feed import Feed, FeedLoader
from torchport.runtime.model_dir import ModelDir, load_any
from torchport.runtime.module import StepModule
from torchport.runtime.passes import InputFn, each_batch_once
from torchport.runtime.progress import Progress
from torchport.runtime.progress_bar import StepBar
from torchport.runtime.randomness import preserved_random
from torchport.runtime.step_callback import StepCallback, notify
from torchport.runtime.summaries import Summaries
from torchport.runtime.trainers import compiled, make_trainer, quiet_lightning, running_trainer
from torchport.runtime.xla.devices import run_pending
from torchport.runtime.xla.joining import count_shards, evaluation_batches
from torchport.runtime.xla.plugins import needs_processes
from torchport.runtime.xla.processes import evaluate_in_processes, train_in_processes
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.export import ExportReport

_DEFAULT_CHECKPOINT_SECS = 600


class Engine:
    """The one loop behind every front end.

    Args:
        module: What a step computes.
        model_dir: Where checkpoints and summaries go. Each call first takes up the newest native
            checkpoint there, or else a TensorFlow run. With None, state lives in the module alone.
        config: A RunConfig, or anything that `RunConfig.load` takes.
        restore: False trusts the module over the files that are there now.
        warm_start: Called with a batch if the folder holds nothing to carry on from.
        tf_options: For `load_tf_checkpoint`, when the folder holds a TensorFlow run.
    """

    def __init__(
        self,
        module: StepModule,
        model_dir: StrPath | None = None,
        config: RunConfig | Mapping[str, Any] | StrPath | None = None,
        *,
        restore: bool = True,
        warm_start: Callable[[Any], object] | None = None,
        tf_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.module = module
        self.config = RunConfig.load(config)
        self.files = ModelDir(module, model_dir, restore, warm_start, tf_options or {})
        self._predictor: tuple[RunConfig, Trainer] | None = None

    @property
    def model_dir(self) -> Path | None:
        return self.files.folder

    def latest_checkpoint(self) -> Path | None:
        """The newest native checkpoint, or else the TensorFlow one, or None."""
        return self.files.latest()

    def restore(self, input_fn: InputFn | None = None, path: StrPath | None = None) -> None:
        """Build the module and load the folder's newest state, as the other calls do themselves.

        Args:
            input_fn: Gives the batch that building and a TensorFlow checkpoint need.
            path: A checkpoint of either kind to take up instead, optimizers and step included.
        """

        def get_batch() -> Any:
            return None if input_fn is None else next(each_batch_once(input_fn), None)

        if path is None:
            self.files.restore(get_batch)
        else:
            load_any(self.module, path, get_batch, self.files.tf_options, optimizers=True)
            self.files.trust_module()

    def save(self, path: StrPath | None = None) -> Path:
        """Write a checkpoint of the module as it stands, to `path` or into the folder."""
        return self.files.save(path, self.config.keep_checkpoint_max)

    def train(
        self,
        input_fn: InputFn,
        *,
        steps: int | None = None,
        max_steps: int | None = None,
        epochs: int | None = None,
        hooks: Iterable[Callback] | None = None,
    ) -> bool:
        """Train from where the run stands, repeating the input until the first limit is met.

        Args:
            input_fn: Returns a DataLoader or an iterable of batches.
            steps: How many more steps to take.
            max_steps: The step to stop at.
            epochs: How many more times to reach the input's end. One, if nothing else is given.
            hooks: Lightning callbacks.

        Returns:
            Whether a hook or a recipe asked to stop.
        """
        steps, epochs = optional_count("steps", steps), optional_count("epochs", epochs)
        max_steps = optional_count("max_steps", max_steps, 0)
        if steps is not None and max_steps is not None:
            raise ConfigError("Give steps or max_steps, not both.")
        if needs_processes(self.config):
            limits = {"steps": steps, "max_steps": max_steps, "epochs": epochs}
            return train_in_processes(self, input_fn, as_callbacks(hooks), **limits)
        module, loader = self.module, FeedLoader()

        def prepare(trainer: Trainer) -> None:
            loader.feed = self._prepare_training(trainer, input_fn)
            last = max_steps if steps is None else module.global_step + steps
            last = min((n for n in (last, module.last_step()) if n is not None), default=None)
            passes = 1 if last is None and epochs is None and not _has_end(trainer) else epochs
            lightning_internals.set_epoch(trainer, module.run_progress.epoch)
            lightning_internals.set_limits(
                trainer, last, passes and module.run_progress.epoch + passes
            )

        callbacks = [_AtSetup(prepare), *as_callbacks(hooks)]
        module.engine_settings = (self.model_dir, self.config)
        try:
            with (
                running_trainer(self.config, callbacks, self.model_dir) as trainer,
                compiled(module.get_network(), module, self.config),
            ):
                trainer.fit(module, loader)
        except BaseException:
            self.files.distrust_module()  # it may have stopped within a step
            raise
        finally:
            module.engine_settings = None
        self.files.trust_module()
        if loader.feed is not None:
            loader.feed.leave_open()
        return trainer.should_stop

    def evaluate(
        self,
        input_fn: InputFn,
        *,
        steps: int | None = None,
        hooks: Iterable[Callback] | None = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Evaluate each example once, or `steps` batches per process.

        The results, with `global_step`, are also written as summaries to `eval` or `eval_<name>`.
        """
        steps = optional_count("steps", steps)
        if name is not None and (not name or Path(f"eval_{name}").name != f"eval_{name}"):
            raise ConfigError(f"name must be fit for a folder's name, not {name!r}.")
        if needs_processes(self.config):
            options = {"steps": steps, "checkpoint_path": checkpoint_path, "name": name}
            return evaluate_in_processes(self, input_fn, as_callbacks(hooks), **options)
        module = self.module if checkpoint_path is None else copy.deepcopy(self.module)
        batches = _Deferred()

        def prepare(trainer: Trainer) -> None:
            own = evaluation_batches(trainer, input_fn, steps)
            head = list(islice(own, 1))
            example = (lambda: head[0]) if head else (lambda: next(each_batch_once(input_fn), None))
            self._load(module, checkpoint_path, example)
            batches.source = chain(head, own)

        callbacks = [_AtSetup(prepare), *as_callbacks(hooks)]
        with (
            preserved_random(module.device),
            running_trainer(self.config, callbacks, self.model_dir) as trainer,
        ):
            trainer.validate(module, batches, verbose=False)
            if self.model_dir is not None and trainer.is_global_zero:
                files = EventFiles(self.model_dir / (f"eval_{name}" if name else "eval"))
                files.write(module.last_evaluation, module.global_step)
        return {**module.last_evaluation, "global_step": module.global_step}

    def predict(
        self,
        input_fn: InputFn,
        *,
        hooks: Iterable[Callback] | None = None,
        checkpoint_path: StrPath | None = None,
    ) -> Iterator[Any]:
        """Yield each batch's predictions on the host, in order, as they are asked for.

        The calling process does all of it. Ranks that shared the work would have to consume
        their generators in step, and a script that predicts on rank 0 alone would hang.
        """
        module = self.module if checkpoint_path is None else copy.deepcopy(self.module)
        callbacks = as_callbacks(hooks)
        trainer = self._prediction_trainer()
        device, precision = trainer.strategy.root_device, trainer.precision_plugin
        batches = each_batch_once(input_fn)
        head = list(islice(batches, 1))
        self._load(module, checkpoint_path, lambda: head[0] if head else None)
        precision.convert_module(module)
        notify(callbacks, "on_predict_start", trainer, module)
        try:
            for index, batch in enumerate(chain(head, batches)):
                if module.device != device:
                    module.to(device)
                batch = trainer.strategy.batch_to_device(precision.convert_input(batch))
                notify(callbacks, "on_predict_batch_start", trainer, module, batch, index)
                with evaluation_mode(module), precision.forward_context():
                    outputs = module.predict_step(batch, index)
                run_pending(device)
                outputs = move_data_to_device(outputs, "cpu")
                notify(callbacks, "on_predict_batch_end", trainer, module, outputs, batch, index)
                yield outputs
        finally:
            if device.type != "cpu":
                module.cpu()
        notify(callbacks, "on_predict_end", trainer, module)

    def export(
        self,
        path: StrPath,
        example_inputs: Any,
        *,
        checkpoint_path: StrPath | None = None,
        **options: Any,
    ) -> "ExportReport":
        """Write the newest weights as ONNX. The options are those of `export_onnx`.

        `example_inputs` is a tuple of the network's arguments, or an `input_fn` to take them from.
        """
        module = self.module if checkpoint_path is None else copy.deepcopy(self.module)
        if callable(example_inputs) or isinstance(example_inputs, DataLoader):
            batch = next(each_batch_once(example_inputs), None)
        else:
            batch = module.batch_of(to_tensors(example_inputs))
        self._load(module, checkpoint_path, lambda: batch)
        return module.export(path, module.example_inputs(batch), **options)

    def _prediction_trainer(self) -> Trainer:
        """Kept between calls, because making one costs more than predicting one example."""
        if self._predictor is None or self._predictor[0] is not self.config:
            with quiet_lightning():
                trainer = make_trainer(self.config, [], devices=1, num_nodes=1, strategy="auto")
            self._predictor = (self.config, trainer)
        return self._predictor[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictor": None}

    def _load(
        self, module: StepModule, checkpoint_path: StrPath | None, get_batch: Callable[[], Any]
    ) -> None:
        if checkpoint_path is None:
            self.files.restore(get_batch, to_train=False)
        else:
            load_any(module, checkpoint_path, get_batch, self.files.tf_options, optimizers=False)

    def _prepare_training(self, trainer: Trainer, input_fn: InputFn) -> Feed:
        """Restore and open the input. This runs on every rank, once they have all started."""
        module, config = self.module, self.config
        self.files.folder = trainer.strategy.broadcast(self.files.folder)
        seed = config.seed if config.seed is not None else int(torch.randint(2**31, ()))
        seed = trainer.strategy.broadcast(seed)
        feeds: list[Feed] = []

        def open_feed() -> Feed:
            progress = module.run_progress
            if not feeds:
                progress.seed = seed if progress.seed is None else progress.seed
                if not config.resume_input:
                    progress.rewind()
                place = (trainer.global_rank, trainer.world_size, count_shards(trainer))
                feeds.append(Feed.resume(input_fn, progress, *place))
            return feeds[0]

        checkpoint = self.files.restore(lambda: open_feed().peek().batch)
        rounds = open_feed().rounds_per_pass()
        module.steps_per_epoch = rounds and math.ceil(rounds / config.accumulate_grad_batches)
        if config.sync_batchnorm:
            from torchport.nn import synchronize_batch_norm

            synchronize_batch_norm(module)
        self._add_monitors(trainer)
        _restore_callbacks(trainer, module.run_progress, checkpoint)
        return open_feed()

    def _add_monitors(self, trainer: Trainer) -> None:
        """Add ours after the module's and the user's, unless they have brought their own."""
        config, callbacks = self.config, lightning_internals.callbacks(trainer)
        if not any(isinstance(callback, Summaries) for callback in callbacks):
            callbacks.append(
                Summaries(
                    self.model_dir,
                    config.save_summary_steps,
                    count_every_steps=config.log_step_count_steps,
                    count_every_secs=config.log_step_count_secs,
                )
            )
        if config.enable_progress_bar:
            callbacks.append(StepBar())
        if self.model_dir and not any(
            isinstance(callback, Checkpointer)
            and (callback.folder.resolve(), callback.prefix) == (self.model_dir.resolve(), PREFIX)
            for callback in callbacks
        ):
            steps, secs = config.save_checkpoints_steps, config.save_checkpoints_secs
            callbacks.append(
                Checkpointer(
                    self.model_dir,
                    every_steps=steps,
                    every_secs=secs if steps or secs else _DEFAULT_CHECKPOINT_SECS,
                    keep=config.keep_checkpoint_max,
                )
            )
        callbacks.sort(key=lambda callback: isinstance(callback, Checkpointer))


class _AtSetup(StepCallback):
    def __init__(self, prepare: Callable[[Trainer], None]) -> None:
        self._prepare = prepare

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with lightning_internals.present_device(pl_module):
            self._prepare(trainer)


class _Deferred:
    """A loader whose batches are known only once the ranks have started."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.source


def as_callbacks(hooks: Iterable[Callback] | Callback | None) -> list[Callback]:
    """A list from one hook, several or None."""
    callbacks = list(hooks) if isinstance(hooks, Iterable) else [hooks] if hooks else []
    for hook in callbacks:
        if not isinstance(hook, Callback):
            hint = " To limit the steps, pass steps=." * isinstance(hook, int)
            raise ConfigError(f"Hooks must be instances of lightning.Callback, not {hook!r}.{hint}")
    return callbacks


def _has_end(trainer: Trainer) -> bool:
    """Whether a recipe says where the run ends."""
    recipes = (getattr(c, "recipe", None) for c in lightning_internals.callbacks(trainer))
    return any(getattr(recipe, "end_epoch", None) is not None for recipe in recipes)


def _restore_callbacks(
    trainer: Trainer, progress: Progress, checkpoint: dict[str, Any] | None
) -> None:
    precision = trainer.precision_plugin
    if checkpoint and (state := checkpoint.get(type(precision).__qualname__)):
        precision.load_state_dict(state)
    for callback in lightning_internals.callbacks(trainer):
        if checkpoint and not isinstance(callback, Bookkeeper):
            callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        if state := progress.callback_states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))

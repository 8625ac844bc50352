"""`Engine`: trains, evaluates and predicts with a StepModule over a model directory."""

import copy
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader

from torchport.data.batches import to_tensors
from torchport.data.sharding import InputFn, each_batch_once, first_batch
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import notify
from torchport.runtime.callbacks.defaults import (
    AtSetup,
    add_monitors,
    as_callbacks,
    has_end,
)
from torchport.runtime.callbacks.stopping import KeepSignals
from torchport.runtime.checkpointing.files import write_checkpoint
from torchport.runtime.checkpointing.model_dir import ModelDir, load_any
from torchport.runtime.checkpointing.module_state import take_snapshot
from torchport.runtime.config import RunConfig
from torchport.runtime.data_module import DataModuleInput, replaced_hook
from torchport.runtime.distributed.collectives import gather_objects, has_xla_ranks
from torchport.runtime.distributed.tpu_launcher import call_with_hooks
from torchport.runtime.event_files import EventFiles
from torchport.runtime.logic import overrides
from torchport.runtime.module import StepModule
from torchport.runtime.resumable_loader import ResumableInput, ResumableLoader
from torchport.runtime.trainer_factory import (
    compiled,
    make_trainer,
    quiet_lightning,
    running_trainer,
)
from torchport.runtime.xla.devices import run_pending
from torchport.runtime.xla.joining import count_joined, evaluation_batches
from torchport.runtime.xla.plugins import needs_processes
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError, StoreError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.signals import sparing_workers
from torchport_compat.torch_utils.state import evaluation_mode

if TYPE_CHECKING:
    from torchport.export import ExportReport


class Engine:
    """The one loop behind every front end.

    Args:
        module: What a step computes.
        model_dir: Where checkpoints and summaries go. Each call first loads the newest native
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

    def restore(
        self, input_fn: InputFn | None = None, path: StrPath | None = None, *, to_train: bool = True
    ) -> None:
        """Build the module and load the folder's newest state, as the other calls do themselves.

        Args:
            input_fn: Gives the batch that building and a TensorFlow checkpoint need.
            path: A checkpoint of either kind to load instead, optimizers and step included.
            to_train: With False, an empty folder is warned of, and the optimizers need not fit.
        """
        example = self._widened(
            self.module, lambda: None if input_fn is None else first_batch(input_fn)
        )
        if path is None:
            self.files.restore(example, to_train=to_train)
        else:
            load_any(self.module, path, example, self.files.tf_options, optimizers=True)
            self.files.trust_module()

    def save(self, path: StrPath | None = None) -> Path:
        """Write a checkpoint of the module as it stands, to `path` or into the folder."""
        return self.files.save(path, self.config.keep_checkpoint_max)

    def train(
        self,
        input_fn: InputFn | LightningDataModule,
        *,
        steps: int | None = None,
        max_steps: int | None = None,
        epochs: int | None = None,
        hooks: Iterable[Callback] | None = None,
    ) -> bool:
        """Train from where the run stands, repeating the input until the first limit is met.

        Args:
            input_fn: Returns a DataLoader or an iterable of batches. A DataModule is used as a
                Trainer uses one, validation included.
            steps: How many more steps to take.
            max_steps: The step to stop at.
            epochs: How many more times to reach the input's end. One, if nothing else is given.
            hooks: Lightning callbacks.

        Returns:
            Whether a hook or a recipe asked to stop.
        """
        (steps, max_steps), epochs = step_limits(steps, max_steps), optional_count("epochs", epochs)
        self.files.check_writable()
        if needs_processes(self.config):
            limits = {"steps": steps, "max_steps": max_steps, "epochs": epochs}
            return train_in_processes(self, input_fn, as_callbacks(hooks), **limits)
        module, loader, hooks = self.module, ResumableLoader(), as_callbacks(hooks)
        source = (
            DataModuleInput(input_fn, module)
            if isinstance(input_fn, LightningDataModule)
            else input_fn
        )
        if isinstance(source, DataModuleInput):
            hooks += source.callbacks(hooks)

        def prepare(trainer: Trainer) -> dict[str, Any] | None:
            if trainer.is_global_zero:
                self.files.lock.acquire()
            if overrides(module, "setup"):  # Lightning's call comes too late for its data or layers
                module.setup("fit")
                undo.enter_context(replaced_hook(module, "setup", lambda stage: None))
            training_input, checkpoint = self._prepare_training(trainer, source)
            loader.start(training_input, trainer)
            last = max_steps if steps is None else module.global_step + steps
            last = min((n for n in (last, module.last_step()) if n is not None), default=None)
            epochs_left = 1 if last is None and epochs is None and not has_end(trainer) else epochs
            lightning_internals.set_epoch(trainer, module.run_progress.epoch)
            lightning_internals.set_limits(
                trainer, last, epochs_left and module.run_progress.epoch + epochs_left
            )
            return checkpoint

        callbacks = [AtSetup(prepare), *hooks]
        module.engine_settings = (self.model_dir, self.config)
        try:
            with (
                self.files.lock,
                ExitStack() as undo,
                running_trainer(self.config, callbacks, self.model_dir) as trainer,
                sparing_workers(),
                compiled(module.get_network(), module, self.config),
            ):
                if isinstance(source, DataModuleInput):
                    source.fit(trainer, loader)
                else:
                    trainer.fit(module, loader)
        except BaseException:
            self.files.distrust_module()  # it may have stopped within a step
            raise
        finally:
            module.engine_settings = None
        if overrides(module, "configure_optimizers"):  # which the next call runs anew
            progress, schedulers = module.run_progress, trainer.lr_scheduler_configs
            progress.optimizer_states = [each.state_dict() for each in trainer.optimizers]
            progress.scheduler_states = [each.scheduler.state_dict() for each in schedulers]
        self.files.trust_module()
        loader.finish()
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
            self._load(module, checkpoint_path, lambda: head[0] if head else first_batch(input_fn))
            batches.source = chain(head, own)

        callbacks = [AtSetup(prepare), KeepSignals(), *as_callbacks(hooks)]
        with running_trainer(self.config, callbacks, self.model_dir) as trainer:
            trainer.validate(module, batches, verbose=False)
            if self.model_dir is not None and trainer.is_global_zero:
                _write_evaluation(module, self.model_dir / (f"eval_{name}" if name else "eval"))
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
            batch = first_batch(example_inputs)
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
        get_batch = self._widened(module, get_batch)
        if checkpoint_path is None:
            self.files.restore(get_batch, to_train=False)
        else:
            load_any(module, checkpoint_path, get_batch, self.files.tf_options, optimizers=False)

    def _widened(self, module: StepModule, get_batch: Callable[[], Any]) -> Callable[[], Any]:
        """Go to float64 now, if the run does: loading first would round the checkpoint."""
        if self.config.precision not in (64, "64", "64-true"):
            return get_batch
        module.double()
        return lambda: DoublePrecision().convert_input(get_batch())

    def _prepare_training(
        self, trainer: Trainer, input_fn: InputFn
    ) -> tuple[ResumableInput, dict[str, Any] | None]:
        """Restore and open the input. This runs on every rank, once they have all started."""
        module, config = self.module, self.config
        self.files.folder = trainer.strategy.broadcast(self.files.folder)
        seed = config.seed if config.seed is not None else int(torch.randint(2**31, ()))
        seed = trainer.strategy.broadcast(seed)
        opened: list[ResumableInput] = []

        def open_input() -> ResumableInput:
            progress = module.run_progress
            if not opened:
                progress.seed = seed if progress.seed is None else progress.seed
                if not config.resume_input:
                    progress.rewind()
                position = (trainer.global_rank, trainer.world_size, count_joined(trainer))
                opened.append(ResumableInput.resume(input_fn, progress, *position))
            return opened[0]

        def peek() -> Any:
            batch = open_input().peek().batch
            return input_fn.transferred(batch) if isinstance(input_fn, DataModuleInput) else batch

        checkpoint = self.files.restore(self._widened(module, peek))
        rounds = open_input().rounds_per_epoch()
        module.steps_per_epoch = rounds and math.ceil(rounds / config.accumulate_grad_batches)
        _warn_if_inputs_differ(trainer, module.run_progress.input_fingerprint)
        if config.sync_batchnorm:
            from torchport.nn import synchronize_batch_norm

            synchronize_batch_norm(module)
        add_monitors(trainer, config, self.model_dir)
        return open_input(), checkpoint


def step_limits(steps: int | None, max_steps: int | None) -> tuple[int | None, int | None]:
    """The two limits as whole numbers, of which a call may have one."""
    if steps is not None and max_steps is not None:
        raise ConfigError("Give steps or max_steps, not both.")
    return optional_count("steps", steps), optional_count("max_steps", max_steps, 0)


def train_in_processes(engine: Engine, input_fn: Any, hooks: list[Callback], **limits: Any) -> bool:
    """Train on every TPU chip, then give the caller's module and hooks the state it left."""
    with tempfile.TemporaryDirectory(prefix="torchport-xla-") as folder:
        # Not model_dir: a run may have none, and the other hosts of a pod may not see it.
        final = Path(folder) / "final.ckpt"

        def train_and_save() -> bool:
            was_stopped = engine.train(input_fn, hooks=hooks, **limits)
            if os.environ["PJRT_LOCAL_PROCESS_RANK"] == "0":
                write_checkpoint(take_snapshot(engine.module), final)
            return was_stopped

        engine.module.run_progress.open_input = None
        was_stopped = call_with_hooks(train_and_save, hooks)
        if isinstance(input_fn, LightningDataModule):  # the processes set up copies of their own
            input_fn.setup("fit")
        engine.restore(getattr(input_fn, "train_dataloader", input_fn), final)
    for hook in hooks:
        if state := engine.module.run_progress.callback_states.get(hook.state_key):
            hook.load_state_dict(state)
    return was_stopped


def evaluate_in_processes(
    engine: Engine, input_fn: InputFn, hooks: list[Callback], **options: Any
) -> dict[str, Any]:
    """Evaluate on every TPU chip, and leave the results where `Engine.evaluate` leaves them."""
    results = call_with_hooks(lambda: engine.evaluate(input_fn, hooks=hooks, **options), hooks)
    if options.get("checkpoint_path") is None:
        engine.module.last_evaluation = {k: v for k, v in results.items() if k != "global_step"}
    return results


class _Deferred:
    """A loader whose batches are known only once the ranks have started."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.source


def _warn_if_inputs_differ(trainer: Trainer, fingerprint: int | None) -> None:
    if not has_xla_ranks(trainer) and len(set(gather_objects(trainer, fingerprint))) > 1:
        warnings.warn(
            "The processes' inputs begin differently. Each keeps only its share of the batches, "
            "so an input that shards itself, or shuffles with an unseeded generator of its own, "
            "loses examples. Give every process the same input.",
            TorchportWarning,
            stacklevel=2,
        )


def _write_evaluation(module: StepModule, folder: Path) -> None:
    try:
        EventFiles(folder).write(module.last_evaluation, module.global_step)
    except StoreError as error:  # an archived run is often read-only, and the results still stand
        warnings.warn(f"No summaries were written. {error}", TorchportWarning, stacklevel=2)

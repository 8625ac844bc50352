"""`Engine`: trains, evaluates and predicts with a StepModule over a model directory."""

import copy
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningDataModule, Trainer
from torch.utils.data import DataLoader

from torchport.data.batches import to_tensors
from torchport.data.sharding import InputFn, each_batch_once, first_batch
from torchport.runtime.callbacks.defaults import (
    AtSetup,
    as_callbacks,
)
from torchport.runtime.callbacks.stopping import KeepSignals
from torchport.runtime.checkpointing.files import write_checkpoint
from torchport.runtime.checkpointing.model_dir import ModelDir, load_any
from torchport.runtime.checkpointing.module_state import take_snapshot
from torchport.runtime.config import RunConfig
from torchport.runtime.distributed.agreement import check_same_start
from torchport.runtime.distributed.tpu_launcher import call_with_hooks
from torchport.runtime.event_files import EventFiles
from torchport.runtime.module import StepModule
from torchport.runtime.predictions import predict_batches
from torchport.runtime.trainer_factory import (
    quiet_lightning,
    running_trainer,
    single_device_trainer,
    widen,
)
from torchport.runtime.training import run_training, step_limits
from torchport.runtime.xla.joining import evaluation_batches
from torchport.runtime.xla.plugins import needs_processes
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError, StoreError, TorchportWarning
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.export import ExportReport


class Engine:
    """Trains, evaluates and predicts with any of torchport's modules, in a model directory.

    Args:
        module: What a step computes.
        model_dir: Where checkpoints and summaries go. Each call first loads the newest native
            checkpoint there, or else a TensorFlow run. With None, state lives in the module alone.
        config: A RunConfig, or anything that `RunConfig.load` takes.
        restore: With False, the module's present state is used, whatever files the folder holds.
        warm_start: Called with a batch if the folder holds no run to continue.
        tf_options: For `load_tf_checkpoint`, when the folder holds a TensorFlow run.

    Example:
        >>> module = torchport.ClassificationEstimatorModule(nn.Linear(2, 2))
        >>> _ = Engine(module, "run").train([(torch.eye(2), torch.tensor([0, 1]))], max_steps=3)
        >>> module.global_step
        3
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
        example = widen(
            self.module, self.config, lambda: None if input_fn is None else first_batch(input_fn)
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
        limits = {"steps": steps, "max_steps": max_steps, "epochs": epochs}
        if needs_processes(self.config):
            return train_in_processes(self, input_fn, as_callbacks(hooks), **limits)
        return run_training(
            self.module, self.files, self.config, input_fn, as_callbacks(hooks), **limits
        )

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
            raise ConfigError(f"name must be usable as a folder's name, not {name!r}.")
        if needs_processes(self.config):
            options = {"steps": steps, "checkpoint_path": checkpoint_path, "name": name}
            return evaluate_in_processes(self, input_fn, as_callbacks(hooks), **options)
        module = self._module_for(checkpoint_path)
        batches = _Deferred()

        def prepare(trainer: Trainer) -> None:
            own = evaluation_batches(trainer, input_fn, steps)
            head = list(islice(own, 1))
            self._load(module, checkpoint_path, lambda: head[0] if head else first_batch(input_fn))
            check_same_start(trainer, module.run_progress)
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
        module = self._module_for(checkpoint_path)
        callbacks = as_callbacks(hooks)
        trainer = self._prediction_trainer()
        batches = each_batch_once(input_fn)
        head = list(islice(batches, 1))
        self._load(module, checkpoint_path, lambda: head[0] if head else None)
        yield from predict_batches(module, trainer, chain(head, batches), callbacks)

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
        module = self._module_for(checkpoint_path)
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
                trainer = single_device_trainer(self.config)
            self._predictor = (self.config, trainer)
        return self._predictor[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_predictor": None}

    def _module_for(self, checkpoint_path: StrPath | None) -> StepModule:
        """Another checkpoint goes into a copy, so that the run stays where it is."""
        return self.module if checkpoint_path is None else copy.deepcopy(self.module)

    def _load(
        self, module: StepModule, checkpoint_path: StrPath | None, get_batch: Callable[[], Any]
    ) -> None:
        get_batch = widen(module, self.config, get_batch)
        if checkpoint_path is None:
            self.files.restore(get_batch, to_train=False)
        else:
            load_any(module, checkpoint_path, get_batch, self.files.tf_options, optimizers=False)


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


def _write_evaluation(module: StepModule, folder: Path) -> None:
    try:
        EventFiles(folder).write(module.last_evaluation, module.global_step)
    except StoreError as error:  # an archived run is often read-only, and the results still stand
        warnings.warn(f"No summaries were written. {error}", TorchportWarning, stacklevel=2)

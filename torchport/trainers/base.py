"""`BaseTrainer`: one optimizer for each loss, all stepping together."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.nn import regularization_loss
from torchport.optim.settings import check_setting
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.hyperparameters import split_plain
from torchport.runtime.optimizer_state import OtherOptimizersError
from torchport.runtime.steps.gradients import trainable
from torchport.trainers.callbacks import make_callbacks, run_folder
from torchport.trainers.checkpointing import TrainerCheckpointing
from torchport.trainers.config import EdflowSettings, as_number
from torchport.trainers.exporting import ForwardInputs, TrainerExporting
from torchport.trainers.losses import (
    KeyedLoss,
    check_known,
    check_losses,
    check_reaches,
    differentiable,
    distinct_values,
)
from torchport.trainers.ops import TrainerOps
from torchport.trainers.parameters import matching_parameters
from torchport.trainers.tf_import import import_run
from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path
from torchport_compat.torch_utils.state import (
    dry_run,
    has_lazy_layers,
    preserve_state,
)

if TYPE_CHECKING:
    from torchport.migrate import LoadReport


class NoBatchYetError(ConfigError, OtherOptimizersError):
    """The optimizers cannot be made yet. To export, an Engine then loads the weights alone."""


class BaseTrainer(TrainerCheckpointing, TrainerExporting, TrainerOps):
    """edflow's `TFBaseTrainer`. A subclass defines `make_losses`, which returns a dictionary.

    Each key of that dictionary gets an optimizer for the submodule of that name. All gradients of a
    step are computed before any update. Step 0 consumes a batch and calls only `run_once`.

    Args:
        config: An edflow config, as a dictionary or a YAML file.
        model: The network, kept as `self.model`.
        root: The folder for logs, images and checkpoints. By default it is an Engine's `model_dir`,
            or a Trainer's `log_dir`.

    Attributes:
        log_ops: Scalars to log, by name. One given as a function is computed only when logged.
        img_ops: The same for batches of images, with values from -1 to 1.
        update_ops: Functions to call after each step but step 0. Those that `make_losses` adds are
            for its own step only.
        slow_keys: Keys that train at `slow_factor` times the rate. Either may be in the config.

    Example:
        >>> class Autoencoder(BaseTrainer):
        ...     def make_losses(self, batch):
        ...         error = (self.model(batch["x"]) - batch["x"]).square().mean()
        ...         return {"encoder": error, "decoder": error}
    """

    slow_keys: Sequence[str]
    slow_factor: float
    _run_arguments = ("root",)

    def __init__(
        self, config: Mapping[str, Any] | StrPath, model: nn.Module, root: StrPath | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(
                f"model must be a torch.nn.Module, not {model!r}. The arguments are "
                "(config, model, root=None)."
            )
        if not isinstance(config, Mapping | str | os.PathLike):
            raise ConfigError(f"config must be a dictionary or a YAML file, not {config!r}.")
        if hasattr(type(self), "make_run_once_op") and type(self).run_once is BaseTrainer.run_once:
            raise ConfigError("Nothing calls make_run_once_op. Port it as run_once(self, batch).")
        super().__init__(model)
        self.config = dict(config) if isinstance(config, Mapping) else read_settings(config)
        if isinstance(self._arguments.get("config"), str):  # the file may move
            self._arguments |= split_plain({"config": self.config})[0]
        self.root = None if root is None else as_path(root)
        self._settings = EdflowSettings.read(self.config)
        self._keys: dict[str, str] = {}  # by optimizer, as the next is
        self._rate_factors: dict[str, float] = {}
        self._checked: set[str] = set()
        self._due_updates: list[Callable[[], object]] = []
        self._has_run_once = False

    # What subclasses give.

    def make_losses(self, batch: Any) -> Any:
        """Return `{key: loss}`, with the same keys at every step.

        A loss given as a function of no arguments is computed only when it is its turn. A batch
        that is a dictionary also holds "global_step".
        """
        raise NotImplementedError(f"{type(self).__name__} must define make_losses(self, batch).")

    def run_once(self, batch: Any) -> None:
        """Called at step 0 in place of an update, without gradients. Rank 0's weights are kept."""

    def get_trainable_variables(self, submodule: str) -> Iterable[nn.Parameter]:
        """The parameters that the loss with this key trains."""
        return matching_parameters(self.model, submodule)

    # What the runtime asks for.

    def build(self, batch: Any) -> None:
        if has_lazy_layers(self.model):
            with dry_run(self), self._separate_ops():
                self._all_losses(batch)
        with preserve_state(self), self._separate_ops(), torch.enable_grad():
            keyed = self._keyed_losses(batch)
        if not keyed:
            raise ConfigError("make_losses returned no loss. Return {submodule's name: loss}.")
        keys = {each.key for each in keyed.values()}
        check_known(self._option("slow_keys", ()), keys, "slow_keys")
        self._keys = {name: each.key for name, each in keyed.items()}
        self._rate_factors = {name: self._rate_factor(each) for name, each in keyed.items()}
        self._plan_turns()

    def create_optimizers(self) -> dict[str, Optimizer]:
        if not self._keys:
            raise NoBatchYetError(
                "The optimizers are created from the keys of make_losses, so a trainer must see "
                "a batch first. Pass one, or call initialize(path), which waits for the first "
                "batch."
            )
        optimizers = {}
        for name, key in self._keys.items():
            if not (parameters := list(dict.fromkeys(self.get_trainable_variables(key)))):
                raise ConfigError(f"get_trainable_variables({key!r}) returned no parameter.")
            optimizers[name] = self._settings.make_optimizer(parameters)
        return optimizers

    def compute_losses(self, batch: Any) -> Mapping[str, Tensor]:
        # make_loss_ops ran once. Here, what is appended at every step must not pile up.
        standing = list(self.update_ops)
        try:
            return self._take_turn(batch) if self.global_step else self._take_step_zero(batch)
        finally:
            self._due_updates, self.update_ops = self.update_ops, standing

    def learning_rates(self, step: int) -> Mapping[str, float]:
        rate = self._settings.rate_at(step, self._num_steps())
        return {name: rate * factor for name, factor in self._rate_factors.items()}

    def rate_factors(self) -> Mapping[str, float]:
        return self._rate_factors

    def last_step(self) -> int | None:
        return self._num_steps()

    def after_step(self) -> None:
        updates, self._due_updates, self._has_run_once = self._due_updates, [], False
        if self.global_step > 1:
            with torch.no_grad():
                for update in updates:
                    update()

    def summaries(self) -> dict[str, Tensor | float]:
        step = max(self.global_step - 1, 0)
        name, factor = max(self._rate_factors.items(), key=lambda item: (item[1] == 1, item[1]))
        rate = self.named_optimizers[name].param_groups[0]["lr"] / (factor or 1)  # a recipe's too
        scalars: dict[str, Tensor | float] = {"global_step": step, "lr": rate}
        if self._option("slow_keys"):
            scalars["slow_lr"] = rate * self._slow_factor()
        scalars |= {f"loss/{name}": loss for name, loss in self.last_losses.items()}
        return scalars | {name: self.average(value) for name, value in self._logged().items()}

    def evaluate_batch(self, batch: Any) -> Mapping[str, Tensor]:
        """Every loss as "loss/<name>", their sum as "loss", and the scalars of `log_ops`."""
        with self._separate_ops(mutes_log=False):
            losses = self._all_losses(batch)
            total = torch.stack([loss.reshape(()) for loss in dict.fromkeys(losses.values())]).sum()
            named = {f"loss/{name}": loss.reshape(()) for name, loss in losses.items()}
            return {"loss": total, **named, **self._logged()}

    def get_network(self) -> nn.Module:
        return self.model

    def import_tf_checkpoint(
        self, path: StrPath, batch: Any = None, **options: Any
    ) -> "LoadReport":
        if isinstance(batch, ForwardInputs):
            if options.get("optimizer", ...) is None:  # the weights need only `forward`
                options, batch = {"example_inputs": self.example_inputs(batch), **options}, None
            else:
                batch = tuple(batch)
        self.ensure_built(lambda: batch)
        with self._separate_ops():
            self.tf_report = import_run(
                self,
                path,
                batch,
                options,
                all_losses=self._all_losses,
                unrestored=self._left_out("restore"),
                unsaved=self._left_out("checkpoint"),
                has_stage="stages" in self.config,
            )
        self._after_restoring()
        return self.tf_report

    def configure_callbacks(self) -> Sequence[Callback]:
        self._refuse_retraining_in(run_folder(self, self.root))
        own = make_callbacks(self, self._settings, self.root, self._images)
        return [*super().configure_callbacks(), *own]

    def on_train_start(self) -> None:
        # Only now is the length of an epoch known, and with it where `num_epochs` ends.
        if (last := self._num_steps()) is None and self._settings.num_epochs:
            warnings.warn(
                "num_epochs has no effect, since the input has no length. Give num_steps.",
                TorchportWarning,
                stacklevel=2,
            )
        elif last is not None and self.global_step >= last:
            self.request_stop()

    # Where the four trainers differ.

    def _read_losses(self, losses: Any) -> dict[str, KeyedLoss]:
        checked = check_losses(losses, "The result of make_losses")
        return {key: KeyedLoss(key, loss) for key, loss in checked.items()}

    def _rate_factor(self, entry: KeyedLoss) -> float:
        return self._slow_factor() if entry.key in self._option("slow_keys", ()) else 1.0

    def _plan_turns(self) -> None:
        """Called once the optimizers' names are known."""

    def _turn_at(self, step: int) -> Sequence[str]:
        return list(self._keys)

    # The parts of a step.

    def _keyed_losses(self, batch: Any) -> dict[str, KeyedLoss]:
        return self._read_losses(self.make_losses(self._with_step(batch)))

    def _with_step(self, batch: Any) -> Any:
        if isinstance(batch, MutableMapping):
            batch = copy.copy(batch)
            batch["global_step"] = self.global_step
        return batch

    def _compute(self, keyed: Mapping[str, KeyedLoss]) -> dict[str, Tensor]:
        values = distinct_values(keyed)
        if values and (penalty := regularization_loss(self.model)) is not None:
            values = {loss: value + penalty for loss, value in values.items()}
            self.fit_state.penalty = penalty if self.fit_state.on_outputs else None
        return {name: values[entry.loss] for name, entry in keyed.items()}

    def _all_losses(self, batch: Any) -> dict[str, Tensor]:
        with differentiable(batch) as batch:
            return self._compute(self._keyed_losses(batch))

    def _take_turn(self, batch: Any) -> dict[str, Tensor]:
        keyed = self._keyed_losses(batch)
        if keyed.keys() != self._keys.keys():
            raise ConfigError(
                f"make_losses returned {list(keyed)} at step {self.global_step}, but "
                f"{list(self._keys)} at first. Return every key each time; a loss given as a "
                "function is computed only on its turn."
            )
        losses = self._compute({name: keyed[name] for name in self._turn_at(self.global_step)})
        for name, loss in losses.items():
            if name not in self._checked or not loss.requires_grad:
                check_reaches(name, loss, trainable(self.named_optimizers[name]))
                self._checked.add(name)
        return losses

    def _take_step_zero(self, batch: Any) -> dict[str, Tensor]:
        if self._has_run_once:  # the step accumulates several batches
            return {}
        self._has_run_once = True
        with torch.no_grad():
            self.run_once(self._with_step(batch))
            if self.trainer.world_size > 1 and type(self).run_once is not BaseTrainer.run_once:
                for tensor in (*self.model.parameters(), *self.model.buffers()):
                    own = (
                        tensor.clone() if self.trainer.is_global_zero else torch.zeros_like(tensor)
                    )
                    tensor.copy_(all_sum(self.trainer, own))
        with preserve_state(self, weights=False), torch.enable_grad():
            self._keyed_losses(batch)  # to have something to log
            ops = dict(self.log_ops), dict(self.img_ops)
        self.log_ops, self.img_ops = ops
        return {}

    def _option(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, self.config.get(name, default))

    def _slow_factor(self) -> float:
        return check_setting("slow_factor", as_number(self._option("slow_factor")))

    def _num_steps(self) -> int | None:
        settings = self._settings
        if settings.num_steps is None and settings.num_epochs and self.steps_per_epoch:
            return math.ceil(settings.num_epochs * self.steps_per_epoch)
        return settings.num_steps

"""`StepLogic`: the half of a `StepModule` that says what a step computes, and holds the run."""

import copy
from collections.abc import Callable, Mapping
from inspect import isfunction
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport.data.batches import to_tensors
from torchport.nn import regularization_loss
from torchport.nn.batch_statistics import without_peers
from torchport.runtime.config import RunConfig
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.divergence import Divergence
from torchport.runtime.fit_state import FitState
from torchport.runtime.optimizer_state import NumericSettings, following, numeric_settings
from torchport.runtime.progress import RunProgress
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.torch_utils.trees import tensors

if TYPE_CHECKING:
    from torchport.export import ExportReport
    from torchport.migrate import LoadReport

# A key is a tag, or (folder, tag) for a TensorBoard run in a subfolder.
Scalars = Mapping[Any, Tensor | float]


class StepLogic(LightningModule):
    """All that the runtime asks of a module. `StepModule` adds Lightning's hooks to it."""

    loss_reduction: Literal["mean", "sum"] = "mean"
    tolerates_nan: ClassVar[bool] = False  # the front end deals with a NaN loss itself
    skips_nan: ClassVar[bool] = False  # evaluation leaves out a metric's NaN batches

    def __init__(self) -> None:
        super().__init__()
        self.run_progress = RunProgress()
        self.fit_state = FitState()
        self.divergence = Divergence()
        self.engine_settings: tuple[Path | None, RunConfig] | None = None
        self.steps_per_epoch: int | None = None
        self.last_evaluation: dict[str, Any] = {}
        self._named_optimizers: dict[str, Optimizer] | None = None
        self._first_settings: NumericSettings = []
        self._is_built = self._is_started = False

    # What a step computes.

    def build(self, batch: Any) -> None:
        """Make lazy layers and check the data. Called once, before optimizers and restoring."""

    def create_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name, in the order in which TensorFlow created them."""
        raise NotImplementedError

    def compute_losses(self, batch: Any) -> Mapping[str, Tensor]:
        """The loss of each optimizer whose turn it is; none makes an idle step.

        All gradients are taken before any update. Names that share a tensor share a backward pass.
        """
        raise NotImplementedError

    def learning_rates(self, step: int) -> Mapping[str, float]:
        """Rates to set before the step that follows `step` complete ones, by optimizer."""
        return {}

    def rate_factors(self) -> Mapping[str, float]:
        """The multiple of a recipe's learning rate that each optimizer takes, where it is not 1."""
        return {}

    def schedule_step(self, step: int) -> int:
        """The step that the optimizers' own schedules see."""
        return step

    def warm_start(self, get_batch: Callable[[], Any]) -> None:
        """Load first weights. Called once, after `build`, if there is nothing to resume from."""

    def adapt_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Edit a native checkpoint before an Engine checks that it fits, to restore only a part."""

    def last_step(self) -> int | None:
        """The step at which training ends by itself."""
        return None

    def after_step(self) -> None:
        """Called after the update, once `global_step` counts it."""

    def summaries(self) -> Scalars:
        """Scalars for TensorBoard besides the loss. All ranks are asked, at the interval only."""
        return {}

    def evaluate_batch(self, batch: Any) -> Mapping[str, Tensor]:
        """Means over the batch, such as the loss. Also updates `evaluation_metrics`."""
        raise NotImplementedError(f"{type(self).__name__} does not define evaluate_batch.")

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        """Metrics that the runtime resets before an evaluation and computes after it."""
        return {}

    def predict_batch(self, batch: Any) -> Any:
        return self.prediction_module()(*self.example_inputs(batch))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The network's `forward`, which Lightning calls with an `example_input_array`."""
        network = self.get_network()
        return super().forward(*args, **kwargs) if network is self else network(*args, **kwargs)

    def get_network(self) -> nn.Module:
        """The module that recipes and TensorFlow checkpoints name their parameters in."""
        return self

    def prediction_module(self) -> nn.Module:
        """A module whose `forward` is the prediction path, for export."""
        return self.get_network()

    def teach(self, *inputs: Any, **named: Any) -> Any:
        """The outputs that a student of this module is to learn."""
        return self(*inputs, **named)

    def logits_to_distill(self, outputs: Any) -> Any:
        """Its network's outputs, or a teacher's, with a logit for each class."""
        return outputs

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of the network's `forward` for this batch."""
        return (batch[0] if isinstance(batch, tuple | list) else batch,)

    def batch_of(self, example_inputs: Any) -> Any:
        """A batch without labels for these arguments: the inverse of `example_inputs`."""
        is_one = isinstance(example_inputs, tuple | list) and len(example_inputs) == 1
        return (example_inputs[0] if is_one else example_inputs, None)

    def import_tf_checkpoint(
        self, path: StrPath, batch: Any = None, **options: Any
    ) -> "LoadReport":
        """Carry on from a TensorFlow run: its weights, slots, step and masks.

        Args:
            path: The checkpoint or its folder.
            batch: A batch, which shows the order of the layers and of a flatten.
            **options: For `load_tf_checkpoint`, such as `name_map`.
        """
        from torchport.migrate import load_tf_checkpoint

        if batch is not None:
            self.ensure_built(lambda: batch)
            options.setdefault("example_inputs", self.example_inputs(batch))
        options.setdefault("optimizer", list(self.named_optimizers.values()) or None)
        report = load_tf_checkpoint(self.get_network(), path, **options)
        self.global_step, self.tf_import = report.global_step or 0, report.carried()
        self.run_progress.optimizer_states = self.run_progress.scheduler_states = []
        self._is_started = True
        return report

    # What the runtime gives.

    @property
    def global_step(self) -> int:
        """Steps that are complete, those of the runs before this one included."""
        return self.run_progress.step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self.run_progress.step = step

    @property
    def tf_import(self) -> dict[str, Any] | None:
        """`LoadReport.carried()` of the TensorFlow checkpoint that this run came from."""
        return self.run_progress.tf_import

    @tf_import.setter
    def tf_import(self, carried: dict[str, Any] | None) -> None:
        self.run_progress.tf_import = carried

    @property
    def last_loss(self) -> Tensor | None:
        return self.run_progress.loss

    @property
    def last_losses(self) -> dict[str, Tensor]:
        return self.run_progress.losses

    @property
    def named_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers. They are made on first use and last from one `fit` to the next."""
        if self._named_optimizers is None:
            self._named_optimizers = self.create_optimizers()
            self._first_settings = numeric_settings(self._named_optimizers.values())
        return self._named_optimizers

    @named_optimizers.setter
    def named_optimizers(self, optimizers: dict[str, Optimizer]) -> None:
        self._named_optimizers, self._first_settings = optimizers, []

    def reset_optimizers(self) -> None:
        """Drop the optimizers and their state; the next use makes new ones."""
        self._named_optimizers = None
        self.run_progress.optimizer_states = self.run_progress.scheduler_states = []

    def ensure_built(self, get_batch: Callable[[], Any]) -> None:
        """Call `build` unless that is done. The batch is fetched only if it is needed."""
        if not self._is_built and type(self).build is not StepLogic.build:
            batch = get_batch()
            if batch is not None:
                with without_peers():  # it is still on the CPU, whose tensors NCCL refuses
                    self.build(batch)
                self._is_built = True

    def ensure_started(self, get_batch: Callable[[], Any]) -> None:
        """Call `warm_start`, unless the module has been loaded or trained."""
        if not (self._is_started or self.global_step):
            self.warm_start(get_batch)
        self._is_started = True

    def regularized(self, loss: Tensor, *penalties: Tensor) -> Tensor:
        """`loss` plus `penalties` and those of the network's regularizers.

        They count once in a step, also where the losses of its batches are summed.
        """
        if not self.fit_state.counts_penalties:
            return loss
        own = regularization_loss(self.get_network())
        total = sum(penalties, loss if own is None else loss + own)
        if self.fit_state.on_outputs is not None and total is not loss:
            self.fit_state.penalty = sum(penalties, torch.zeros_like(loss) if own is None else own)
        return total

    def average(self, tensor: Tensor) -> Tensor:
        """The mean over ranks, while training. Every rank must call it."""
        if not self.fit_state.is_running or self.trainer.world_size == 1:
            return tensor
        return all_sum(self.trainer, tensor.detach().clone()) / self.trainer.world_size

    def request_stop(self) -> None:
        """End training after the present step. Every rank must call it at the same step."""
        self.trainer.should_stop = True

    def continue_from(self, other: "StepLogic") -> None:
        """Take over another module's step, position in the input and random state."""
        self.run_progress = other.run_progress
        other.run_progress = copy.copy(other.run_progress)
        self._is_started = True

    def export(self, path: StrPath, example_inputs: Any = None, **options: Any) -> "ExportReport":
        """Write the prediction path as ONNX. The options are those of `export_onnx`."""
        from torchport.export import export_onnx

        # Lightning's "true" precisions cast the weights, and then each batch as it comes.
        given = {leaf.dtype for leaf in tensors(to_tensors(example_inputs))}
        is_cast = self.dtype != torch.float32 and self.dtype not in given
        module = copy.deepcopy(self).float() if is_cast else self
        return export_onnx(module, path, example_inputs, **options)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with following(self, (self._named_optimizers or {}).values()):
            super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value  # Lightning names each hook that it calls, 40 times a step
            return
        # torch would register the layer, and `self.<name>` would still find the method.
        if isinstance(value, nn.Module | nn.Parameter) and isfunction(
            getattr(type(self), name, None)
        ):
            raise ConfigError(
                f"{type(self).__name__} has a method called {name!r}. Give the layer another name."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "fit_state": FitState()}


def overrides(module: LightningModule, hook: str) -> bool:
    """Whether the user, and neither torchport nor Lightning, has defined this hook."""
    package = getattr(type(module), hook).__module__.partition(".")[0]
    return hook in vars(module) or package not in ("torchport", "lightning")


def network_of(module: nn.Module) -> nn.Module:
    """The module in which recipes and masks name their parameters."""
    return module.get_network() if isinstance(module, StepLogic) else module

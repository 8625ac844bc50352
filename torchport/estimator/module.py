"""`EstimatorModule`: SparseML's `EstimatorModelFn` as a LightningModule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport import optim
from torchport.data.batches import detach_arrays
from torchport.estimator.features import keyword_features
from torchport.estimator.training_metrics import TrainingMetrics
from torchport.estimator.warm_start import warm_start
from torchport.recipes import RecipeCallback
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.metric_state import on_device
from torchport.runtime.front_end import FrontEnd
from torchport.runtime.logic import Scalars
from torchport.runtime.predictions import PredictionPath
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, read_text
from torchport_compat.paths import as_path, is_file
from torchport_compat.recipes import Recipe
from torchport_compat.torch_utils.binding import forward_signature
from torchport_compat.torch_utils.state import dry_run, has_lazy_layers
from torchport_compat.torch_utils.wrappers import unwrap

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


class EstimatorModule(FrontEnd):
    """A network with its loss, metrics, predictions, optimizer and recipe.

    Subclasses give `create_loss`, and may override the other `create_*` methods. A batch is
    `(features, labels)`, or a dictionary that holds both; see `label_key`. The network gets the
    features as its one argument, or as several if they are a tuple, or a dictionary whose keys name
    its parameters. Labels and the network's outputs may be dictionaries too.

    Args:
        model: The network.
        optimizer: A name for `torchport.optim.create`, or a function from parameters to one.
            It may return a list or a dictionary of several, which all minimize the loss.
        optimizer_params: Its keyword arguments, such as `learning_rate`.
        recipe_path: A SparseML or native recipe.
        steps_per_epoch: What the recipe's epochs mean. By default, the input's length.
        keep_learning_rate: Ignore the recipe's rates, as SparseML did.
        teacher: For a recipe that distills: a module, a checkpoint, or "disable".
        recipe_options: More arguments for `RecipeCallback`, such as `variables`.
        sparse_transfer_learn: Keep the weights that start at zero at zero.
        checkpoint_path: A TensorFlow or native checkpoint whose weights start a new run.
        base_name_scope: Take only the weights under this scope, or this submodule, from it.
        eval_every_n_steps: Training metrics are written and reset at multiples of this step.
        logs_dir: Where they are written. By default, with the run's other summaries.

    Example:
        >>> class Regressor(EstimatorModule):
        ...     def create_loss(self, net_outputs, labels):
        ...         return (net_outputs - labels).square().mean()
        >>> estimator = torchport.Estimator(Regressor(nn.Linear(2, 2)))
        >>> estimator.train([(torch.eye(2), torch.eye(2))], steps=3).module.global_step
        3
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        optimizer: str | Callable[..., Optimizer] | Callable[..., Optimizers] = "AdamOptimizer",
        optimizer_params: Mapping[str, Any] | None = None,
        recipe_path: StrPath | Recipe | None = None,
        steps_per_epoch: int | None = None,
        keep_learning_rate: bool = False,
        teacher: nn.Module | StrPath | None = None,
        recipe_options: Mapping[str, Any] | None = None,
        sparse_transfer_learn: bool = False,
        checkpoint_path: StrPath | None = None,
        base_name_scope: str | None = None,
        eval_every_n_steps: int = 100,
        logs_dir: StrPath | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be an nn.Module, not a {type(model).__name__}.")
        if isinstance(optimizer, str):
            optim.optimizer_class(optimizer)  # refuses an unknown name now, not at the first step
        elif not callable(optimizer):
            raise ConfigError(
                "optimizer must be a name, or a function from parameters to an optimizer. "
                "For a ready-made one, pass `lambda parameters: optimizer`."
            )
        self.model = model
        self.optimizer, self.optimizer_params = optimizer, dict(optimizer_params or {})
        self.checkpoint_path, self.base_name_scope = checkpoint_path, base_name_scope
        self.recipe_callback: RecipeCallback | None = None
        if recipe_path is not None or sparse_transfer_learn or teacher is not None:
            self.recipe_callback = RecipeCallback(
                recipe_path,
                steps_per_epoch=steps_per_epoch,
                keep_learning_rate=keep_learning_rate,
                sparse_transfer_learn=sparse_transfer_learn,
                **{"teacher": teacher, **(recipe_options or {})},
            )
        saved_recipe = self._arguments.get("recipe_path")
        if isinstance(saved_recipe, str) and is_file(as_path(saved_recipe)):
            self._arguments["recipe_path"] = read_text(saved_recipe) + "\n"  # the file may move
        self._keywords: dict[tuple[str, ...], list[str]] = {}  # by the features' keys
        window = count("eval_every_n_steps", eval_every_n_steps)
        self._training = TrainingMetrics(self.training_metrics, window, logs_dir)
        # In a plain dictionary, which keeps them out of checkpoints and of DDP's broadcasts.
        self._metrics: dict[str, Mapping[str, Metric]] = {}

    def create_predictions(self, net_outputs: Any) -> Any:
        """What `predict` yields and ONNX returns, as a dictionary of tensors."""
        return net_outputs if isinstance(net_outputs, Mapping) else {"net_outputs": net_outputs}

    def create_loss(self, net_outputs: Any, labels: Any) -> Tensor:
        """The batch's mean loss. The penalties of regularizers are added to it."""
        raise NotImplementedError(f"{type(self).__name__} must define create_loss.")

    def create_metrics(self) -> Mapping[str, Metric]:
        """New torchmetrics by name. Training and evaluation each ask for a set of their own."""
        return {}

    def update_metrics(self, metrics: Mapping[str, Metric], net_outputs: Any, labels: Any) -> None:
        """Show a batch to the metrics. Override this to pick from dictionaries."""
        for metric in metrics.values():
            metric.update(net_outputs, labels)

    def create_optimizer(self) -> Optimizers:
        """The optimizer, or several in the order in which TensorFlow made them."""
        parameters: Iterable[nn.Parameter] = self.parameters()
        if isinstance(self.optimizer, str):
            return optim.create(self.optimizer, parameters, **self.optimizer_params)
        return self.optimizer(parameters, **self.optimizer_params)

    def get_network(self) -> nn.Module:
        return self.model

    def example_inputs(self, batch: Any) -> Any:
        """The network's arguments: a tuple, or a dictionary if some can only be keywords."""
        args, kwargs = self._network_arguments(batch)
        if not kwargs:
            return args
        bound = forward_signature(unwrap(self._called())).bind(**kwargs)
        bound.apply_defaults()
        return kwargs if bound.kwargs.keys() & kwargs.keys() else bound.args

    def build(self, batch: Any) -> None:
        with dry_run(self):
            self._outputs(batch)

    def ensure_built(self, get_batch: Callable[[], Any]) -> None:
        if has_lazy_layers(self) or type(self).build is not EstimatorModule.build:
            super().ensure_built(get_batch)

    def warm_start(self, get_batch: Callable[[], Any]) -> None:
        if self.checkpoint_path is not None:
            warm_start(self, self.checkpoint_path, get_batch(), scope=self.base_name_scope)

    def create_optimizers(self) -> dict[str, Optimizer]:
        made = self.create_optimizer()
        if not isinstance(made, Mapping):
            listed = made if isinstance(made, Sequence) else [made]
            made = {f"optimizer_{i}" if i else "optimizer": each for i, each in enumerate(listed)}
        if not made or not all(isinstance(each, Optimizer) for each in made.values()):
            raise ConfigError(
                "The optimizer must be an Optimizer, or a list or a dictionary of at least one, "
                f"not {list(made.values())}."
            )
        return dict(made)

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        net_outputs, labels, loss = self._run(batch)
        metrics = self.training_metrics()
        if metrics and not self.fit_state.is_filler:
            self.update_metrics(metrics, detach_arrays(net_outputs), labels)
        return dict.fromkeys(self.named_optimizers, loss)

    def summaries(self) -> Scalars:
        rates = {name: each.param_groups[0]["lr"] for name, each in self.named_optimizers.items()}
        by_name = {f"learning_rate/{name}": rate for name, rate in rates.items()}
        return {"learning_rate": next(iter(rates.values())), **(by_name if len(rates) > 1 else {})}

    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        net_outputs, labels, loss = self._run(batch)
        self.update_metrics(self.evaluation_metrics(), net_outputs, labels)
        return {"loss": loss}

    def training_metrics(self) -> Mapping[str, Metric]:
        """The metrics of the training batches since the last multiple of `eval_every_n_steps`."""
        return self._metrics_for("train")

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        return self._metrics_for("eval")

    def predict_batch(self, batch: Any) -> Any:
        return self.create_predictions(self._outputs(batch))

    def prediction_module(self) -> nn.Module:
        @wraps(self.model.forward)
        def predict(*args: Any, **kwargs: Any) -> Any:
            return self.create_predictions(self(*args, **kwargs))

        return PredictionPath(predict, owner=self)

    def configure_callbacks(self) -> Sequence[Callback]:
        recipe = [self.recipe_callback] if self.recipe_callback else []
        if recipe and any(
            isinstance(callback, RecipeCallback) and callback is not self.recipe_callback
            for callback in lightning_internals.callbacks(self.trainer)
        ):
            raise ConfigError("Give the recipe as recipe_path or as a RecipeCallback, not both.")
        return [*recipe, self._training, *super().configure_callbacks()]

    def _called(self) -> nn.Module:
        """The module whose `forward` says what the features are called."""
        return self.model if type(self).forward is EstimatorModule.forward else self

    def _network_arguments(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (features,) = super().example_inputs(self._as_pair(batch))
        if not isinstance(features, Mapping):
            return tuple(features) if isinstance(features, tuple | list) else (features,), {}
        if (keys := tuple(features)) not in self._keywords:
            names = keyword_features(self._called(), features)
            self._keywords[keys] = names
        keywords = {name: features[name] for name in self._keywords[keys]}
        return () if keywords else (features,), keywords

    def _outputs(self, batch: Any) -> Any:
        inputs = self.example_inputs(batch)
        return self(**inputs) if isinstance(inputs, Mapping) else self(*inputs)

    def _runs_with_labels(self) -> bool:
        reads_own_batches = type(self).compute_losses is not EstimatorModule.compute_losses
        return not reads_own_batches and super()._runs_with_labels()

    def _run(self, batch: Any) -> tuple[Any, Any, Tensor]:
        features, labels = self._features_and_labels(batch)
        net_outputs = self._outputs((features, labels))
        return net_outputs, labels, self.regularized(self.create_loss(net_outputs, labels))

    def _metrics_for(self, mode: str) -> Mapping[str, Metric]:
        if mode not in self._metrics:
            # Copies, in case `create_metrics` hands out the same objects twice.
            self._metrics[mode] = {n: m.clone() for n, m in self.create_metrics().items()}
        return on_device(self._metrics[mode], self.device)

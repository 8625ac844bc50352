"""`Estimator`: `tf.estimator.Estimator` over a model directory."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torchport.estimator.warm_start import warm_start
from torchport.runtime import Engine, RunConfig, StepModule
from torchport.runtime.base_estimator import BaseEstimator
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

if TYPE_CHECKING:
    from torchport.migrate import LoadReport


class Estimator(BaseEstimator):
    """Trains, evaluates and exports a module, keeping its state in `model_dir`.

    Each call starts from the newest native checkpoint there. If the folder holds only a TensorFlow
    run, it starts from that run's weights, slots, step and masks, and leaves its files alone.
    An `input_fn` returns a DataLoader or an iterable of `(features, labels)`, batched per process.

    Args:
        module: An `EstimatorModule`, or another of torchport's modules.
        model_dir: The run's folder. With None, nothing is written.
        config: A RunConfig, or a dictionary or file of its settings.
        warm_start_from: A checkpoint of either kind whose weights start a new run.
        name_map: Rules for TensorFlow variables that cannot be matched without them.
        tf_options: More arguments for `load_tf_checkpoint`.

    Example:
        >>> module = torchport.ClassificationEstimatorModule(nn.Linear(2, 2), metrics=["accuracy"])
        >>> input_fn = torchport.array_input_fn(torch.eye(2), torch.tensor([0, 1]))
        >>> estimator = Estimator(module, "run").train(input_fn, max_steps=3)
        >>> list(estimator.evaluate(input_fn))
        ['loss', 'accuracy', 'global_step']
    """

    def __init__(
        self,
        module: StepModule,
        model_dir: StrPath | None = None,
        config: RunConfig | Mapping[str, Any] | StrPath | None = None,
        *,
        warm_start_from: StrPath | None = None,
        name_map: Any = None,
        tf_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(module, StepModule):
            raise ConfigError(
                f"Estimator takes an EstimatorModule, not a {type(module).__name__}. "
                "Wrap a classifier as ClassificationEstimatorModule(network)."
            )
        options = {**({} if name_map is None else {"name_map": name_map}), **(tf_options or {})}
        start = partial(warm_start, module, warm_start_from, **options) if warm_start_from else None
        self.module = module
        self._engine = Engine(module, model_dir, config, warm_start=start, tf_options=options)

    @property
    def load_report(self) -> "LoadReport | None":
        """What mapped to what, once a call has loaded a TensorFlow run."""
        return self._engine.files.tf_report

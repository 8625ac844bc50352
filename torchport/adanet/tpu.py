"""The search on XLA devices."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torchport.adanet.estimator import Estimator
from torchport.adanet.iteration import Iteration
from torchport.adanet.subnetwork import Generator
from torchport.data.sharding import InputFn
from torchport.heads import Head
from torchport.runtime import Engine, RunConfig
from torchport.runtime.base_estimator import Purpose
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath


class TPUEstimator(Estimator):
    """An `Estimator` that trains and evaluates on XLA, and selects and predicts on the CPU.

    An `input_fn` that has an argument called `params` receives a dictionary whose "batch_size" is
    that of one shard. Summaries stay on the device between intervals.

    Args:
        head: The task.
        subnetwork_generator: Proposes each iteration's subnetworks.
        max_iteration_steps: The steps in one iteration.
        use_tpu: With False, `config` is left as it is, and the results are those of `Estimator`.
        train_batch_size: The examples in one step, over all shards.
        eval_batch_size: The same for evaluation and selection. By default, `train_batch_size`.
        predict_batch_size: The same for prediction. By default, `eval_batch_size`.
        params: More entries for `input_fn`'s `params`.
        config: Its `devices` and `num_nodes` give the number of shards.
        **options: Those of `Estimator`.

    Example:
        >>> from torchport import adanet
        >>> def input_fn(params):
        ...     return [(torch.ones(params["batch_size"], 3), torch.ones(params["batch_size"], 1))]
        >>> generator = adanet.simple_dnn.Generator(optimizer=torch.optim.Adam, layer_size=4)
        >>> head = adanet.RegressionHead()
        >>> estimator = TPUEstimator(
        ...     head, generator, 2, use_tpu=False, train_batch_size=2, verbose=False
        ... )
        >>> estimator.train(input_fn, max_steps=2).module.global_step
        2
    """

    def __init__(
        self,
        head: Head,
        subnetwork_generator: Generator,
        max_iteration_steps: int,
        *,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        params: Mapping[str, Any] | None = None,
        config: RunConfig | Mapping[str, Any] | StrPath | None = None,
        **options: Any,
    ) -> None:
        config = RunConfig.load(config)
        self.use_tpu, self.params = use_tpu, dict(params or {})
        if "batch_size" in self.params:
            raise ConfigError("Give train_batch_size in place of params['batch_size'].")
        if use_tpu and train_batch_size is None:
            raise ConfigError("TPUEstimator needs train_batch_size, unless use_tpu is False.")
        if eval_batch_size is None:
            eval_batch_size = train_batch_size
        if predict_batch_size is None:
            predict_batch_size = eval_batch_size
        on_host = config.replace(accelerator="cpu", devices=1, num_nodes=1, strategy="auto")
        self._host_config = on_host if use_tpu else config
        self._batch_sizes: dict[Purpose, int | None] = {
            "train": _per_shard("train_batch_size", train_batch_size, config),
            "evaluate": _per_shard("eval_batch_size", eval_batch_size, config),
            "select": _per_shard("eval_batch_size", eval_batch_size, self._host_config),
            "predict": _per_shard("predict_batch_size", predict_batch_size, on_host),
        }
        config = config.replace(accelerator="xla") if use_tpu else config
        super().__init__(head, subnetwork_generator, max_iteration_steps, config=config, **options)

    def _host_engine(self, iteration: Iteration) -> Engine:
        return Engine(iteration, None, self._host_config)

    def _bound(self, input_fn: InputFn, purpose: Purpose) -> InputFn:
        if not callable(input_fn) or "params" not in inspect.signature(input_fn).parameters:
            return input_fn
        size = self._batch_sizes[purpose]
        arguments = {"params": self.params | ({"batch_size": size} if size else {})}
        return partial(input_fn, **arguments)


def _per_shard(name: str, batch_size: int | None, config: RunConfig) -> int | None:
    if batch_size is None:
        return None
    batch_size = count(name, batch_size)
    if isinstance(config.devices, str):
        raise ConfigError(f"To divide {name} among the shards, give devices as a number.")
    devices = config.devices if isinstance(config.devices, int) else len(config.devices)
    shards = devices * config.num_nodes
    if batch_size % shards:
        raise ConfigError(f"{name} is {batch_size}. Make it a multiple of the {shards} shards.")
    return batch_size // shards

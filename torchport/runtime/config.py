"""`RunConfig`: where a run trains, and how often it saves and reports."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

from lightning.pytorch import Trainer

from torchport_compat.checks import count, optional_amount, optional_count, switch
from torchport_compat.documents import read_settings
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.files import StrPath

# Settings of Lightning's and TensorFlow's that would fight the runtime, and what replaces them.
_TAKEN_OVER = {
    "max_steps": "pass max_steps to train",
    "max_epochs": "pass the length of the run to train or fit",
    "enable_checkpointing": "checkpoints follow model_dir and save_checkpoints_steps",
    "default_root_dir": "pass model_dir to the estimator",
    "model_dir": "pass it to the estimator",
    "session_config": "set threads and inter_op_threads",
    "train_distribute": "set devices and num_nodes",
    "use_distributed_sampler": "the runtime shards every input itself",
    "limit_train_batches": "pass steps to train, or shorten the input",
    "limit_val_batches": "pass steps to evaluate",
    "overfit_batches": "shorten the input",
    "fast_dev_run": "pass steps=1 to train",
}


class RunConfig:
    """The settings of a run. The default trains in this process, on the CPU.

    Names are tf.estimator's where it has one, and Lightning's otherwise.

    Args:
        accelerator: "cpu", "gpu", "xla", "auto" or a Lightning accelerator.
        devices: Processes per node, or a list of device indices. Batch sizes are per process.
        num_nodes: Machines, each started by `torchrun` or a cluster's scheduler.
        precision: A Lightning precision, such as "bf16-mixed".
        seed: Seeds dropout and the input's order. Weights are drawn before the run starts.
        threads: Intra-op threads per process. By default, processes share torch's setting.
        inter_op_threads: Inter-op threads. torch lets a process set this once.
        gradient_clip_val: Clips each optimizer's gradients, after they are averaged.
        gradient_clip_algorithm: "norm" (as `tf.clip_by_global_norm`) or "value".
        accumulate_grad_batches: Batches per process that make one step.
        sync_batchnorm: Normalize with the statistics of all processes' batches together.
        compile: Run the network through `torch.compile`; a mapping gives its options.
        channels_last: Train 2-D convolutions in channels-last memory on a CPU. It is faster,
            and changes nothing but the rounding.
        save_checkpoints_steps: Save at multiples of this step.
        save_checkpoints_secs: Save this often. 600 if neither interval is given.
        keep_checkpoint_max: Checkpoints to keep; None or 0 keeps all.
        save_summary_steps: Write TensorBoard summaries this often; None or 0 never does.
        log_step_count_steps: Log the loss and `global_step/sec` this often; None or 0 never does.
        log_step_count_secs: The same by time, in place of the step interval.
        resume_input: Whether a resumed run returns to its position in the input. False starts the
            input from its beginning, as TensorFlow did.
        enable_progress_bar: Show a bar of steps when standard error is a terminal.
        keep_freed_memory: Have glibc keep up to 1 GiB of freed memory for the rest of the process,
            which speeds up evaluation and prediction with large activations on a CPU.
        **trainer_options: Passed to `lightning.Trainer`.

    Example:
        >>> RunConfig(devices=2, save_checkpoints_steps=500).keep_checkpoint_max
        5
    """

    def __init__(
        self,
        *,
        accelerator: Any = "cpu",
        devices: int | str | list[int] = 1,
        num_nodes: int = 1,
        precision: str | int = "32-true",
        seed: int | None = None,
        threads: int | None = None,
        inter_op_threads: int | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str = "norm",
        accumulate_grad_batches: int = 1,
        sync_batchnorm: bool = False,
        compile: bool | Mapping[str, Any] = False,
        channels_last: bool = True,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        keep_checkpoint_max: int | None = 5,
        save_summary_steps: int | None = 100,
        log_step_count_steps: int | None = 100,
        log_step_count_secs: float | None = None,
        resume_input: bool = True,
        enable_progress_bar: bool = True,
        keep_freed_memory: bool = False,
        **trainer_options: Any,
    ) -> None:
        self.accelerator = accelerator
        if isinstance(devices, str) and devices.isdecimal():  # as a command line gives it
            devices = int(devices)
        self.devices = devices if isinstance(devices, str | list) else count("devices", devices)
        self.num_nodes = count("num_nodes", num_nodes)
        self.precision = precision
        self.seed = optional_count("seed", trainer_options.pop("tf_random_seed", seed), least=0)
        self.threads = optional_count("threads", threads)
        self.inter_op_threads = optional_count("inter_op_threads", inter_op_threads)
        self.gradient_clip_val = optional_amount("gradient_clip_val", gradient_clip_val)
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.accumulate_grad_batches = count("accumulate_grad_batches", accumulate_grad_batches)
        self.sync_batchnorm = switch("sync_batchnorm", sync_batchnorm)
        self.compile = compile if isinstance(compile, Mapping) else switch("compile", compile)
        self.channels_last = switch("channels_last", channels_last)
        self.save_checkpoints_steps = optional_count(
            "save_checkpoints_steps", save_checkpoints_steps
        )
        self.save_checkpoints_secs = optional_amount("save_checkpoints_secs", save_checkpoints_secs)
        self.keep_checkpoint_max = optional_count("keep_checkpoint_max", keep_checkpoint_max, 0)
        self.save_summary_steps = optional_count("save_summary_steps", save_summary_steps, 0)
        self.log_step_count_steps = optional_count("log_step_count_steps", log_step_count_steps, 0)
        self.log_step_count_secs = optional_amount("log_step_count_secs", log_step_count_secs)
        self.resume_input = switch("resume_input", resume_input)
        self.enable_progress_bar = switch("enable_progress_bar", enable_progress_bar)
        self.keep_freed_memory = switch("keep_freed_memory", keep_freed_memory)
        self.trainer_options = trainer_options

        if gradient_clip_algorithm not in ("norm", "value"):
            raise ConfigError(
                f"gradient_clip_algorithm is 'norm' or 'value', not {gradient_clip_algorithm!r}."
            )
        if save_checkpoints_steps is not None and save_checkpoints_secs is not None:
            raise ConfigError("Give save_checkpoints_steps or save_checkpoints_secs, not both.")
        for name in trainer_options:
            _check_trainer_option(name)

    @classmethod
    def load(cls, source: "RunConfig | Mapping[str, Any] | StrPath | None") -> "RunConfig":
        """Make a RunConfig from a dictionary or a TOML, JSON or YAML file; None is the default."""
        if isinstance(source, RunConfig):
            return source
        if source is None or isinstance(source, Mapping):
            return cls(**{str(key): value for key, value in (source or {}).items()})
        settings = read_settings(source)
        try:
            return cls.load(settings)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        """The keyword arguments that make an equal RunConfig."""
        settings = dict(vars(self))
        options = settings.pop("trainer_options")
        return {**settings, **options}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. One checkpoint interval replaces the other."""
        intervals = dict.fromkeys(["save_checkpoints_steps", "save_checkpoints_secs"])
        cleared = intervals if intervals.keys() & changes else {}
        return type(self)(**{**self.to_dict(), **cleared, **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        usual = RunConfig().to_dict()
        changed = (f"{k}={v!r}" for k, v in self.to_dict().items() if usual.get(k, ...) != v)
        return f"RunConfig({', '.join(changed)})"


def _check_trainer_option(name: str) -> None:
    if name in _TAKEN_OVER:
        raise ConfigError(f"RunConfig does not take {name}: {_TAKEN_OVER[name]}.")
    known = inspect.signature(Trainer).parameters
    if name not in known:
        hint = suggest(name, [*inspect.signature(RunConfig).parameters, *known])
        raise ConfigError(f"Neither RunConfig nor lightning.Trainer has a setting {name!r}.{hint}")

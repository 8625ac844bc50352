"""Loading the user's module from whichever kind of checkpoint was given."""

from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from torchport.migrate import load_tf_checkpoint
from torchport.runtime.checkpointing.files import is_native, read_checkpoint
from torchport.runtime.checkpointing.model_dir import load_any
from torchport.runtime.checkpointing.partial import load_partial
from torchport.runtime.module import StepModule
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import local_file, model_path


def load_weights(
    module: nn.Module,
    path: StrPath,
    example_inputs: Any = None,
    *,
    optimizers: bool = False,
    **tf_options: Any,
) -> int | None:
    """Load a native checkpoint, a .safetensors file or TensorFlow's, and return its step if known.

    A plain network also loads from the checkpoint of a front end that held it.

    Args:
        module: A front end, or any other module.
        path: The file, or a model directory. Native checkpoints in one come before TensorFlow's.
        example_inputs: A tuple of `forward`'s arguments.
        optimizers: Also load the state of a front end's optimizers.
        **tf_options: For `load_tf_checkpoint`. Those that are None are left out.
    """
    tf_options = {name: value for name, value in tf_options.items() if value is not None}
    path = model_path(path)
    is_safetensors = path.suffix == ".safetensors"
    if tf_options and (is_safetensors or is_native(path)):
        raise ConfigError(
            f"{path} is not TensorFlow's, so there is nothing to map. Leave those options out."
        )
    if isinstance(module, StepModule):
        batch = None if example_inputs is None else module.batch_of(example_inputs)
        if not is_safetensors:
            load_any(module, path, lambda: batch, tf_options, optimizers=optimizers)
            return module.global_step
        module.ensure_built(lambda: batch)
    if is_safetensors:
        state, step = _read_safetensors(path)
    elif is_native(path):
        checkpoint = read_checkpoint(path, bare=True)
        state = checkpoint["state_dict"]
        step = checkpoint.get("torchport", {}).get("step", checkpoint.get("global_step"))
    else:
        report = load_tf_checkpoint(module, path, example_inputs=example_inputs, **tf_options)
        return report.global_step
    load_partial(module, state, path, strict=True)
    return step


def holds_torch_weights(path: StrPath) -> bool:
    """Whether `load_weights` takes `path` by its names, and so needs no example inputs."""
    return model_path(path).suffix == ".safetensors" or is_native(path)


def _read_safetensors(path: StrPath) -> tuple[dict[str, Any], int | None]:
    try:
        with local_file(path) as local, safe_open(local, framework="pt") as file:
            step = (file.metadata() or {}).get("global_step", "")
            state = {name: file.get_tensor(name) for name in list(file.keys())}
            return state, int(step) if step.isdecimal() else None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Check the file.") from error

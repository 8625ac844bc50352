"""Example inputs as a tuple of arguments."""

from typing import Any

from torch import nn

from torchport_compat.torch_utils.binding import as_tensors, bind_inputs


def positional_examples(module: nn.Module, examples: Any) -> tuple[Any, ...]:
    """The examples as a tuple of `forward`'s arguments, which a front end needs to build itself."""
    examples = as_tensors(examples, module, "cpu")
    if hasattr(module, "prediction_module"):  # a front end takes a dictionary as its features
        return examples if isinstance(examples, tuple) else (examples,)
    bound = bind_inputs(module, examples)
    bound.apply_defaults()
    return bound.args

"""A folder that `torchport translate` wrote, which needs no `--model` and no example inputs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open

from torchport.cli.examples import Shape, make_example
from torchport_compat.errors import ConfigError
from torchport_compat.printing import listed

if TYPE_CHECKING:
    from torch import nn

_WEIGHTS = "weights.safetensors"
_FREE_BATCH = 2
_FREE_SIZES = (32, 224)  # a deep network without padding needs the larger


@dataclass(frozen=True)
class TranslatedFolder:
    """The folder, and what its weights' file says about the arguments of `forward`.

    Attributes:
        inputs: The name, the dtype and the shape of each. What TensorFlow left free is None.
    """

    path: Path
    inputs: list[tuple[str, str, list[int | None] | None]]

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """None for any other path, so that a `model.py` beside other weights is never run."""
        if not isinstance(path, Path) or not (path / "model.py").is_file():
            return None
        try:
            with safe_open(path / _WEIGHTS, framework="numpy") as file:
                inputs = json.loads((file.metadata() or {})["torchport_inputs"])
            return cls(path, [(name, dtype, shape) for name, dtype, shape in inputs])
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            return None

    @property
    def has_training(self) -> bool:
        return (self.path / "training.py").is_file()

    def files(self, *, training: bool = False) -> tuple[str, str]:
        """The weights and the factory, of the network or of its Lightning module."""
        weights, source = ("training.ckpt", "training.py") if training else (_WEIGHTS, "model.py")
        return str(self.path / weights), f"{self.path / source}:load"

    def example_inputs(self, network: "nn.Module") -> tuple[Any, ...]:
        """Made-up arguments of the declared shapes, on which the network runs."""
        remedy = "Give an example of each input with --input-shape or --inputs."
        if unknown := [name for name, _, shape in self.inputs if shape is None]:
            raise ConfigError(f"TensorFlow did not save the shape of {listed(unknown)}. {remedy}")
        for size in _FREE_SIZES:
            shapes = [Shape(name, _filled(shape, size), kind) for name, kind, shape in self.inputs]
            examples = tuple(map(make_example, shapes))
            if not (fault := _fault(network, examples)):
                return examples
        tried = listed([f"{shape.name} {shape.sizes}" for shape in shapes])
        raise ConfigError(f"The network does not run on a made-up {tried} ({fault}). {remedy}")

    def takes_any_batch(self, network: "nn.Module", examples: tuple[Any, ...]) -> bool:
        """False if the graph declares a batch size, and the network fails at twice that."""
        import torch

        shape = self.inputs[0][2] if self.inputs else None
        if not shape or shape[0] is None:
            return True
        doubled = [torch.cat([x, x]) if x.shape[:1] == (shape[0],) else x for x in examples]
        return not _fault(network, doubled)

    def free_axes(self, names: Sequence[str] | None = None) -> dict[str, list[int]]:
        """The free axes of the inputs that have any besides the first, under these new names."""
        names = names or [name for name, _, _ in self.inputs]
        return {
            name: [axis for axis, size in enumerate(shape) if axis and size is None]
            for name, (_, _, shape) in zip(names, self.inputs, strict=False)
            if shape and None in shape[1:]
        }


def _fault(network: "nn.Module", arguments: Sequence[Any]) -> str:
    """Why the network does not run on these arguments, or nothing if it does."""
    import torch

    from torchport_compat.torch_utils.state import dry_run

    try:
        with dry_run(network, weights=False), torch.no_grad():
            network(*arguments)
    except (RuntimeError, IndexError, ValueError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


def _filled(shape: Sequence[int | None] | None, size: int) -> list[int]:
    return [n or (size if axis else _FREE_BATCH) for axis, n in enumerate(shape or ())]

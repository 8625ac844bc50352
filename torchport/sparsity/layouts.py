"""Viewing any weight as [..., inputs, outputs], in the order of TensorFlow or of PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchport_compat.mapping.transforms import Transform, shape_after, to_tensorflow, to_torch
from torchport_compat.recipes.modifiers import Side
from torchport_compat.torch_utils.torch_internals import ConvBase


@dataclass(frozen=True)
class Layout:
    """How to get between one parameter and the kernel that a pruner looks at.

    Attributes:
        shape: The parameter's shape.
        transform: What the checkpoint mapping did to the TensorFlow variable. It knows such things
            as the order of a dense layer's rows after a flatten.
        torch_axes: Without a transform, the parameter's shape as [outputs, inputs, ...], or as
            [inputs, multiplier, ...] if `is_depthwise`. None if it is [..., inputs, outputs].
        offset: Where the parameter begins in its variable, if it is only a part of one.
    """

    shape: torch.Size
    transform: Transform | None = None
    torch_axes: tuple[int, ...] | None = None
    is_depthwise: bool = False
    offset: int = 0

    @classmethod
    def of(
        cls, name: str, layer: nn.Module, side: Side, transform: Transform | None = None
    ) -> "Layout":
        """The layout on `side` of the parameter `name`, which `layer` holds."""
        attribute = name.rpartition(".")[2]
        shape = getattr(layer, attribute).shape
        if side == "tensorflow" and transform is not None:
            return cls._of_variable(shape, transform)
        if len(shape) < 2 or attribute in ("kernel", "recurrent_kernel"):
            return cls(shape)
        if side == "pytorch":
            return cls(shape, torch_axes=shape)
        if isinstance(layer, ConvBase):
            if not layer.transposed and layer.groups == layer.in_channels > 1:
                axes = (layer.groups, shape[0] // layer.groups, *shape[2:])
                return cls(shape, torch_axes=axes, is_depthwise=True)
        elif not isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
            return cls(shape)
        return cls(shape, torch_axes=shape)

    @classmethod
    def _of_variable(cls, shape: torch.Size, transform: Transform) -> "Layout":
        steps = list(transform["steps"])
        cut = max((index + 1 for index, step in enumerate(steps) if "slice" in step), default=0)
        part = {"shape": shape_after(tuple(transform["shape"]), steps[:cut]), "steps": steps[cut:]}
        return cls(shape, part, offset=steps[cut - 1]["slice"][1] if cut else 0)

    @property
    def kernel_shape(self) -> torch.Size:
        """The shape that `arrange` gives."""
        return self.arrange(torch.empty(self.shape, device="meta")).shape

    def arrange(self, weight: Tensor) -> Tensor:
        """`weight` as [..., inputs, outputs]."""
        if self.transform is not None:
            return to_tensorflow(weight, self.transform)
        if self.torch_axes is None:
            return weight
        return weight.reshape(self.torch_axes).movedim((0, 1), self._channel_axes)

    def restore(self, kernel: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        if self.transform is not None:
            return to_torch(kernel, self.transform)
        if self.torch_axes is None:
            return kernel
        return kernel.movedim(self._channel_axes, (0, 1)).reshape(self.shape)

    @property
    def _channel_axes(self) -> tuple[int, int]:
        return (-2, -1) if self.is_depthwise else (-1, -2)


def three_axes(kernel: Tensor) -> Tensor:
    """[..., inputs, outputs] as [kernel, inputs, outputs]. A vector is all outputs."""
    return kernel.reshape(-1, *(1, 1, *kernel.shape)[-2:])

"""What a layer's translation works with: its settings and weights, and making operations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torchport.translation.code import Code, code
from torchport.translation.inference import make
from torchport.translation.ir import Value, constant
from torchport.translation.keras.config import KerasLayer, Settings
from torchport.translation.keras.version import Version
from torchport.translation.layers import Layer, Source
from torchport.translation.lifting.context import expression
from torchport.translation.lifting.layout import channels_first, channels_last
from torchport.translation.lowering.table import Unsupported
from torchport.translation.normalize.sizes import dim
from torchport_compat.graph import Shape


@dataclass(eq=False)
class Tensor:
    """A value, with what Keras attaches to it.

    Attributes:
        mask: Which of its steps count.
        logits: If it comes straight from a softmax or a sigmoid, that name and what went in.
    """

    value: Value
    mask: Value | None = None
    logits: tuple[str, Value] | None = None


@dataclass
class Model:
    """What all the calls in a model share.

    Attributes:
        weights: Each layer's own variables, by name.
        scopes: What each layer is called in the graph.
        run: Calls a layer on arguments, as a wrapper calls the one that it holds.
        modules: The submodules so far, by layer and part and then by constructor, so that a layer
            that is called again uses the same.
    """

    version: Version
    weights: Mapping[KerasLayer, Mapping[str, Value]]
    scopes: Mapping[KerasLayer, str]
    run: Callable[..., list[Tensor]]
    modules: dict[tuple[KerasLayer, str], dict[str, Layer]] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)


@dataclass
class Call:
    """One call of a layer.

    Attributes:
        training: The mode that the model's code fixes for it, or None if it follows the module's.
        is_given_mask: Whether the model's code passes it a mask by name.
    """

    model: Model
    layer: KerasLayer
    training: bool | None = None
    is_given_mask: bool = False

    @property
    def settings(self) -> Settings:
        return self.layer.settings

    @property
    def version(self) -> Version:
        return self.model.version

    @property
    def scope(self) -> str:
        return self.model.scopes[self.layer]

    @property
    def weights(self) -> Mapping[str, Value]:
        return self.model.weights[self.layer]

    @property
    def is_channels_first(self) -> bool:
        return bool(self.settings.get("data_format") == "channels_first")

    def part(self, layer: KerasLayer) -> "Call":
        """The same call, as one of the layers that this one holds sees it."""
        return replace(self, layer=layer)

    def op(
        self, kind: str, *inputs: Any, dtype: str = "", shape: Shape = None, **attrs: Any
    ) -> Value:
        """One of TensorFlow's ops. A float takes the type of the first value among the inputs."""
        like = next((x.dtype for x in inputs if isinstance(x, Value)), "float32")
        values = [
            x if isinstance(x, Value) else constant(x, like if _is_float(x) else None, self.scope)
            for x in inputs
        ]
        return make(kind, values, attrs, f"{self.scope}/{kind}", [(dtype or like, shape)]).outputs[
            0
        ]

    def expression(self, made: Code, like: Value, shape: Any = ..., dtype: str = "") -> Value:
        """The result of an expression. By default it has the shape and the type of `like`."""
        kind = (dtype or like.dtype, like.shape if shape is ... else shape and tuple(shape))
        return expression(made, [kind], f"{self.scope}/Code")[0]

    def module(
        self, constructor: Code, weights: Mapping[str, Source | Value] | None = None, name: str = ""
    ) -> Layer:
        """The layer's submodule, or one of several, which `name` tells apart."""
        made, text = self.model.modules.setdefault((self.layer, name), {}), repr(constructor)
        if text not in made:
            if weights and made:
                raise Unsupported("its calls need different modules, which cannot share weights")
            parts = {
                key: (x if isinstance(x, Source) else Source(x),)
                for key, x in (weights or {}).items()
            }
            scope = f"{self.scope}/{name}" if name else self.scope
            made[text] = Layer(scope, constructor, parts)
        return made[text]

    def apply(self, module: Layer, x: Value, shape: Any = ...) -> Value:
        """`module(x)`."""
        return self.expression(code("{}({})", module, x), x, shape)

    def on_channels(self, x: Value, rank: int, function: Callable[[Value], Value]) -> Value:
        """What a function gives that needs the channels first, in the layer's own layout."""
        self.rank(x, rank)
        if self.is_channels_first:
            return function(x)
        return channels_last(function(channels_first(x, rank)), rank)

    def floats(self, x: Value) -> Value:
        """An input in the type of the weights."""
        return self.cast(x, "float32")

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("Cast", x, dtype=dtype)

    def size(self, x: Value, axis: int) -> Value:
        """The size of an axis, when the network runs."""
        return dim(x, axis, f"{self.scope}/Shape")

    def rank(self, x: Value, needed: int | None = None) -> int:
        """A tensor's number of axes.

        Older files do not say what a layer with no translation gives. The layer that needs to
        know then decides, or takes it to give as many axes as it was given.
        """
        if x.shape is None:
            known = x
            while known.shape is None and known.op.inputs:
                known = known.op.inputs[0]
            if not (guess := needed or known.rank):
                raise Unsupported("the number of its input's axes is not known")
            x.shape = (None,) * guess
            if x.kind == "Identity":
                self.rank(x.op.inputs[0], guess)
        if needed not in (None, len(x.shape)):
            raise Unsupported(f"it takes {needed} axes, but is given {len(x.shape)}")
        return len(x.shape)

    def shape(self, x: Value, rank: int | None = None) -> tuple[int | None, ...]:
        """The sizes that the model declares for a tensor."""
        self.rank(x, rank)
        return x.shape or ()

    def axes(self, x: Value, axes: int | Sequence[int]) -> list[int]:
        """One axis or several, counted from the front."""
        return sorted(axis % self.rank(x) for axis in ([axes] if isinstance(axes, int) else axes))

    def along(self, weight: Value, x: Value, axes: Sequence[int]) -> Value:
        """A weight in the shape in which it broadcasts along these axes of `x`."""
        rank, sizes = self.rank(x), sizes_of(weight)
        if len(sizes) != len(axes) or list(axes) == list(range(rank - len(axes), rank)):
            return weight
        found = dict(zip(axes, sizes, strict=True))
        return self.op("Reshape", weight, [found.get(axis, 1) for axis in range(axes[0], rank)])

    def masked(self, x: Value, mask: Value, fill: float | Value = 0.0) -> Value:
        """`x` where a mask of its first axes is true, and `fill` elsewhere."""
        for _ in range(self.rank(mask), self.rank(x)):
            mask = self.op("ExpandDims", mask, -1)
        other = fill if isinstance(fill, Value) else constant(fill, x.dtype)
        return self.op("SelectV2", mask, x, other, dtype=x.dtype)

    def warn(self, message: str) -> None:
        self.model.warnings[message] = None


def sizes_of(weight: Value) -> tuple[int, ...]:
    """A variable's shape, which is always known."""
    return tuple(size or 0 for size in weight.shape or ())


def _is_float(item: Any) -> bool:
    return np.asarray(item).dtype.kind == "f"

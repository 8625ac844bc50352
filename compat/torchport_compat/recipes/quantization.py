"""What a native recipe can say about quantization, in each of SparseML's two forms."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torchport_compat.recipes.modifiers import Modifier, Pattern

Form = Literal["legacy", "scheme"]


@dataclass(frozen=True)
class Precision:
    """How one tensor is rounded, and how its range is found.

    Attributes:
        symmetric: Whether the range is the same on both sides of zero.
        per_channel: Whether each output channel of a weight has a range of its own.
        observer: "moving_average" moves the range by `averaging` towards each tensor's, and
            "min_max" widens it to hold each. "sigmoid" and "tanh" are those functions' own ranges.
    """

    bits: int = 8
    symmetric: bool = False
    per_channel: bool = False
    observer: str = "moving_average"
    averaging: float = 0.01


@dataclass(frozen=True)
class Scheme:
    """The precision of a layer's input, weight and output. None leaves one as it is."""

    input: Precision | None = None
    weight: Precision | None = None
    output: Precision | None = None


@dataclass(frozen=True)
class Override:
    """The scheme of the layers whose name begins with `name`, or whose class it names."""

    name: Pattern
    scheme: Scheme


DEFAULT_SCHEME = Scheme(Precision(), Precision(symmetric=True))


@dataclass(frozen=True, kw_only=True)
class Quantization(Modifier):
    """Layers round their tensors from `start_epoch` on, as integer kernels will.

    Attributes:
        freeze_ranges_epoch: From then on the observed ranges stay as they are.
        freeze_norms_epoch: From then on batch norms use their moving statistics, and keep them.
        fuse: Whether a convolution is rounded as one with the batch norm and ReLU after it.
        form_reason: Why a SparseML recipe was taken to be in this form.
    """

    form: ClassVar[Form]

    freeze_ranges_epoch: float | None = None
    freeze_norms_epoch: float | None = None
    fuse: bool = True
    form_reason: str = field(default="the native recipe says so", compare=False)

    def __post_init__(self) -> None:
        if self.end_epoch is not None:
            self.refuse("quantization cannot end", "Remove end_epoch, or make it -1.")
        frozen = {"observers": self.freeze_ranges_epoch, "batch norms": self.freeze_norms_epoch}
        for part, epoch in frozen.items():
            if epoch is not None and epoch < self.start:
                self.refuse(
                    f"{part} are to freeze at epoch {epoch:g}, before start_epoch ({self.start:g})"
                )


@dataclass(frozen=True, kw_only=True)
class LegacyQuantization(Quantization):
    """Rounds the input, weight and output of convolutions and linear layers, and a few outputs.

    Attributes:
        submodules: The exact names of the parts to quantize. By default, the whole network.
        embeddings: The precision of every embedding's table, in `submodules` or not.
        conv_outputs: Whether convolutions round their outputs; likewise the next two.
        excluded_types: Classes whose weights and outputs are left alone.
        input_types: Further classes whose inputs are rounded.
    """

    type = "legacy_quantization"
    form = "legacy"

    submodules: tuple[Pattern, ...] | None = None
    activations: Precision = field(default_factory=Precision)
    weights: Precision = field(default_factory=lambda: Precision(symmetric=True))
    embeddings: Precision | None = None
    conv_outputs: bool = True
    linear_outputs: bool = True
    embedding_outputs: bool = True
    excluded_types: tuple[str, ...] = ()
    input_types: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SchemeQuantization(Quantization):
    """Gives every layer `scheme`, or that of the override which matches it best.

    Attributes:
        ignore: The beginnings of names, and the classes, of the layers to leave alone.
        strict: Whether an entry of `overrides` or `ignore` that matches nothing is an error.
    """

    type = "scheme_quantization"
    form = "scheme"

    scheme: Scheme = DEFAULT_SCHEME
    overrides: tuple[Override, ...] = ()
    ignore: tuple[Pattern, ...] = ()
    strict: bool = True

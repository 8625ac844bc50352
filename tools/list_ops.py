"""Write docs/ops.md from the tables of ops and of Keras layers: python tools/list_ops.py."""

import textwrap
from collections import defaultdict
from pathlib import Path

from torchport.translation.keras.layers.activations import ACTIVATIONS
from torchport.translation.keras.layers.operations import FUNCTIONS
from torchport.translation.keras.table import LAYERS
from torchport.translation.lowering.table import FAMILIES
from torchport.translation.normalize import builder, importer
from torchport_compat.graph.registry import stock_op_names

PAGE = Path(__file__).parents[1] / "docs/ops.md"
CONTROL_FLOW = """Case Enter Exit If LoopCond Merge NextIteration PartitionedCall
    StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile Switch
    While""".split()  # noqa: SIM905
TITLES = {
    "elementwise": "Element by element",
    "reductions": "Reductions and segments",
    "shapes": "Shapes",
    "indexing": "Indexing",
    "matrices": "Linear algebra and Fourier transforms",
    "layers": "Convolutions, pools, norms, losses and cells",
    "images": "Images and boxes",
    "sequences": "Decoding and sound",
    "sparse": "Sparse tensors",
    "newer": "Added by TensorFlow 2",
    "noise": "Random numbers",
    "lists": "Tensor arrays and lists",
    "flow": "Branches, loops and calls",
    "other": "Rewritten as other ops, or passed over",
}
KERAS_TITLES = {
    **dict.fromkeys(["tracing", "wrappers", "operations"], "Models and wrappers"),
    **dict.fromkeys(["core", "activations"], "Core layers and activations"),
    **dict.fromkeys(["convolutions", "pooling"], "Convolutions and pooling"),
    **dict.fromkeys(["normalizations", "noise"], "Normalization, dropout and noise"),
    **dict.fromkeys(["recurrent", "attention"], "Recurrent layers and attention"),
    **dict.fromkeys(["merging", "reshaping"], "Merging and reshaping"),
    "preprocessing": "Preprocessing",
}
KERAS_TEXT = """
## Keras layers

[Keras models](keras.md) says how these are tested, and which of their settings are refused. The
functions on tensors stand for those of `tf` and `keras.ops`, and are spelled without underscores.
"""
TEXT = """# Translated ops and layers

`torchport translate` knows the {count} ops and the [Keras layers](#keras-layers) below.
`tools/list_ops.py` writes this page from its tables.

The tests hold each op on tensors of numbers to outputs and gradients recorded from TensorFlow
1.15 or 2, and the lists, branches and loops to whole recorded models. The exceptions are `TopK` and
`BatchNormWithGlobalNormalization`, which 1.15 no longer runs. `tools/fuzz/translations.py`
compares random graphs, or with `--ops` single ops on zeros, ties, infinities, empty tensors,
shifted indices and other dtypes.

## Where they differ

- Random ops draw from torch's generator, so only their distributions agree.
- `StatelessRandomUniform` and its like are translated where a generator seeds them, as in Keras 3.
  With a fixed seed they are refused, since torch cannot give TensorFlow's numbers.
- The vectors of `Svd` and `SelfAdjointEigV2` may have the opposite sign to TensorFlow's. The
  mathematics leaves those signs free, so a model must not depend on them.
- `CTCLoss` is lower than TensorFlow's where a logit lies over 87 below the largest of its step.
  TensorFlow rounds that probability to 0.
- `Dequantize` works on stored weights only. Graphs that compute in eight bits are refused.
- Ops on strings and the GPU-only `CudnnRNN` have no translation.
- Ops on `uint16`, `uint32` and `uint64` are done in `int64`. A few raise an error when they run:
  `Dilation2D` and `SegmentMean` on those types, and on `uint64` also division, `Mean`, `Relu`,
  `RightShift`, pools, `SegmentMax` and `SegmentMin`.
- So do linear algebra, `AvgPool3D` and the gradient of `BesselI1e` in `float16`, and
  `EuclideanNorm` of integers.
- An empty batch raises an error in a Fourier transform, in a `Max` or `Min` across the batch, and
  in a `Reshape` that has both a 0 and a -1, unless that only flattens each example. Other empty
  axes, such as the channels, also raise one in pools, convolutions, losses, decoders and the `Mean`
  of integers.
- Where TensorFlow's gradient is NaN or infinite, as for `Cumprod` at 0, torch's may be finite.
  Infinite inputs and the poles of `Digamma` may give NaN in one and an infinity in the other.
- Among equal scores, `CTCBeamSearchDecoder` may choose another path. `Svd` may choose other vectors
  for equal values.
- At a tie, `MaxPool3D` and `RGBToHSV` divide the gradient in another way. `DynamicStitch` gives
  none to a row that it overwrites.
- Where TensorFlow 1.15 and 2 differ, the translation follows 2: `Mean` of unsigned integers does
  not overflow, `TruncateDiv` truncates floats, and `NonMaxSuppression` takes the first of equal
  scores.
- An op with a setting that cannot be translated is refused, and the message names the setting.
"""


def families() -> dict[str, list[str]]:
    """The ops that TensorFlow has and the translator knows, by the file that holds their entry."""
    homes = dict.fromkeys([*importer.PASSING, "IdentityN", *builder.RULES], "other")
    homes |= {op: "lists" for op in homes if op.startswith(("TensorArray", "TensorList"))}
    homes |= {op: family.replace("structural", "shapes") for op, family in FAMILIES.items()}
    homes |= dict.fromkeys(CONTROL_FLOW, "flow")
    found = defaultdict(list)
    for op in sorted(homes.keys() & stock_op_names()):
        found[homes[op]].append(op)
    return found


def keras_families() -> dict[str, list[str]]:
    """What a Keras model may hold, by the file that holds its entry."""
    found = defaultdict(list)
    for kind, entry in sorted(LAYERS.items()):
        is_inner = kind.endswith("Cell") and kind.startswith(("Conv", "CuDNN"))
        if kind != "ops" and not is_inner:
            found[KERAS_TITLES[entry.function.__module__.rpartition(".")[2]]].append(kind)
    names = {"Activations by name": ACTIVATIONS, "Functions on tensors": sorted(FUNCTIONS)}
    return {title: found[title] for title in dict.fromkeys(KERAS_TITLES.values())} | names


def _names(names: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 110)


def page() -> str:
    found = families()
    text = TEXT.format(count=sum(map(len, found.values())))
    for family in sorted(found, key=list(TITLES).index):
        text += f"\n## {TITLES[family]}\n\n{_names(found[family])}\n"
    text += KERAS_TEXT
    for title, names in keras_families().items():
        text += f"\n### {title}\n\n{_names(names)}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

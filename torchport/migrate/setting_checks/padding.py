"""Where a module's convolutions and pools slide over their input otherwise than TensorFlow's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchport.nn.padding import same_margins, window_spans
from torchport_compat.graph import Node
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.windows import Window
from torchport_compat.torch_utils.torch_internals import ConvBase


def window_settings(node: Node, graph: ForwardGraph) -> dict[str, Any]:
    """An operation's settings, under Keras's names. One that is padded by hand gives none."""
    if "padding" not in node.attrs or "strides" not in node.attrs:
        return {}
    source = graph.inputs(node)[0]
    while source is not None and source.op in ("ExpandDims", "Identity", "Transpose"):
        source = graph.inputs(source)[0]
    if source is not None and source.op == "SpaceToBatchND":  # how tf.layers dilates
        return {"dilation_rate": graph.argument(source, 1) or None}
    if source is not None and source.op.startswith(("Pad", "MirrorPad", "SpaceToBatch")):
        return {}
    return {"padding": node.attrs["padding"].lower(), "strides": list(node.attrs["strides"])}


def convolution_problems(
    layer: ConvBase, window: Window | None, settings: Mapping[str, Any]
) -> Iterator[str]:
    """`window` is how the layer was seen to run, and `settings` are TensorFlow's."""
    padding, strides = settings.get("padding"), settings.get("strides")
    rate = settings.get("dilation_rate")
    if isinstance(rate, list) and _above_one(rate) != _above_one(layer.dilation):
        yield f"the dilation is {list(layer.dilation)}, but TensorFlow's was {rate}."
    elif isinstance(strides, list) and _above_one(strides) != _above_one(layer.stride):
        yield f"the stride is {list(layer.stride)}, but TensorFlow's strides were {strides}."
    elif padding in ("same", "valid") and layer.padding != padding:
        is_plain = not layer.transposed and layer.padding_mode == "zeros"
        fault = _shift(window, padding) if window and is_plain else _own_fault(layer, padding)
        if fault:
            yield f'{fault}. Use torchport.nn.{type(layer).__name__}(..., padding="{padding}").'


def pool_problems(graph: ForwardGraph, windows: Sequence[Window]) -> Iterator[str]:
    """Pools have no variables to be matched by, so they are compared only if they all line up."""
    sizes = [_above_one(node.attrs["ksize"]) for node in graph.pools]
    if sizes != [_above_one(window.spans) for window in windows]:
        return
    for node, window in zip(graph.pools, windows, strict=True):
        settings = window_settings(node, graph)
        if not settings or _above_one(settings["strides"]) != _above_one(window.stride):
            continue
        fault = _shift(window, settings["padding"])
        if window.averages_padding and not fault:
            fault = "the padding counts in the average, and TensorFlow's does not"
        if fault:
            yield (
                f"The pool that stands for {node.name}: {fault}. Use a pool of torchport.nn with "
                f'padding="{settings["padding"]}".'
            )


def _shift(window: Window, padding: str) -> str | None:
    """Two windows agree if they start at the same place and give as many outputs."""
    margins = list(same_margins(window.size, window.spans, window.stride))
    margins = margins if padding == "same" else [(0, 0)] * len(margins)
    axes = zip(window.size, margins, window.spans, window.stride, strict=True)
    outputs = [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in axes]
    if [a for a, _ in window.padding] == [a for a, _ in margins] and outputs == [*window.output]:
        return None
    return (
        f"the padding before and after is {list(window.padding)}, but TensorFlow's "
        f"{padding.upper()} padding is {margins} here"
    )


def _own_fault(layer: ConvBase, padding: str) -> str | None:
    """Padding may be done by hand around the layer, so only its own can be known to be wrong."""
    spans = window_spans(layer.kernel_size, layer.dilation)
    own = layer.padding if isinstance(layer.padding, tuple) else ()
    if padding == "valid":
        is_wrong = any(own) or (layer.padding == "same" and max(spans) > 1)
    else:
        overlaps = [max(span - stride, 0) for span, stride in zip(spans, layer.stride, strict=True)]
        is_wrong = any(n and n != overlap // 2 for n, overlap in zip(own, overlaps, strict=False))
    fault = f"the padding is {layer.padding}, but TensorFlow's was {padding.upper()}"
    return fault if is_wrong else None


def _above_one(sizes: Iterable[int]) -> list[int]:
    return [size for size in sizes if size != 1]

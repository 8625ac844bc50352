"""Which layer feeds which, by a Keras model's configuration."""

from collections.abc import Mapping, Sequence

from torchport_compat.mapping.flow import INPUT, Flow, FlowValue
from torchport_compat.mapping.keras_config import KerasLayer, KerasModel, settings_of, texts_in
from torchport_compat.mapping.layers import Layer


class _NotRecorded(Exception):
    """The configuration does not say all that happens."""


def keras_flow(
    model: KerasModel, holders: Mapping[str, KerasLayer], layers: Sequence[Layer]
) -> Flow | None:
    """The flow through `layers`, or None if one lies inside another, or is called twice.

    `holders` gives the Keras layer of each variable.
    """
    held = {holders.get(layer.ports[0].name): layer for layer in layers}
    if len(held) < len(layers) or any(holder is None or holder.layers for holder in held):
        return None
    flow = Flow()
    try:
        _run(model.root, INPUT, held, flow)
    except _NotRecorded:
        return None
    return flow


def _run(
    model: KerasLayer, given: FlowValue, held: Mapping[KerasLayer | None, Layer], flow: Flow
) -> FlowValue:
    """Note a model's layers, and return what the last of them gives."""
    values: dict[str, FlowValue] = {}
    value = given
    for layer in model.layers:
        fed, settings = [value], settings_of(layer.entry)
        if isinstance(calls := layer.entry.get("inbound_nodes"), list):
            if len(calls) > 1:
                raise _NotRecorded
            fed = [values[text] for text in texts_in(calls) if text in values] or [given]
        if layer.layers:
            if len(fed) > 1 or len({*texts_in(settings.get("output_layers"))}) > 1:
                raise _NotRecorded
            value = _run(layer, fed[0], held, flow)
        else:
            if layer in held:
                fed.append(FlowValue(weights=tuple(port.name for port in held[layer].ports)))
            value = flow.apply(fed, str(layer.entry.get("class_name")))
            value = flow.apply([value], str(settings.get("activation")))
        values[layer.names[-1]] = value
    return value

"""Following a model's configuration from its inputs to its outputs, one call at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchport.translation.inference import make
from torchport.translation.ir import MALFORMED, Value, ordered
from torchport.translation.keras.calls import Call, Model, Tensor
from torchport.translation.keras.config import (
    MODELS,
    Arguments,
    KerasLayer,
    Link,
    flatten,
    map_links,
)
from torchport.translation.keras.table import entry_for, translates
from torchport.translation.keras.version import Version
from torchport.translation.lowering.table import Unsupported
from torchport_compat.graph.limits import MAX_NODES
from torchport_compat.printing import listed

Place = tuple[str, int]  # a layer's name, and which of its calls

_MOST_CALLS = MAX_NODES // 10
_LAMBDA = "a Lambda holds Python code, which is never loaded"
_CUSTOM = "it is no layer of Keras's that torchport knows"
_UNUSUAL = "its weights are not those of Keras's own layer of that name"
_LASTING_MODE = (
    "Keras 3.16 kept one call's training={} for all the layers after it, and so does the port. If "
    "those should drop out and update their statistics in training, edit model.py."
)


class TooManyCalls(Exception):
    """Models that are shared inside one another can unfold to any number of calls."""


class Tracer:
    """Makes the operations of a model.

    Attributes:
        activities: Each output that has an activity regularizer, with its configuration.
        losses: What was given to `add_loss`.
    """

    def __init__(
        self,
        version: Version,
        weights: Mapping[KerasLayer, Mapping[str, Value]],
        scopes: Mapping[KerasLayer, str],
        unusual: set[KerasLayer],
    ) -> None:
        self.model = Model(version, weights, scopes, self.run)
        self.activities: list[tuple[Value, Any]] = []
        self.losses: list[Value] = []
        self._unusual = unusual
        self._wrapped = {x.parts["layer"] for x in scopes if x.kind == "TimeDistributed"}
        self._count = 0
        self._lasting_mode: bool | None = None

    def run(
        self,
        layer: KerasLayer,
        arguments: Arguments,
        training: bool | None = None,
        links: list[Link] | None = None,
    ) -> list[Tensor]:
        """The outputs of one call. `links` are the model's references to them."""
        self._count += 1
        if self._count > _MOST_CALLS:
            raise TooManyCalls(f"it unfolds to more than {_MOST_CALLS:,} calls of layers")
        args, kwargs = _inputs_first(arguments)
        training = self._mode(layer, kwargs.pop("training", None), training)
        call = Call(self.model, layer, training, any(flatten(kwargs.get("mask"))))
        if layer in self._unusual:
            reason = _UNUSUAL if entry_for(layer.kind) else _CUSTOM
            outputs = _hole(call, Arguments(args, kwargs), links, reason)
        elif layer.kind in MODELS:
            inputs = _model_inputs(call, args[0], kwargs.get("mask"))
            outputs = self._named(call, self._model(call, inputs))
        else:
            outputs = self._layer(call, Arguments(args, kwargs), links)
        if layer.kind == "AddLoss":
            self.losses.append(outputs[0].value)
        if penalty := _activity_regularizer(layer):
            self.activities += [(output.value, penalty) for output in outputs]
            is_merged = layer.settings.values.get("merge_mode") in ("sum", "mul", "ave")
            if is_merged or layer.kind.endswith(("HeadAttention", "QueryAttention")):
                self.model.warnings[
                    f"Keras applied the activity regularizer of {layer.name} inside that layer "
                    "too. In training.py it sees only the layer's output, so the loss will differ."
                ] = None
        return outputs

    def _mode(self, layer: KerasLayer, own: Any, outer: bool | None) -> bool | None:
        """A call's `training`, from its own argument and that of the model around it."""
        number = self.model.version.number
        if (3, 0) <= number < (3, 16):  # the whole model's mode overrode that of each call
            return outer
        if isinstance(own, int):
            self._lasting_mode = bool(own) if number == (3, 16) else None
            return bool(own)
        if self._lasting_mode in (None, outer):
            return outer
        if "Dropout" in layer.kind or "BatchNorm" in layer.kind:
            self.model.warnings[_LASTING_MODE.format(self._lasting_mode)] = None
        return self._lasting_mode

    def _layer(self, call: Call, arguments: Arguments, links: list[Link] | None) -> list[Tensor]:
        layer, (args, kwargs) = call.layer, arguments
        if (entry := entry_for(layer.kind)) is None:
            return _hole(call, arguments, links, _LAMBDA if layer.kind == "Lambda" else _CUSTOM)
        kwargs = dict(kwargs)
        if "mask" in kwargs and args:
            args = [_with_masks(args[0], kwargs.pop("mask")), *args[1:]]
        try:
            results = flatten(entry.function(call, *args, **kwargs))
            own = [layer] if layer.kind == "TimeDistributed" else layer.walk()
            if unread := [key for part in own for key in part.settings.unread()]:
                raise Unsupported(f"its setting {listed(list(dict.fromkeys(unread)))} is not known")
            outputs = [x if isinstance(x, Tensor) else Tensor(x) for x in results]
            _check_shapes(outputs, links or [])
        except Unsupported as error:
            return _hole(call, arguments, links, str(error))
        except MALFORMED as error:
            reason = f"its settings or inputs are not those of Keras's own layer ({error!r:.120})"
            return _hole(call, arguments, links, reason)
        first = next((x for x in flatten(args) if isinstance(x, Tensor)), None)
        if first and entry.keeps_mask(call.version):
            outputs = [replace(x, mask=first.mask) for x in outputs]
        return self._named(call, outputs)

    def _named(self, call: Call, outputs: list[Tensor]) -> list[Tensor]:
        """Nodes under the layer's name, by which a user can choose it as an input or an output."""
        if not call.scope or call.layer in self._wrapped:  # the name is the wrapper's
            return outputs

        def named(x: Value) -> Value:
            return make("Identity", [x], {}, call.scope, [(x.dtype, x.shape)]).outputs[0]

        return [replace(x, value=named(x.value)) for x in outputs]

    def _model(self, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        model = call.layer
        if model.kind == "Sequential":
            for layer in model.parts.values():
                if layer.kind != "InputLayer":
                    given = inputs[0] if len(inputs) == 1 else inputs
                    inputs = self.run(layer, Arguments([given], {}), call.training)
            return inputs
        layers = {layer.name: layer for layer in model.parts.values()}
        starts = [(link.layer, link.call) for link in flatten(model.inputs)]
        done = {start: [x] for start, x in zip(starts, inputs, strict=True)}
        calls = {
            (name, index): arguments
            for name, some in model.calls.items()
            for index, arguments in enumerate(some)
        }
        read = {place: _links(list(arguments)) for place, arguments in calls.items()}
        references: dict[Place, list[Link]] = {place: [] for place in (*calls, *starts)}
        for link in (*(x for links in read.values() for x in links), *flatten(model.outputs)):
            references[link.layer, link.call].append(link)

        def tensor(link: Link) -> Tensor:
            return done[link.layer, link.call][link.output]

        needs = {place: [link[:2] for link in links] for place, links in read.items()}
        for place in _deepest_first([link[:2] for link in flatten(model.outputs)], needs):
            if place not in done:
                layer, arguments = layers[place[0]], Arguments(*map_links([*calls[place]], tensor))
                done[place] = self.run(layer, arguments, call.training, references[place])
        return [tensor(link) for link in flatten(model.outputs)]


@translates(*MODELS, "InputLayer", "AddLoss", "AddMetric")
def _same(call: Call, x: Tensor) -> Tensor:
    if call.layer.kind == "AddMetric":
        call.warn(f"The metric {call.settings.get('metric_name')!r} of add_metric is left out.")
    call.settings.ignore("unconditional", "aggregation")
    return x


def _inputs_first(arguments: Arguments) -> Arguments:
    """Keras 3 saves a call as its author wrote it, so the inputs too can be given by name."""
    args, kwargs = list(arguments.args), dict(arguments.kwargs)
    if not args and (key := next(filter(kwargs.__contains__, ("inputs", "sequences")), None)):
        args = [kwargs.pop(key)]
    return Arguments(args, {key: x for key, x in kwargs.items() if x is not None})


def _model_inputs(call: Call, given: Any, masks: Any) -> list[Tensor]:
    """What an inner model is given, in the order of its inputs."""
    model, ignores_names = call.layer, (3, 4) <= call.version.number < (3, 7)
    if isinstance(given, dict) and model.inputs is not None and not ignores_names:
        is_keyed = isinstance(model.inputs, dict)
        names = sorted(model.inputs) if is_keyed else [x.layer for x in flatten(model.inputs)]
        if given.keys() >= set(names):
            given = [given[name] for name in names]
            masks = [masks.get(name) for name in names] if isinstance(masks, dict) else masks
    return list(_with_masks(flatten(given), masks))


def _deepest_first(ends: list[Place], needs: Mapping[Place, list[Place]]) -> list[Place]:
    """The order in which Keras runs the calls. It matters where one affects those after it."""
    depths: dict[Place, int] = {}
    of_layers: dict[str, int] = {}
    for place in reversed(ordered([*ends, *needs], lambda x: needs.get(x, ()))):
        depth = max(depths.get(place, 0), of_layers.get(place[0], 0))
        depths[place] = of_layers[place[0]] = depth
        for needed in needs.get(place, ()):
            depths[needed] = max(depth + 1, depths.get(needed, 0))
    return sorted(depths, key=lambda place: -depths[place])


def _links(item: Any) -> list[Link]:
    return [x for x in flatten(item) if isinstance(x, Link)]


def _check_shapes(outputs: list[Tensor], links: list[Link]) -> None:
    """Keras 3 notes each tensor's shape, which shows up a setting that it forgot to save."""
    for link in links:
        ours, theirs = outputs[link.output].value.shape, link.shape
        if ours is not None and theirs is not None:
            pairs = zip(ours[1:], theirs[1:], strict=False)
            if len(ours) != len(theirs) or any(a and b and a != b for a, b in pairs):
                raise Unsupported(f"its settings give {list(ours)}, but it gave {list(theirs)}")


def _with_masks(given: Any, masks: Any) -> Any:
    """A mask that is passed by name takes the place of the one that came with the input."""
    if type(given) is not list:
        return replace(given, mask=flatten(masks)[0].value) if flatten(masks)[0] else given
    pairs = zip(given, [*flatten(masks), *[None] * len(given)], strict=False)
    return [replace(x, mask=mask.value) if mask else x for x, mask in pairs]


def _activity_regularizer(layer: KerasLayer) -> Any:
    values = layer.settings.values
    if layer.kind == "ActivityRegularization":
        return {"class_name": "L1L2", "config": {key: values.get(key, 0) for key in ("l1", "l2")}}
    if layer.kind == "Bidirectional":
        return _activity_regularizer(next(iter(layer.parts.values())))
    return values.get("activity_regularizer")


def _hole(call: Call, arguments: Arguments, links: list[Link] | None, reason: str) -> list[Tensor]:
    """An operation that the table lacks. It takes the layer's inputs, their masks and weights."""
    given = [x for x in flatten(list(arguments)) if isinstance(x, Tensor)]
    masks = [x.mask for x in given if x.mask and call.layer.kind != "Lambda"]
    weights = [x for layer in call.layer.walk() for x in call.model.weights[layer].values()]
    known = {link.output: link for link in links or ()}
    types = [
        (link.dtype or "float32", link.shape) if (link := known.get(index)) else ("float32", None)
        for index in range(min(max(known, default=0), 1000) + 1)
    ]
    if masks:
        reason += "; the layers after it get no mask"
    attrs = {"why_unsupported": reason, "label": call.layer.name}
    kind = f"Keras layer {call.layer.kind.removeprefix('custom.')}"
    inputs = [*(x.value for x in given), *masks, *weights]
    outputs = make(kind, inputs, attrs, call.scope, types).outputs
    return [Tensor(value) for value in outputs]

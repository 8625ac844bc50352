"""Quantizing a layer where it stands, with hooks, so that its class and its names stay."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from torchport.quantization.rounding import Quantizer, along_first
from torchport_compat.errors import CheckpointError
from torchport_compat.recipes.quantization import Precision, Scheme
from torchport_compat.torch_utils.torch_internals import BatchNormBase

CHILD = "quantization"  # the name of a layer's LayerQuantizer
FORMAT_VERSION = 1
_SETTINGS_KEY = f"{CHILD}._extra_state"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class LayerQuantizer(nn.Module):
    """Becomes a child of `layer`, and rounds that layer's input, weight and output.

    A convolution may head a block, with a batch norm or a ReLU or both as its followers. The
    output is then rounded after the last of them. With `s = gamma / sqrt(variance + eps)` the
    convolution computes `conv(x, round(w * s)) / s + bias`, since `w * s` is what gets deployed.

    Blocks are proposed by the order in which layers were registered, and a residual network often
    uses its ReLU elsewhere. So the first pass cuts the block where a follower gets other values.

    Args:
        followers: The rest of the block, by their names in the layer's parent.

    Attributes:
        is_frozen: Whether the layer, a batch norm, acts as in evaluation even while training.
    """

    def __init__(
        self, layer: nn.Module, scheme: Scheme, followers: Mapping[str, nn.Module] | None = None
    ) -> None:
        super().__init__()
        self.scheme = scheme
        channels = len(layer.get_parameter("weight")) if scheme.weight else 1
        self.inputs, self.weights, self.outputs = (
            None if precision is None else Quantizer(precision, channels)
            for precision in (scheme.input, scheme.weight, scheme.output)
        )
        self.is_frozen = False
        self._followers = list((followers or {}).items())
        self._is_confirmed = not followers
        self._passed: int | None = None  # followers that have run since the layer did
        self._handed_on: Tensor | None = None
        self._factor: Tensor | None = None
        self._was_training = False
        self._handles = [
            layer.register_forward_pre_hook(self._before, with_kwargs=True),
            layer.register_forward_hook(self._after, always_call=True),
        ]
        for _, follower in self._followers:
            self._handles += [
                follower.register_forward_pre_hook(self._before_follower, with_kwargs=True),
                follower.register_forward_hook(self._after_follower),
            ]
        layer.add_module(CHILD, self)
        _drop_compiled_code()

    def quantizers(self) -> list[Quantizer]:
        return [each for each in (self.inputs, self.weights, self.outputs) if each is not None]

    def remove_from(self, layer: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        delattr(layer, CHILD)
        _drop_compiled_code()

    def get_extra_state(self) -> Tensor:
        """What `restore_quantizers` needs, as a tensor so that any format of weights holds it."""
        settings = {
            "format_version": FORMAT_VERSION,
            "scheme": asdict(self.scheme),
            "followers": [name for name, _ in self._followers],
            "is_frozen": self.is_frozen,
        }
        return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        scheme, followers, self.is_frozen = _read_settings(state)
        if scheme != self.scheme or followers != [name for name, _ in self._followers]:
            raise CheckpointError(
                "These weights were quantized in another way than this module is. Call "
                "torchport.quantization.restore_quantizers(module, state_dict) before loading."
            )

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if self._passed is not None and not self._is_confirmed:
            self._cut()  # the next follower never ran
        if self.is_frozen:
            self._was_training, layer.training = layer.training, False
            args = args[:1]  # torchport's batch norms may be told to train
            kwargs = {key: value for key, value in kwargs.items() if key != "training"}
        if self.inputs is not None and _is_float(first := _first(args, kwargs)):
            if args:
                args = (self.inputs(first), *args[1:])
            else:
                kwargs = {**kwargs, next(iter(kwargs)): self.inputs(first)}
        if self.weights is not None:
            vars(layer).update(self._stand_ins(layer, self.weights))  # found before its parameters
        return args, kwargs

    def _stand_ins(self, layer: nn.Module, quantizer: Quantizer) -> dict[str, Tensor | None]:
        weight: Any = layer.weight
        norm: Any = self._followers[0][1] if self._followers else None
        if not isinstance(norm, BatchNormBase):
            return {"weight": quantizer(weight)}
        assert norm.running_var is not None
        gamma = 1 if norm.weight is None else norm.weight
        self._factor = factor = gamma / (norm.running_var + norm.eps).sqrt()
        return {"weight": quantizer(weight * along_first(factor, weight)), "bias": None}

    def _after(self, layer: nn.Module, _: Any, output: Any) -> Any:
        if self.is_frozen:
            layer.training = self._was_training
        if self.weights is not None:
            vars(layer).pop("weight", None)
            vars(layer).pop("bias", None)
        factor, self._factor = self._factor, None
        if factor is not None and output is not None:
            unscaled = output / factor.masked_fill(factor == 0, 1).reshape(-1, 1, 1)
            if isinstance(layer.bias, Tensor):
                unscaled = unscaled + layer.bias.reshape(-1, 1, 1)
            output = unscaled.to(output.dtype)
        return self._hand_on(output, 0) if _is_float(output) else output

    def _hand_on(self, output: Tensor, passed: int) -> Tensor:
        if passed < len(self._followers):
            self._passed = passed
            # Reading an activation takes it out of channels-last memory, which changes rounding.
            # So every pass reads it, or the first after a resume would differ.
            values = output.detach()
            self._handed_on = None if self._is_confirmed else values.clone()
            return output
        self._passed, self._handed_on, self._is_confirmed = None, None, True
        rounded: Tensor = output if self.outputs is None else self.outputs(output)
        return rounded

    def _before_follower(self, layer: nn.Module, args: Sequence[Any], kwargs: Any) -> None:
        if self._handed_on is not None and self._is_next(layer):
            given = _first(args, kwargs)
            if not (_is_float(given) and torch.equal(given.detach(), self._handed_on)):
                self._cut()

    def _after_follower(self, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        if self._passed is not None and self._is_next(layer):
            return self._hand_on(output, self._passed + 1)
        return output

    def _is_next(self, layer: nn.Module) -> bool:
        return self._passed is not None and self._followers[self._passed][1] is layer

    def _cut(self) -> None:
        was_folded = isinstance(self._followers[0][1], BatchNormBase)
        self._followers = self._followers[: self._passed]
        self._passed, self._handed_on, self._is_confirmed = None, None, True
        if was_folded and not self._followers and self.weights is not None:
            self.weights.reset()


def quantizer_of(layer: nn.Module) -> LayerQuantizer | None:
    found = getattr(layer, CHILD, None)
    return found if isinstance(found, LayerQuantizer) else None


def quantizers_in(module: nn.Module) -> dict[str, Quantizer]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Quantizer)}


def remove_quantizers(module: nn.Module) -> None:
    for layer in list(module.modules()):
        if present := quantizer_of(layer):
            present.remove_from(layer)


def restore_quantizers(module: nn.Module, state_dict: Mapping[str, Any], prefix: str = "") -> None:
    """Quantize `module`'s layers just as they were when `state_dict` was saved, so that it loads.

    torchport's own modules and commands do this themselves, and so does a RecipeCallback. Weights
    that were saved before quantization began make the layers float again.

    Args:
        module: The module that is to load the weights. It is changed in place.
        state_dict: The weights, whose values this does not load.
        prefix: What comes before the module's own names in the keys.

    Example:
        >>> net = nn.Linear(4, 2)
        >>> saved = net.state_dict()
        >>> restore_quantizers(net, saved)
        >>> net.load_state_dict(saved)
        <All keys matched successfully>
    """
    is_whole = all(prefix + name in state_dict for name, _ in module.named_parameters())
    for name, layer in list(module.named_modules()):
        saved = state_dict.get(f"{prefix}{name}{'.' if name else ''}{_SETTINGS_KEY}")
        if (present := quantizer_of(layer)) and (is_whole or saved is not None):
            present.remove_from(layer)
        if saved is not None:
            scheme, names, _ = _read_settings(saved)
            parent = module.get_submodule(name.rpartition(".")[0])
            try:
                quantizer = LayerQuantizer(
                    layer, scheme, {n: parent.get_submodule(n) for n in names}
                )
            except AttributeError as error:
                raise CheckpointError(
                    f"The quantized layer {name!r} does not fit this module ({error}). Use the "
                    "module that wrote it."
                ) from error
            quantizer.to(next(module.parameters(), saved).device)


def quantizer_keys(state_dict: Mapping[str, Any]) -> Iterator[str]:
    """The keys that are there only because layers are quantized."""
    owners = {key.rpartition(".")[0] for key in state_dict if key.endswith(_SETTINGS_KEY)}
    for key in state_dict if owners else ():
        if key.rsplit(".", 1)[0] in owners or key.rsplit(".", 2)[0] in owners:
            yield key


def _read_settings(state: Tensor) -> tuple[Scheme, list[str], bool]:
    try:
        settings = json.loads(bytes(state.tolist()))
        if settings["format_version"] <= FORMAT_VERSION:
            parts = {part: own and Precision(**own) for part, own in settings["scheme"].items()}
            return Scheme(**parts), settings["followers"], settings["is_frozen"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            "A layer's quantization settings are damaged. Were the weights averaged or cast? "
            "Load the checkpoint that training wrote."
        ) from error
    raise CheckpointError("A newer torchport quantized these weights. Upgrade torchport.")


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return next(iter(args or kwargs.values()), None)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _drop_compiled_code() -> None:
    """Compiled code does not notice that a layer's hooks have changed."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()

"""Quantizers as ONNX's QuantizeLinear and DequantizeLinear, with the weights stored as int8."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from torchport.export.flat_model import FlatModel
from torchport.quantization.layers import quantizer_of
from torchport.quantization.rounding import Grid, Quantizer
from torchport_compat.torch_utils.state import preserve_state

# On a weight's DequantizeLinear: the signed kernels would overflow on it.
OVERFLOWS = "torchport.overflows"
_SAMPLED_PAIRS = 2**18


def activation_grid(quantizer: Quantizer) -> Grid:
    """Its grid in the file. Affine codes count from 0, as the fast kernels take them."""
    scale, zero, least, most = quantizer.grid
    if quantizer.precision.symmetric:
        return Grid(scale, zero.to(torch.int8), least, most)
    return Grid(scale, (zero - least).to(torch.uint8), 0, most - least)


def activation_quantizers(module: nn.Module) -> list[Quantizer]:
    layers = filter(None, map(quantizer_of, module.modules()))
    found = (each for layer in layers for each in (layer.inputs, layer.outputs))
    return [each for each in found if each is not None and each.has_range]


@contextmanager
def quantizer_operators(model: FlatModel) -> Iterator[None]:
    """Make the quantizers of `model` emit ONNX operators, which compute nothing outside a trace."""
    layers = list(filter(None, map(quantizer_of, model.modules())))
    given: dict[nn.Module, Tensor] = {}
    with preserve_state(model, weights=False):
        with ExitStack() as hooks:
            for quantizer in (each for layer in layers for each in layer.quantizers()):
                hooks.enter_context(quantizer.register_forward_pre_hook(partial(_note, given)))
            if layers:
                model(*(tensor.clone() for tensor in model.examples.values()))
        for quantizer in activation_quantizers(model):
            vars(quantizer)["forward"] = partial(_round, activation_grid(quantizer))
        for layer in layers:
            inputs, weights = layer.inputs, layer.weights
            if weights is None or weights not in given or not weights.has_range:
                continue
            codes, notes = weights.grid.encode(given[weights].float()), {}
            if inputs in given and inputs is not None and inputs.has_range:
                seen = activation_grid(inputs).encode(given[inputs].float())
                notes = {OVERFLOWS: "true"} if _overflows(seen, codes) else {}
            constants = [codes.to(torch.int8), weights.grid.scale, weights.grid.zero.to(torch.int8)]
            vars(weights)["forward"] = partial(_stored_weight, constants, notes)
        yield


def _note(given: dict[nn.Module, Tensor], quantizer: nn.Module, args: tuple[Tensor]) -> None:
    given.setdefault(quantizer, args[0].detach().clone())


def _round(grid: Grid, x: Tensor) -> Tensor:
    dtype, constants = grid.zero.dtype, [grid.scale, grid.zero]
    codes = symbolic("QuantizeLinear", [x.float(), *constants], dtype=dtype, shape=x.shape)
    if grid.most - grid.least < 255:  # on the codes, so that a kernel can still end in them
        bounds = [torch.tensor(bound, dtype=dtype) for bound in (grid.least, grid.most)]
        codes = symbolic("Clip", [codes, *bounds], dtype=dtype, shape=x.shape)
    rounded = symbolic("DequantizeLinear", [codes, *constants], dtype=torch.float32, shape=x.shape)
    return rounded.to(x.dtype)


def _stored_weight(constants: list[Tensor], notes: dict[str, str], weight: Tensor) -> Tensor:
    axis: dict[str, Any] = {"axis": 0} if constants[1].dim() else {}
    stored = symbolic(
        "DequantizeLinear", constants, axis, dtype=torch.float32, shape=weight.shape,
        metadata_props=notes,
    )  # fmt: skip
    return stored.to(weight.dtype)


def _overflows(inputs: Tensor, weights: Tensor) -> bool:
    """Whether x86 processors without VNNI would add much to the error of rounding the inputs.

    Their kernel for uint8 times int8 clips each sum of two neighbouring products to 16 bits.
    """
    if inputs.dim() == weights.dim() > 2:  # a convolution's neighbours are channels
        inputs, weights = inputs.movedim(1, -1), weights.movedim(1, -1)
    if min(inputs.numel(), weights.numel()) < 2:
        return False
    generator = torch.Generator().manual_seed(0)

    def sample_pairs(codes: Tensor) -> Tensor:
        pairs = codes.flatten().unfold(0, 2, 1)
        return pairs[torch.randint(len(pairs), (_SAMPLED_PAIRS,), generator=generator)]

    factors = sample_pairs(inputs)
    if weights.dim() > 2 and weights.shape[-1] % 2:  # then they are also pixels, which are alike
        factors = factors[:, :1]
    excess = ((factors * sample_pairs(weights)).sum(1).abs() - 2**15).clamp(min=0)
    rounding_variance = 2 * weights.square().mean() / 12
    return bool(excess.square().mean() > rounding_variance / 8)

"""Seeing the outputs of a translated network whose training step calls `features`.

That method returns the outputs and then inner values, and `forward` only picks from its result.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from torchport.recipes.module_adapter import replacing_attributes
from torchport.recipes.teacher import Call
from torchport.translation.writing.paths import FEATURES
from torchport_compat.torch_utils.trees import tensors


class FeatureCalls:
    """Notes the calls of a network's `features`, and turns them into calls of the network."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._features = network, getattr(network, FEATURES, None)
        self._calls: list[Call] = []

    @contextmanager
    def watching(self) -> Iterator[list[Call]]:
        calls: list[Call] = []
        self._calls = calls
        noting = replacing_attributes(self._network, **{FEATURES: self._note})
        try:
            with noting if inspect.ismethod(self._features) else nullcontext():
                yield calls
        finally:
            self._calls = []

    def as_forward(self, call: Call) -> Call | None:
        """None unless `forward` only passes these inputs on, and picks from the result."""

        def recall(*args: Any, **kwargs: Any) -> Any:
            is_same = _ids((args, kwargs)) == _ids((call.args, call.kwargs))
            return call.outputs if is_same else None

        with suppress(Exception), replacing_attributes(self._network, **{FEATURES: recall}):
            outputs = self._network.forward(*call.args, **call.kwargs)
            if (picked := _ids(outputs)) and set(picked) <= set(_ids(call.outputs)):
                return call._replace(outputs=outputs)
        return None

    def _note(self, *args: Any, **kwargs: Any) -> Any:
        assert self._features is not None
        outputs = self._features(*args, **kwargs)
        if torch.is_grad_enabled():
            self._calls.append(Call("", args, kwargs, outputs))
        return outputs


def _ids(tree: Any) -> list[int]:
    return list(map(id, tensors(tree)))

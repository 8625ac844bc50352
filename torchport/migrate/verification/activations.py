"""Every tensor that a module computes on its way, whether by a layer or by a plain function."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchport.migrate.verification.difference import Array
from torchport_compat.torch_utils import trees


class CapturedTensor(NamedTuple):
    """One result.

    Attributes:
        position: Its place in the order of execution.
        path: The name of the innermost submodule that was running.
        layer: That submodule.
        function: The name of the torch function that made it, or None for the submodule's output.
        value: A copy, if a recorded tensor has as many elements.
    """

    position: int
    path: str
    layer: nn.Module
    function: str | None
    shape: tuple[int, ...]
    value: Array | None

    def __str__(self) -> str:
        if self.path and (self.function is None or not any(self.layer.children())):
            return self.path
        return f"{self.function}() in {self.path or 'forward'}"


def to_array(tensor: Tensor) -> Array:
    """A copy in NumPy, which later operations in place cannot change."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).to_dense().resolve_conj().numpy()


class _Recorder(TorchFunctionMode):
    def __init__(self, module: nn.Module, sizes: Collection[int]) -> None:
        super().__init__()
        self.activations: list[CapturedTensor] = []
        self._sizes = sizes
        self._running: list[tuple[str, nn.Module]] = [("", module)]
        self._is_noting = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_noting:
            self._note(getattr(func, "__name__", "").strip("_"), result)
        return result

    def enter(self, path: str, layer: nn.Module, _: object) -> None:
        self._running.append((path, layer))

    def leave(self, layer: nn.Module, _: object, output: Any) -> None:
        self._note(None, output)
        self._running.pop()

    def _note(self, function: str | None, result: Any) -> None:
        self._is_noting = True  # a hook's own calls to torch come back to this mode
        for tensor in trees.tensors([result]):
            value = to_array(tensor) if tensor.numel() in self._sizes else None
            facts = *self._running[-1], function, tuple(tensor.shape), value
            self.activations.append(CapturedTensor(len(self.activations), *facts))
        self._is_noting = False


@contextmanager
def capture(module: nn.Module, sizes: Collection[int]) -> Iterator[list[CapturedTensor]]:
    """Yield a list that fills as `module` runs, with the values of tensors of the given sizes."""
    listener = _Recorder(module, sizes)
    with ExitStack() as hooks:
        for path, layer in module.named_modules():
            if path and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(listener.enter, path)))
                hooks.enter_context(layer.register_forward_hook(listener.leave))
        with listener:
            yield listener.activations

"""Replacing, for the length of a trace, the plain functions that no torch mechanism intercepts."""

import builtins
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import rnn

from torchport.export import packed_sequences

_REPLACEMENTS: list[tuple[object, object]] = [
    (rnn.pack_padded_sequence, packed_sequences.pack_padded_sequence),
    (rnn.pad_packed_sequence, packed_sequences.pad_packed_sequence),
]


@contextmanager
def traceable_functions(module: nn.Module) -> Iterator[None]:
    """Shadow `len` and the packing functions in the files that define the layers of `module`."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    methods = [inspect.unwrap(m) for k in kinds for m in vars(k).values() if inspect.isfunction(m)]
    scopes = {id(scope): scope for m in methods if (scope := getattr(m, "__globals__", None))}
    own = [s for s in scopes.values() if not s.get("__name__", "").startswith("torch.")]
    with ExitStack() as undo:
        for scope in own:
            if "len" not in scope:
                scope["len"] = _len
                undo.callback(scope.pop, "len")
        for scope in [*own, vars(rnn)]:
            for name, value in list(scope.items()):
                for original, replacement in _REPLACEMENTS:
                    if value is original:
                        scope[name] = replacement
                        undo.callback(scope.__setitem__, name, original)
        yield


def _len(value: Any) -> Any:
    # The built-in must return an int, which would fix the batch at the example's size.
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else builtins.len(value)

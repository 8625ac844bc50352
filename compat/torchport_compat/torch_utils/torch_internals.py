"""Every private name of torch's that the project uses, with the reason why no public one serves.

The exceptions are the `torch._foreach_*` operations, which torch documents, and methods that it
means subclasses to extend. What only export needs is imported on use, since it is slow to import.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

# The bases of the layers of all ranks. Our layers extend them, and so do quantized and lazy ones.
ConvBase = nn.modules.conv._ConvNd
NormBase = nn.modules.batchnorm._NormBase
BatchNormBase = nn.modules.batchnorm._BatchNorm

# Where `torch.compile` keeps the module that it wraps. It shows in the names of parameters.
COMPILED_CHILD = "_orig_mod"

# The public `torch.optim.adam.adam(fused=True)` and its kin sort the tensors and count the steps
# again on each call, which takes longer than a small network's whole update.
fused_adam = torch._fused_adam_
fused_adagrad = torch._fused_adagrad_
fused_sgd = torch._fused_sgd_

# `cat` and `split` would need a call from Python for each tensor, to flatten it or shape it.
flatten_tensors: Callable[[Sequence[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
unflatten_tensors: Callable[..., list[Tensor]] = torch._utils._unflatten_dense_tensors

# What `pack_padded_sequence` and its inverse call. A TorchFunctionMode sees only these.
pack_kernel = torch._pack_padded_sequence
pad_kernel = torch._pad_packed_sequence

# The way that torch recommends for telling a trace about a size that depends on data.
assume: Callable[[Any], None] = torch._check

# The way that torch documents for a tensor subclass to reach the plain operation.
without_torch_function = torch._C.DisableTorchFunctionSubclass


def has_script_code() -> bool:
    """Whether this process has scripted or traced anything with TorchScript."""
    return bool(torch.jit._state._python_cu.get_functions())  # type: ignore[func-returns-value]


def output_padding(layer: Any, input: Tensor, output_size: Sequence[int] | None) -> list[int]:
    """What a transposed convolution adds to reach `output_size`. torch has no public way to ask."""
    window = layer.kernel_size
    settings = layer.stride, layer.padding, window, len(window), layer.dilation
    return list(layer._output_padding(input, output_size, *settings))


def is_plain_call(*operands: Tensor) -> bool:
    """Whether no trace, mode, transform or subclass could see which CPU kernel a call takes."""
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(operands)
        or torch.is_autocast_enabled("cpu")
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided for x in operands)
    )


def unfolding_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], pad: Sequence[int]
) -> Tensor:
    """A channels-last `F.conv2d` without oneDNN. The public switch for that affects all threads."""
    # The kernel's gradient needs both operands dense, and their strides on axes of size 1 must
    # tell the layout too, which only `to` sees to.
    last = torch.channels_last
    input, weight = (
        x.contiguous(memory_format=last).to(x, memory_format=last) for x in (input, weight)
    )
    kernel = torch._C._nn.thnn_conv2d  # type: ignore[attr-defined]
    output: Tensor = kernel(input, weight, weight.shape[2:], bias, stride, pad)
    return output


def size_symbols() -> set[Any]:
    """All that the running trace has made so far. Only its private fake mode knows them."""
    mode: Any = torch._guards.detect_fake_mode()
    return set(mode.shape_env.var_to_range)


def makes_sparse_gradient(node: torch.autograd.graph.Node) -> bool:
    """Whether this is an embedding's or a gather's backward that was asked for a sparse result."""
    return any(getattr(node, name, False) for name in ("_saved_sparse", "_saved_sparse_grad"))


def writable_values(gradient: Tensor) -> Tensor:
    """A gradient's values, coalesced in place if it is sparse. `values` would join autograd."""
    return gradient.copy_(gradient.coalesce())._values() if gradient.is_sparse else gradient


def has_step_observers(optimizer: Optimizer) -> bool:
    """Whether a hook or the profiler awaits a step. If not, torch's costly wrapper has no use."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def has_forward_hooks(layer: nn.Module) -> bool:
    """Hooks can be added and removed, but not listed."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def is_persistent(layer: nn.Module, name: str) -> bool:
    """Whether a layer saves this buffer. `state_dict` would tell, but its hooks rename keys."""
    return name not in layer._non_persistent_buffers_set


def all_children(layer: nn.Module) -> dict[str, nn.Module]:
    """`named_children` leaves out a child's second name."""
    return {name: child for name, child in layer._modules.items() if child is not None}


def with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """A view of `module` that calls `forward`, even if `module.compile()` has bound its own."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), forward=forward, _compiled_call_impl=None)
    return view


def undo_compile(module: nn.Module) -> None:
    """Undo `module.compile()`, which has no inverse."""
    module._compiled_call_impl = None


def check_input_axes(layer: BatchNormBase, input: Tensor) -> None:
    """Refuse an input of the wrong rank, as the `forward` that ours replaces does."""
    layer._check_input_dim(input)


def count_writes(tensor: Tensor) -> int:
    """How often a tensor, or a view of it, has changed in place. torch has no public counter."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of. Storages can be compared, but lead to no tensor."""
    return tensor._base


class DispatchMode(TorchDispatchMode):
    """Sees primitive operations. The public TorchFunctionMode sees each of their many spellings."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds


def scan(
    body: Callable[..., list[Tensor]],
    states: list[Tensor],
    sequences: list[Tensor],
    constants: Sequence[Tensor],
) -> Any:
    """The operator that becomes ONNX's Scan. It has no public name yet."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(body, states, sequences, tuple(constants))


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Keep a trace from assuming that a dynamic axis is over 1. `export` has no such option."""
    from torch.fx.experimental import _config

    patch: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    return patch


def size_formula(size: torch.SymInt) -> tuple[Any, int]:
    """A traced size's SymPy expression, and its value in the example."""
    return size.node.expr, size.node.hint


def size_guards(size: torch.SymInt) -> tuple[dict[Any, Any], list[Any]]:
    """Each symbol's range, and the comparisons made, in the trace that `size` belongs to.

    An ExportedProgram publishes only the ranges.
    """
    shapes = size.node.shape_env
    checks = [check for each in shapes.deferred_runtime_asserts.values() for check in each]
    return shapes.var_to_range, [shapes.replace(each.expr) for each in (*shapes.guards, *checks)]

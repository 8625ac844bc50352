"""The layers that run a cell over sequences, in one direction or in both."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchport.nn.cells import Cell, StackedRNNCells, Step, is_built_in, is_unmodified, state_shapes
from torchport.nn.sequences import compact, reverse, run_cell, run_with_dropout, spread, take_steps
from torchport_compat import checks
from torchport_compat.errors import ConfigError

States = Tensor | Sequence[Tensor]

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda forward, backward: [torch.cat([forward, backward], dim=-1)],
    "sum": lambda forward, backward: [forward + backward],
    "mul": lambda forward, backward: [forward * backward],
    "ave": lambda forward, backward: [(forward + backward) / 2],
    None: lambda forward, backward: [forward, backward],
}


class RNN(nn.Module):
    """Run a cell over `[batch, time, features]`, as Keras's `RNN` does.

    Args:
        cell: A cell, or a list of cells to stack.
        return_sequences: Return every step's output, and not only the last.
        return_state: Return the list `[output, *final_states]`.
        go_backwards: Read the input from its end. Outputs come in the order of reading.
        stateful: Start each batch from the last one's final states, until `reset_states`.
            No gradient flows between batches. The states are part of the `state_dict`.
        unroll: Step through the cell in Python, and never use a fused kernel.
        return_sequence: Another spelling of `return_sequences`.
        dropout: The share of the input that a built-in cell drops in training. As in Keras, each
            gate has its own mask, which lasts for the whole sequence.
        recurrent_dropout: The same for the state.
        shared_dropout: Give all gates one mask, as Keras's `implementation=2` does.

    Example:
        >>> from torchport.nn import LSTMCell
        >>> RNN(LSTMCell(3, 8), return_sequences=True)(torch.zeros(2, 5, 3)).shape
        torch.Size([2, 5, 8])
    """

    dropout = recurrent_dropout = 0.0
    shared_dropout = False

    def __init__(
        self,
        cell: nn.Module | Sequence[nn.Module],
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        *,
        return_sequence: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        shared_dropout: bool = False,
    ) -> None:
        super().__init__()
        self.cell = StackedRNNCells(cell) if isinstance(cell, Sequence | nn.ModuleList) else cell
        self.state_shapes = state_shapes(self.cell)
        self.return_sequences = return_sequences or return_sequence
        self.return_state = return_state
        self.go_backwards = go_backwards
        self.stateful = stateful
        self.unroll = unroll
        self.dropout = checks.number("dropout", dropout, least=0, most=1)
        self.recurrent_dropout = checks.number(
            "recurrent_dropout", recurrent_dropout, least=0, most=1
        )
        self.shared_dropout = shared_dropout
        # Not buffers: DDP would overwrite each process's states with the first one's.
        self.states: list[Tensor] | None = None

    def forward(
        self,
        inputs: Tensor | Sequence[Tensor],
        initial_state: States | None = None,
        lengths: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Any:
        """Run the cell.

        Args:
            inputs: `[batch, time, features]`, or the list `[inputs, *initial_state]`.
            initial_state: One `[batch, size]` tensor for each state. Zeros by default.
            lengths: Each sequence's length, as `sequence_length` in `tf.nn.dynamic_rnn`. Past
                it the outputs are zero and the states stay as they are.
            mask: `[batch, time]` booleans, in place of `lengths`, as in Keras. Where one is False
                the states stay as they are, and the output before it is repeated.
        """
        inputs, states = _separate(inputs, initial_state)
        lengths = _checked_lengths(inputs, lengths)
        if states is not None:
            self._check_states(states, inputs.shape[0])
        elif self.stateful:
            states = self._carried_states(inputs)
        if self.go_backwards:
            inputs = reverse(inputs, lengths)
        if mask is not None:
            _check_mask(inputs, mask, lengths)
            mask = mask.flip(1) if self.go_backwards else mask
            inputs, lengths = compact(inputs, mask), mask.sum(dim=1)
        output, states = self._run(self.cell, inputs, states, lengths, self.return_sequences)
        if mask is not None and self.return_sequences:
            output = spread(output, mask)
        if self.stateful:
            self.states = [state.detach().clone() for state in states]
        return [output, *states] if self.return_state else output

    def reset_states(self, states: States | None = None) -> None:
        """Start the next batch from `states`, or from zeros at any batch size."""
        if not self.stateful:
            raise ConfigError("This RNN keeps no states to reset. Make it with stateful=True.")
        if states is not None:
            states = [torch.as_tensor(state).detach().clone() for state in _as_list(states)]
            self._check_states(states, states[0].shape[0] if states else 0)
        self.states = states

    def extra_repr(self) -> str:
        flags = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll")
        return ", ".join(f"{flag}=True" for flag in flags if getattr(self, flag))

    def _run(
        self,
        cell: nn.Module,
        inputs: Tensor,
        states: list[Tensor] | None,
        lengths: Tensor | None,
        every_step: bool,
    ) -> Step:
        if isinstance(cell, StackedRNNCells) and is_unmodified(cell, StackedRNNCells):
            # One whole layer after another computes the same, and lets each use a fused kernel.
            final = []
            for depth, own in enumerate(cell.split(states or []), 1):
                feeds_on = every_step or depth < len(cell.cells)
                inputs, own = self._run(cell.cells[depth - 1], inputs, own, lengths, feeds_on)
                final += own
            return inputs, final
        if isinstance(cell, Cell) and inputs.shape[2:] != (cell.input_size,) and is_built_in(cell):
            raise ConfigError(
                f"{cell} takes [batch, time, {cell.input_size}], but got {list(inputs.shape)}."
            )
        outputs, states = self._run_cell(cell, inputs, states, lengths)
        if every_step:
            return outputs, states
        if lengths is not None:
            return take_steps(outputs, (lengths[:, None] - 1).clamp(min=0)).squeeze(1), states
        return states[0] if is_built_in(cell) else outputs[:, -1], states

    def _run_cell(
        self, cell: nn.Module, inputs: Tensor, states: list[Tensor] | None, lengths: Tensor | None
    ) -> Step:
        rates = self.dropout, self.recurrent_dropout
        if not (self.training and any(rates)):
            return run_cell(cell, inputs, states, lengths, unroll=self.unroll)
        if not is_built_in(cell):
            raise ConfigError(
                f"Only built-in cells take dropout. Apply dropout inside {cell} instead."
            )
        return run_with_dropout(cell, inputs, states, lengths, rates, self.shared_dropout)

    def _carried_states(self, inputs: Tensor) -> list[Tensor] | None:
        if not self.states:
            return None
        if self.states[0].shape[0] != inputs.shape[0]:
            raise ConfigError(
                f"This stateful RNN holds states for a batch size of {self.states[0].shape[0]}, "
                f"but got a batch of {inputs.shape[0]}. Keep the batch size fixed (drop a short "
                "last batch), or call reset_states() first."
            )
        # A copy, because states left by an evaluation in inference mode cannot enter autograd.
        dtype = inputs.dtype if inputs.is_floating_point() else None
        return [state.to(inputs.device, dtype, copy=True) for state in self.states]

    def _check_states(self, states: Sequence[Tensor], batch_size: int) -> None:
        expected = [[batch_size, *shape] for shape in self.state_shapes]
        given = [list(state.shape) for state in states]
        if given != expected:
            raise ConfigError(f"Expected states of the shapes {expected}, but got {given}.")

    def _state_keys(self, prefix: str) -> list[str]:
        return [f"{prefix}state_{index}" for index in range(len(self.state_shapes))]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.states:
            destination.update(zip(self._state_keys(prefix), self.states, strict=True))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        states = [state_dict.pop(key) for key in self._state_keys(prefix) if key in state_dict]
        if self.stateful:
            self.reset_states(states or None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Bidirectional(nn.Module):
    """Run an `RNN` forwards and another backwards, and merge their outputs step by step.

    `initial_state` and the returned states list the forward layer's first.

    Args:
        layer: The forward layer.
        merge_mode: "concat", "sum", "mul", "ave", or None for a list of both outputs.
        backward_layer: An `RNN` that reads the other way. By default a copy of `layer` with freshly
            initialized weights.

    Example:
        >>> from torchport.nn import GRUCell
        >>> Bidirectional(RNN(GRUCell(3, 8)))(torch.zeros(2, 5, 3)).shape
        torch.Size([2, 16])
    """

    def __init__(
        self, layer: RNN, merge_mode: str | None = "concat", backward_layer: RNN | None = None
    ) -> None:
        super().__init__()
        if not isinstance(layer, RNN) or not isinstance(backward_layer, RNN | None):
            raise ConfigError("Bidirectional wraps RNN layers. Put a cell in RNN(cell) first.")
        if merge_mode not in _MERGES:
            raise ConfigError(f"merge_mode must be one of {list(_MERGES)}, not {merge_mode!r}.")
        self.merge_mode = merge_mode
        self.forward_layer = layer
        self.backward_layer = _mirror(layer) if backward_layer is None else backward_layer
        if self.backward_layer.go_backwards == layer.go_backwards:
            raise ConfigError("backward_layer must read the other way: give it go_backwards=True.")
        for flag in ("return_sequences", "return_state", "stateful"):
            if getattr(layer, flag) != getattr(self.backward_layer, flag):
                raise ConfigError(f"layer and backward_layer must have the same {flag}.")

    def forward(
        self,
        inputs: Tensor | Sequence[Tensor],
        initial_state: States | None = None,
        lengths: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Any:
        """Take the arguments of `RNN.forward`."""
        inputs, states = _separate(inputs, initial_state)
        lengths = _checked_lengths(inputs, lengths)
        split = len(self.forward_layer.state_shapes)
        masked = {} if mask is None else {"mask": mask}  # a subclass's forward may take none
        forward, *forward_states = _as_list(
            self.forward_layer(inputs, states and states[:split], lengths, **masked)
        )
        backward, *backward_states = _as_list(
            self.backward_layer(inputs, states and states[split:], lengths, **masked)
        )
        if self.backward_layer.return_sequences:
            backward = reverse(backward, lengths)
        results = [*_MERGES[self.merge_mode](forward, backward), *forward_states, *backward_states]
        return results[0] if len(results) == 1 else results

    def reset_states(self) -> None:
        """Start the next batch from zeros, in both directions."""
        self.forward_layer.reset_states()
        self.backward_layer.reset_states()


def _mirror(layer: RNN) -> RNN:
    mirrored = copy.deepcopy(layer)
    mirrored.go_backwards = not layer.go_backwards
    # Inner layers first, so that a cell's own reset_parameters has the last word.
    for module in reversed(list(mirrored.modules())):
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return mirrored


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _separate(
    inputs: Tensor | Sequence[Tensor], initial_state: States | None
) -> tuple[Tensor, list[Tensor] | None]:
    sequences, *states = _as_list(inputs)
    if states and initial_state is not None:
        raise ConfigError("Give the initial state either after the inputs or by name, not both.")
    if sequences.dim() < 2 or sequences.shape[1] == 0:
        raise ConfigError(
            f"An RNN takes [batch, time, features] with a step or more, not {[*sequences.shape]}."
        )
    return sequences, (states or None) if initial_state is None else _as_list(initial_state)


def _check_mask(inputs: Tensor, mask: Tensor, lengths: Tensor | None) -> None:
    if lengths is not None:
        raise ConfigError("Give either lengths or a mask, not both.")
    if mask.shape != inputs.shape[:2] or mask.dtype != torch.bool:
        raise ConfigError(
            f"mask must be booleans of the shape {list(inputs.shape[:2])}, but is {mask.dtype} of "
            f"the shape {list(mask.shape)}."
        )


def _checked_lengths(inputs: Tensor, lengths: Tensor | None) -> Tensor | None:
    if lengths is None:
        return None
    lengths = torch.as_tensor(lengths, device=inputs.device)
    if lengths.shape != inputs.shape[:1] or lengths.is_floating_point():
        raise ConfigError(
            f"lengths must hold one integer for each of the {inputs.shape[0]} sequences, but is "
            f"{lengths.dtype} of the shape {list(lengths.shape)}."
        )
    return lengths.long().clamp(0, inputs.shape[1])

"""A training step of our recurrent layers against torch's own, on one thread."""

from collections.abc import Callable
from functools import partial

import torch
from harness import compare, time_calls

from torchport import nn

# batch, time, features, units
SIZES = [(32, 50, 64, 128), (64, 100, 128, 256), (16, 20, 32, 64)]
ROUNDS, SECONDS_PER_ROUND = 21, 0.1


def training_step(layer: torch.nn.Module, x: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        layer(x)[0].square().mean().backward()
        optimizer.step()

    step()
    return step


def race(stock: torch.nn.RNNBase, cell: torch.nn.Module, batch: int, time: int) -> None:
    x = torch.randn(batch, time, stock.input_size)
    ours = nn.RNN(cell, return_sequences=True, return_state=True)
    steps = {f"torch.nn.{stock.mode}": training_step(stock, x), "torchport": training_step(ours, x)}
    calls = 1 + int(SECONDS_PER_ROUND / time_calls(steps["torchport"]).seconds)
    compare(
        f"{stock.mode} of {stock.hidden_size} units on {list(x.shape)}: one training step",
        {name: partial(time_calls, step, calls) for name, step in steps.items()},
        ROUNDS,
    )


def main() -> None:
    torch.set_num_threads(1)
    for batch, time, *sizes in SIZES:
        race(torch.nn.LSTM(*sizes, batch_first=True), nn.LSTMCell(*sizes), batch, time)
    batch, time, *sizes = SIZES[0]
    race(torch.nn.GRU(*sizes, batch_first=True), nn.GRUCell(*sizes, reset_after=True), batch, time)


if __name__ == "__main__":
    main()

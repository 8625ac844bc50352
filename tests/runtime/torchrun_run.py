"""What each node runs for `test_nodes.py`: a step to stop at, and one to die at."""

import os
import signal
import sys

import torch

import torchport
from tests.runtime.toy import Toy, data
from torchport.runtime import StepCallback


class Die(StepCallback):
    def on_step_end(self, trainer, module, step):
        if trainer.global_rank == 1 and step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder, max_steps, hooks=(), **settings):
    config = {"seed": 0, "save_checkpoints_steps": 2, **settings}
    batches = torchport.array_input_fn(*data(), batch_size=3, shuffle=True)
    return (
        torchport.Estimator(Toy(dropout=0.2), folder, config)
        .train(batches, hooks, max_steps=max_steps)
        .module
    )


if __name__ == "__main__":
    module = train("run", int(sys.argv[1]), [Die()], num_nodes=2)
    torch.save(module.state_dict(), f"{os.environ['RANK']}.pt")

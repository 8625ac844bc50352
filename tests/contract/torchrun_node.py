"""What each node runs: every front end trains, evaluates and trains again."""

import os
import sys
from pathlib import Path

import torch

from tests.contract.entry import BATCH, STEPS, all_entries
from tests.helpers.weights import weights

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    for entry in all_entries():
        run = entry.open(folder / entry.name, num_nodes=2)
        run.train(entry.input_fn(BATCH // 2), max_steps=5)
        results = run.evaluate(entry.input_fn(5)) if entry.evaluates else {}
        run.train(entry.input_fn(BATCH // 2), max_steps=STEPS)
        torch.save((weights(run.module), results), folder / f"{entry.name}-{rank}.pt")

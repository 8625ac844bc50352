"""Trains and evaluates every front end on two of XLA's CPU devices."""

import sys
from pathlib import Path

import lightning
import torch

from tests.contract.entry import BATCH, all_entries
from tests.contract.xla_work import ROWS
from tests.helpers.weights import weights
from torchport_compat.torch_utils.trees import leaves


class Layouts(lightning.Callback):
    """The length of each batch's features, and how XLA has split them."""

    def __init__(self):
        self.seen = set()

    def on_train_batch_start(self, trainer, module, batch, index):
        import torch_xla

        features = next(leaves(batch))
        self.seen.add((len(features), torch_xla._XLAC._get_xla_sharding_spec(features)))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for entry in all_entries():
        layouts = Layouts()
        for steps in [3, 7]:
            run = entry.open(
                folder / entry.name, accelerator="xla", devices=2, gradient_clip_val=0.05
            )
            data = entry.input_fn(BATCH // 2, rows=ROWS)
            run.train(data, max_steps=steps, hooks=[entry.recipe(), layouts])
        # The second round has one batch, of three examples.
        results = run.evaluate(entry.input_fn(BATCH // 2, rows=11)) if entry.evaluates else {}
        outcome = {"steps": steps, "weights": weights(run.module), "results": results}
        torch.save({**outcome, "layouts": layouts.seen}, folder / f"{entry.name}.pt")

"""How a front end joins the contract test: a file in `entries/` that defines `ENTRIES`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import torch

import torchport

FEATURES, CLASSES, ROWS, BATCH = 6, 3, 44, 8
STEPS = 14  # over two passes, the last batch of each being short


@dataclass(frozen=True)
class Entry:
    """A small model of `FEATURES` inputs and `CLASSES` classes, without batch norm.

    Attributes:
        make: From a dropout rate to the LightningModule. The caller seeds its weights.
        batch: From features and class indices to what the module takes as a batch.
        pruned: A recipe pattern that matches some of its weight matrices.
        driver: From (dropout, model_dir, config) to an object like `Estimator`, with a `module`.
            Only a front end that is more than one module needs it.
        evaluates: Whether it has an `evaluate_batch` that gives a "loss".
        constant_rate: Whether it leaves the learning rate to a scheduler.
        per_batch: Results that TensorFlow defines as a mean over batches, whatever their sizes.
    """

    name: str
    make: Callable
    batch: Callable = lambda x, y: (x, y)
    pruned: str = "re:.*weight"
    driver: Callable | None = None
    evaluates: bool = True
    constant_rate: bool = True
    per_batch: tuple[str, ...] = ()

    def assert_same_results(self, one, other):
        """For evaluations of the same examples in other batches."""
        same = dict.fromkeys(self.per_batch, 0)
        assert one | same == pytest.approx(other | same, abs=1e-5)

    def module(self, dropout=0.0):
        torch.manual_seed(0)
        return self.make(dropout)

    def open(self, model_dir=None, dropout=0.0, **settings):
        config = torchport.RunConfig(seed=1, **settings)
        if self.driver is None:
            return torchport.Estimator(self.module(dropout), model_dir, config)
        torch.manual_seed(0)
        return self.driver(dropout, model_dir, config)

    def examples(self, rows=ROWS):
        generator = torch.Generator().manual_seed(2)
        x = torch.randn(rows, FEATURES, generator=generator)
        return x, x[:, :CLASSES].argmax(1)

    def input_fn(self, batch_size=BATCH, rows=ROWS):
        x, y = self.examples(rows)
        batches = [
            self.batch(*b) for b in zip(x.split(batch_size), y.split(batch_size), strict=True)
        ]
        return lambda: batches

    def loader(self, batch_size=BATCH, rows=ROWS, **options):
        def collate(examples):
            return self.batch(*torch.utils.data.default_collate(examples))

        dataset = torch.utils.data.TensorDataset(*self.examples(rows))
        return torch.utils.data.DataLoader(dataset, batch_size, collate_fn=collate, **options)

    def recipe(self, **options):
        return torchport.RecipeCallback(self.recipe_text(), steps_per_epoch=4, **options)

    def recipe_text(self):
        """Prunes from step 3 to step 12, and halves the rate every epoch."""
        return f"""
        modifiers:
          - !LearningRateModifier
            start_epoch: 0
            lr_class: ExponentialLR
            lr_kwargs: {{gamma: 0.5}}
            init_lr: 0.02
          - !GMPruningModifier
            params: ["{self.pruned}"]
            init_sparsity: 0.1
            final_sparsity: 0.5
            start_epoch: 0.5
            end_epoch: 3
            update_frequency: 0.5
        """


def all_entries():
    files = sorted((Path(__file__).parent / "entries").glob("*.py"))
    return [e for f in files for e in import_module(f"tests.contract.entries.{f.stem}").ENTRIES]

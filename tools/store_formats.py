"""Store a checkpoint, a native recipe and a name map in the present formats.

Run this once for each new format version, with the folder `tests/fixtures/formats/<version>`, and
never again: `tests/test_formats.py` holds every later release to opening what it wrote.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import torchport
from torchport.demo import DigitsNet, copy_run, load_digits
from torchport.recipes import load_recipe

NAME_MAP = """\
format_version: 1
rules:
  - {from: net/conv1, to: features.0}
  - {from: net/logits/kernel, to: classifier.weight,
     transform: [transpose, {channels_first: [1, 16]}]}
"""

COMPRESSION = """\
modifiers:
  - !QuantizationModifier
    scheme: {weights: {symmetric: true, strategy: channel}}
    freeze_bn_stats_epoch: 1
  - !MFACPruningModifier
    params: [classifier.weight]
    init_sparsity: 0.5
    final_sparsity: 0.75
    start_epoch: 1
    end_epoch: 2
    update_frequency: 1
    num_grads: 3
"""


def store_compression(target: Path) -> None:
    """A run that is quantized, and holds two gradients for the update of its next step."""
    x, y = load_digits()
    target.mkdir()
    recipe = load_recipe(COMPRESSION)
    recipe.save(target / "recipe.yaml")
    module = torchport.ClassificationEstimatorModule(DigitsNet(), recipe_path=recipe.to_yaml())
    with tempfile.TemporaryDirectory() as folder:
        estimator = torchport.Estimator(module, folder, {"seed": 0})
        estimator.train(torchport.array_input_fn(x[:200, None], y[:200], 50), max_steps=8)
        (target / "torchport-8.ckpt").write_bytes(estimator.latest_checkpoint().read_bytes())
    np.save(target / "logits.npy", module.model.eval()(torch.tensor(x[:8, None])).detach())


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    (target / "map.yaml").write_text(NAME_MAP)
    store_compression(target / "compression")
    with tempfile.TemporaryDirectory() as folder:
        run, (x, y) = copy_run(folder), load_digits()
        load_recipe(run / "recipe.yaml").save(target / "recipe.yaml")
        module = torchport.ClassificationEstimatorModule(
            DigitsNet(),
            optimizer="MomentumOptimizer",
            optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
            recipe_path=target / "recipe.yaml",
            keep_learning_rate=True,
        )
        estimator = torchport.Estimator(module, run, {"seed": 0})
        estimator.train(torchport.array_input_fn(x[:1500, None], y[:1500], 50), max_steps=125)
        (target / "torchport-125.ckpt").write_bytes(estimator.latest_checkpoint().read_bytes())

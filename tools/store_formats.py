"""Store a checkpoint, a native recipe and a name map in the present formats.

Run this once for each new format version, with the folder `tests/fixtures/formats/<version>`, and
never again: `tests/test_formats.py` holds every later release to opening what it wrote.
"""

import sys
import tempfile
from pathlib import Path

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

if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    (target / "map.yaml").write_text(NAME_MAP)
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

"""Prune and quantize a ResNet-18 on the bundled digits by a recipe, and run it in ONNX Runtime.

    python tools/check_quantized_resnet.py [RECIPE]

A recipe may use the layer names of SparseML's own ResNet.
"""

import sys
import tempfile
from pathlib import Path

import torch
from _compressed import judge
from bench.resnet import resnet

import torchport
from torchport.demo import load_digits

TRAINING_ROWS = 1500
RECIPE = """
modifiers:
  - !EpochRangeModifier
    end_epoch: 7
  - !LearningRateFunctionModifier
    lr_func: cosine
    init_lr: 0.05
    final_lr: 0.001
    end_epoch: 7
  - !GMPruningModifier
    params: ["re:sections.*conv.*weight"]
    init_sparsity: 0.2
    final_sparsity: 0.8
    start_epoch: 1
    end_epoch: 4
    update_frequency: 0.5
  - !QuantizationModifier
    start_epoch: 5
    submodules: [input, sections]
    disable_quantization_observer_epoch: 6
    freeze_bn_stats_epoch: 6
"""


def main(recipe: str = RECIPE) -> int:
    torch.manual_seed(0)
    images, labels = map(torch.from_numpy, load_digits())
    images = torch.nn.functional.interpolate(images[:, None], 32, mode="bilinear").repeat(
        1, 3, 1, 1
    )
    module = torchport.ClassificationEstimatorModule(
        resnet(18, classes=10, width=16),
        optimizer="MomentumOptimizer",
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
        recipe_path=recipe,
    )
    data = torchport.array_input_fn(
        images[:TRAINING_ROWS], labels[:TRAINING_ROWS], 50, shuffle=True
    )
    torchport.Estimator(module, config={"seed": 0}).train(data)
    zeros = sum(int((~mask).sum()) for mask in module.recipe_callback.masks.values())
    x, y = images[TRAINING_ROWS:], labels[TRAINING_ROWS:]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "resnet.onnx")
        report = torchport.export_onnx(module.model, path, (x[:8],), input_names=["x"])
        return judge(report, {"x": x}, module.model.eval()(x), y, zeros=zeros, accuracy=0.85)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

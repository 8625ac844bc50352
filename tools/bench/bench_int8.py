"""A ResNet-18 in ONNX Runtime on one thread: its float export against its int8 ones."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
from bench_export import open_session
from harness import compare, time_calls
from resnet import resnet

import torchport

ROUNDS = 21
RECIPE = "modifiers:\n  - !QuantizationModifier\n    start_epoch: 0\n"


def trained(net: torch.nn.Module, form: str | None) -> torch.nn.Module:
    """A copy after two steps on noise, which is all that its observers need."""
    module = torchport.ClassificationEstimatorModule(
        copy.deepcopy(net),
        optimizer="GradientDescentOptimizer",
        optimizer_params={"learning_rate": 1e-3},
        recipe_path=RECIPE if form else None,
        recipe_options={"quantization_form": form},
    )
    batches = [(torch.randn(2, 3, 224, 224), torch.randint(1000, (2,)))]
    return torchport.Estimator(module).train(batches, steps=2).module.model


def main() -> None:
    torch.manual_seed(0)
    net, image = resnet(18), torch.randn(1, 3, 224, 224)
    with tempfile.TemporaryDirectory() as folder:
        runs, sizes = {}, {}
        for name, form in {
            "float": None,
            "int8, legacy": "legacy",
            "int8, scheme": "scheme",
        }.items():
            path = Path(folder, f"{form}.onnx")
            torchport.export_onnx(trained(net, form), path, (image,), input_names=["x"])
            run = partial(open_session(path).run, None, {"x": image.numpy()})
            runs[name], sizes[name] = partial(time_calls, run, 3), path.stat().st_size
    compare("ResNet-18, one image of 224 x 224", runs, ROUNDS)
    for name, size in sizes.items():
        print(f"  {name:<28}{size / 1e6:>8.1f} MB{size / sizes['float']:>8.3f}")


if __name__ == "__main__":
    main()

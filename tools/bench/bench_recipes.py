"""What pruning costs: a mask update against a full sort, and a step with masks against one without.

Usage: bench_recipes.py [--small]
"""

import sys
import time
from functools import partial

import torch
from harness import Sample, compare, time_calls
from torch import nn

import torchport
from torchport.recipes import RecipeCallback, Schedule, load_recipe
from torchport.recipes.pruning import Pruners
from torchport.runtime import StepCallback
from torchport.sparsity.masks import Masks
from torchport.sparsity.names import ParameterNames

SIDES = ("tensorflow", "pytorch")
ONE_SHOT = """
- !GMPruningModifier
  params: __ALL__
  init_sparsity: 0.8
  final_sparsity: 0.8
  start_epoch: 0
  end_epoch: 0
  update_frequency: 1
"""


def update_by_sort(layer):
    scores = layer.weight.abs()
    threshold = scores.flatten().sort().values[round(0.8 * scores.numel()) - 1]
    layer.weight.mul_(scores > threshold)


def our_update(layer, side):
    names, masks = ParameterNames(layer), Masks()
    schedule = Schedule(names.resolve(load_recipe(ONE_SHOT, side=side)), 1)
    pruners = Pruners(schedule, masks, names, {})
    masks.bind(names.parameters, ["weight"], pruners.drifting)
    return partial(pruners.update, schedule.span(schedule.recipe.pruners[0])[0])


@torch.no_grad()
def time_update(width, side):
    torch.manual_seed(0)
    layer = nn.Linear(width, width)
    sample = time_calls(our_update(layer, side) if side else partial(update_by_sort, layer))
    assert abs((layer.weight == 0).float().mean() - 0.8) < 1e-4
    return sample


class StepTimes(StepCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, trainer, module, step):
        self.ends.append(time.perf_counter())


def convolutional_net():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10))


def time_step(steps, side):
    """The median step of an Estimator, once the only mask update is past."""
    torch.manual_seed(0)
    batch, times = (torch.randn(64, 3, 32, 32), torch.randint(10, (64,))), StepTimes()
    hooks = [times, RecipeCallback(ONE_SHOT, side=side)] if side else [times]
    module = torchport.ClassificationEstimatorModule(convolutional_net(), optimizer="AdamOptimizer")
    estimator = torchport.Estimator(module, None, torchport.RunConfig(accelerator="cpu"))
    estimator.train(lambda: [batch], steps=steps + 3, hooks=hooks)
    return Sample(torch.tensor(times.ends[2:], dtype=torch.float64).diff().median().item())


def contenders(peer, measure):
    return {peer: partial(measure, None)} | {
        f"{side} side": partial(measure, side) for side in SIDES
    }


if __name__ == "__main__":
    width, rounds = (1000, 1) if "--small" in sys.argv else (5000, 3)
    title = f"One mask update on {width * width:,} weights"
    compare(title, contenders("full sort", partial(time_update, width)), rounds)
    title = "One step of a convolutional net, batch 64, with every kernel masked"
    # The cost is small beside a machine's drift, so the rounds are short and many.
    compare(title, contenders("no masks", partial(time_step, 3)), 13 * rounds)

"""Quantization and distillation in the modules that `translate` writes."""

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.callbacks import Losses
from tests.recipes.helpers import modifier, recipe
from tests.translation.training.cases import batches_of, case_of, folder_of, translated
from torchport import demo
from torchport.quantization.layers import quantizers_in
from torchport.recipes import RecipeCallback
from torchport.recipes.divergence import distillation_loss
from torchport_compat.errors import ConfigError

QUANTIZE = modifier("Quantization", start_epoch=0)
ONLY_TEACHER = modifier("Distillation", hardness=1)


def batches(name):
    return batches_of(np.load(folder_of(name) / "train.npz"), case_of(name)["inputs"])


def test_the_moving_averages_of_a_quantized_network_go_on_in_floats(tmp_path):
    module = translated("averaged", tmp_path, recipe=recipe(QUANTIZE)).load()
    before = [weight.clone() for weight in module.averaged.parameters()]
    torchport.Estimator(module).train(batches("averaged"), steps=2)
    assert quantizers_in(module.network)
    assert not quantizers_in(module.averaged)
    assert not any(map(torch.equal, before, module.averaged.parameters()))


def test_a_step_that_reads_inner_values_learns_the_teachers_outputs(tmp_path):
    training = translated("centre_loss", tmp_path)
    assert "self.network.features(" in (tmp_path / "training.py").read_text()
    student, teacher, data = training.load(), training.Training(), batches("centre_loss")
    inputs, losses = student.example_inputs(data[0]), Losses()
    expected = distillation_loss([(student(*inputs), teacher(*inputs))], 2).item()
    callback = RecipeCallback(recipe(ONLY_TEACHER), teacher=teacher)
    torchport.Estimator(student).train(data, [callback, losses], steps=1)
    assert losses.values == pytest.approx([expected], rel=1e-5)
    assert "features" not in vars(student.network)

    student.network.forward = lambda *x: student.network.features(*(2 * each for each in x))[0]
    with pytest.raises(ConfigError, match="never calls the network"):
        torchport.Estimator(student).train(data, [callback], steps=1)


def test_translate_says_the_form_and_asks_for_a_teacher_and_checks_the_layers(tmp_path):
    run = demo.copy_run(tmp_path / "run")
    report = str(torchport.translate(run, tmp_path / "a", recipe=recipe(QUANTIZE, ONLY_TEACHER)))
    assert "quantization in the legacy form" in report
    assert "give teacher= to the RecipeCallback" in report
    text = recipe(modifier("Quantization", submodules=["absent"]))
    with pytest.raises(ConfigError, match="'absent' matches no layer"):
        torchport.translate(run, tmp_path / "b", recipe=text)

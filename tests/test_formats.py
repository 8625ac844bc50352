"""What a release stored must open in every later one. `tools/store_formats.py` wrote these."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.digits import IMAGES, LABELS, classifier
from torchport.demo import DigitsNet
from torchport.demo.digits import DATA

TENSORFLOW = dict(np.load(DATA / "tensorflow.npz"))
VERSIONS = sorted((Path(__file__).parent / "fixtures/formats").iterdir())

pytestmark = pytest.mark.parametrize("stored", VERSIONS, ids=lambda folder: folder.name)


def test_the_checkpoint_and_the_recipe_go_on_along_tensorflows_curve(stored, tmp_path):
    run, curve = shutil.copytree(stored, tmp_path / "run"), Losses()
    module = classifier(recipe_path=run / "recipe.yaml", keep_learning_rate=True)
    input_fn = torchport.array_input_fn(IMAGES[:1500, None], LABELS[:1500], 50)
    torchport.Estimator(module, run).train(input_fn, [curve], max_steps=140)
    np.testing.assert_allclose(curve.values, TENSORFLOW["next_losses"][5:20], rtol=1e-4)


def test_the_name_map_gives_tensorflows_outputs(stored):
    net, images = DigitsNet().eval(), torch.from_numpy(IMAGES[1500:, None])
    torchport.load_tf_checkpoint(
        net, DATA / "tf_run", example_inputs=(images,), name_map=stored / "map.yaml"
    )
    np.testing.assert_allclose(net(images).detach(), TENSORFLOW["logits"], atol=1e-4, rtol=0)


def test_a_quantized_run_gives_its_outputs_and_prunes_on(stored, tmp_path):
    if stored.name == "1":
        pytest.skip("quantization came with format 2")
    run = shutil.copytree(stored / "compression", tmp_path / "run")
    module = torchport.ClassificationEstimatorModule.load_from_checkpoint(
        run / "torchport-8.ckpt", model=DigitsNet(), recipe_path=run / "recipe.yaml"
    )
    logits = module.eval()(torch.from_numpy(IMAGES[:8, None])).detach()
    assert module.model.classifier.quantization.weights.has_range
    np.testing.assert_allclose(logits, np.load(run / "logits.npy"), atol=1e-3)
    input_fn = torchport.array_input_fn(IMAGES[:200, None], LABELS[:200], 50)
    torchport.Estimator(module, run).train(input_fn, steps=1)
    assert (module.model.classifier.weight == 0).float().mean() == 0.75

"""Three iterations from the original's initial weights, on its batches."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from tests.adanet.searches import (
    FIXTURES,
    HELD_OUT,
    STEPS,
    assert_iteration_matches,
    batches,
    logits_of,
    recorded_settings,
    search,
)
from torchport.runtime import StepCallback


class OriginalWeights(StepCallback):
    def __init__(self, recorded):
        self.recorded = recorded

    def on_step_start(self, trainer, module, step):
        if module.steps_taken:
            return
        for key, member in module.subnetworks.items():
            layers = [layer for layer in member.modules() if isinstance(layer, nn.Linear)]
            for index, layer in enumerate(layers):
                scope = f"start/adanet/iteration_{module.number}/subnetwork_{key}"
                kernel = self.recorded[f"{scope}/dense{f'_{index}' if index else ''}/kernel"]
                layer.weight.data.copy_(torch.from_numpy(kernel.T))
                layer.bias.data.zero_()


@pytest.mark.parametrize("name", ["scalar", "vector", "matrix", "two_heads"])
def test_winners_weights_losses_and_metrics_are_the_originals(name, tmp_path):
    recorded = dict(np.load(FIXTURES / f"{name}.npz"))
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    settings, labels = recorded_settings(name)
    estimator = search(tmp_path, **settings)
    for _ in range(3):
        estimator.train(batches(labels=labels), [OriginalWeights(recorded)], steps=STEPS)
        assert_iteration_matches(estimator.module, recorded)

    for number, theirs in enumerate(expected["architectures"]):
        ours = json.loads((tmp_path / f"architecture-{number}.json").read_text())
        assert ours.keys() == {*theirs, "format_version"}
        for key in ("ensemble_candidate_name", "ensembler_name", "subnetworks", "global_step"):
            assert ours[key] == theirs[key]
        # Where the previous ensemble wins, the original leaves out its index, which is 0.
        assert ours["replay_indices"] == [*theirs["replay_indices"], 0][: number + 1]

    key = "kind/logits" if name == "two_heads" else "logits"
    np.testing.assert_allclose(logits_of(estimator, key), recorded["logits"], atol=1e-4)
    metrics = estimator.evaluate(batches(HELD_OUT, labels))
    theirs = {k: v for k, v in expected["metrics"].items() if not k.startswith("best_ensemble")}
    assert metrics.pop("adanet_loss") >= metrics["loss"]
    assert metrics == pytest.approx(theirs, abs=1e-4)

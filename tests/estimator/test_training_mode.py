"""Networks and layers that were left in evaluation mode."""

import pytest
import torch

from tests.helpers.digits import TEST, TRAIN, classifier
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from torchport import Estimator
from torchport.demo import DigitsNet


def seeded_net():
    torch.manual_seed(0)
    return DigitsNet()


@pytest.mark.parametrize("stock", [False, True])
def test_a_network_left_in_evaluation_mode_trains_in_training_mode(stock):
    usual, left = classifier(seeded_net()), classifier(seeded_net().eval())
    for module in (usual, left):
        if stock:
            make_trainer(max_steps=2).fit(module, TRAIN)
        else:
            Estimator(module).train(TRAIN, steps=2)
    assert_same_weights(left, usual)
    assert not any(layer.training for layer in left.model.modules())


def test_a_layer_in_evaluation_mode_stays_so():
    net = DigitsNet()
    norm = net.features[1].eval()
    Estimator(classifier(net)).train(TRAIN, steps=1).evaluate(TEST)
    assert not norm.training
    assert not norm.running_mean.any()

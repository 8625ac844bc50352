from functools import partial

import torchport
from tests.contract.entry import CLASSES, STEPS, Entry
from torchport import adanet


def driver(dropout, model_dir, config, iteration_steps=5):
    generator = adanet.simple_dnn.Generator(
        optimizer=partial(torchport.optim.create, "AdamOptimizer", learning_rate=0.01),
        layer_size=8,
        initial_num_layers=1,
        learn_mixture_weights=True,
        dropout=dropout,
    )
    options = {"adanet_lambda": 0.01, "use_bias": True, "force_grow": True, "verbose": False}
    head = adanet.MultiClassHead(CLASSES)
    return adanet.Estimator(
        head, generator, iteration_steps, model_dir=model_dir, config=config, **options
    )


def make(dropout):
    return driver(dropout, None, None, iteration_steps=STEPS).module


ENTRIES = [Entry("adanet", make, driver=driver)]

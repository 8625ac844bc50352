"""Grow an ensemble of dense networks on the digits, and print its accuracy on held-out images."""

import argparse
import tempfile

import torchport
from torchport import adanet
from torchport.demo import load_digits


def make_optimizer(parameters):
    return torchport.optim.create("AdamOptimizer", parameters, learning_rate=0.01)


def search(folder, iterations=5, steps=300, seed=0):
    images, labels = load_digits()
    estimator = adanet.Estimator(
        head=adanet.MultiClassHead(10),
        subnetwork_generator=adanet.simple_dnn.Generator(
            optimizer=make_optimizer, layer_size=32, learn_mixture_weights=True, seed=seed
        ),
        max_iteration_steps=steps,
        adanet_lambda=0.001,
        model_dir=folder,
    )
    training = torchport.array_input_fn(images[:1500], labels[:1500], batch_size=50)
    held_out = torchport.array_input_fn(images[1500:], labels[1500:], batch_size=50)
    estimator.train(training, max_steps=iterations * steps)
    return estimator.evaluate(held_out)["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300, help="in each iteration")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        print(search(folder, **vars(parser.parse_args())))

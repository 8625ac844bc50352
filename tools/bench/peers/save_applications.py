"""Save models of `keras.applications` with random weights, each beside an input and its logits.

python save_applications.py ResNet50.keras ResNet50.h5 ...

Keras 3 writes a `.keras` file, and tf_keras an `.h5` file.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tf_keras

for file in map(Path, sys.argv[1:]):
    package, rng = keras if file.suffix == ".keras" else tf_keras, np.random.RandomState(0)
    package.backend.clear_session()
    package.utils.set_random_seed(0)
    model = getattr(package.applications, file.stem)(weights=None, classifier_activation=None)
    coarse = rng.uniform(0, 255, (4, 10, 10, 3)).repeat(32, 1).repeat(32, 2)
    height, width = (size or 299 for size in model.input_shape[1:3])
    x = coarse[:, :height, :width].astype("float32")
    # With their initial statistics, the norms let the signal die or blow up on its way.
    norms = [x for x in model.layers if isinstance(x, package.layers.BatchNormalization)]
    for norm in norms:
        norm.beta.assign(rng.normal(0.5, 0.2, norm.beta.shape).astype("float32"))
        norm.momentum = 0.0
    model(x, training=True)
    for norm in norms:
        norm.momentum = 0.99
    model.save(file)
    np.savez(f"{file}.npz", x=x[:2], y=np.asarray(model(x[:2], training=False)))

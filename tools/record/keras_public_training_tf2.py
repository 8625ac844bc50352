"""With TORCHPORT_SHARED set, record the next losses of public compiled models, without dropout."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import tf_keras

FIXTURE = Path(__file__).parents[2] / "tests/fixtures/translation/keras_public_training.json"
MODELS = {"emg-rnn/model/model.keras": keras, "tiny-resnet/model/pretrainedResnet.h5": tf_keras}


def record(module, path):
    model, random, losses = module.models.load_model(path), np.random.RandomState(0), []
    for layer in model.layers:
        if isinstance(layer, module.layers.Dropout):
            layer.rate = 0.0
    shape, classes = (8, *model.input_shape[1:]), model.output_shape[-1]
    is_sparse = "sparse" in str(model.loss)
    for _ in range(10):
        x, y = random.randn(*shape).astype("float32"), random.randint(classes, size=8)
        model.reset_metrics()
        losses.append(float(model.train_on_batch(x, y if is_sparse else np.eye(classes)[y])[0]))
    return {"shape": shape, "classes": classes, "is_sparse": is_sparse, "losses": losses}


if __name__ == "__main__" and os.environ.get("TORCHPORT_SHARED"):
    folder = Path(os.environ["TORCHPORT_SHARED"], "graphs")
    runs = {name: record(module, folder / name) for name, module in MODELS.items()}
    FIXTURE.write_text(json.dumps(runs, indent=1) + "\n")
